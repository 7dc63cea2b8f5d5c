"""The program of `.ci/check-gpu-compile --kernels`, which alone should start it."""

import contextlib
import functools
import itertools
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

# Only the assemblers' logs have the registers and spills. XLA reads these when JAX is imported.
os.environ.update(TF_CPP_VMODULE="nvjitlink=3", TF_CPP_MIN_LOG_LEVEL="0", MOSAIC_GPU_DUMP_PTXAS="1")

import jax
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from jaxrl.core import hardware
from jaxrl.experiments.comparison.results import write
from jaxrl.kernels.delta.blocks import Blocks, Launch
from tests.gpu_compile import kernels_cases
from tests.gpu_compile.cards import absent_cards
from tests.gpu_compile.flags import parse
from tests.gpu_compile.kernels_cases import CARDS, CASES, Case, faults, read_figures
from tests.kernels.cases import PER_TOKEN, draw, gradient_of_sum, kernels_of, run

_TOKENS = 2048
# Pallas looks a card's capability up by its name, and does not know every name.
_KNOWN_AS = {"NVIDIA RTX A6000": "NVIDIA A10"}


class Compiler:
    """Compiles each distinct kernel alone and once, since the rules share most of theirs."""

    def __init__(self, card):
        self.device, self.compiled = absent_cards(1, card.name)[0], {}

    def measure(self, case):
        """The figures of every kernel, with and without a gradient, by its name."""
        found = {}
        for label, function in (("", gradient_of_sum), ("_without_gradient", run)):
            call = functools.partial(function, implementation=case.implementation)
            for equation in kernels_of(call, _inputs(case)):
                name, figures = self.figures(equation)
                if found.setdefault(name, figures) != figures:
                    assert found.setdefault(name + label, figures) == figures, f"Two are {name}."
        return found

    def figures(self, equation):
        shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
        # Mosaic then prints its module, which alone has the size of its shared memory.
        params = equation.params | {"debug": equation.primitive.name == "mpmd_map"}

        def kernel(*arrays):
            return equation.primitive.bind(*arrays, **params)

        if (key := str(jax.make_jaxpr(kernel)(*shapes))) not in self.compiled:
            self.compiled[key] = self.compile(kernel, shapes)
        return self.compiled[key]

    def compile(self, kernel, shapes):
        place = jax.sharding.make_single_device_sharding(self.device)
        placed = jax.jit(kernel, in_shardings=place, out_shardings=place)
        with tempfile.TemporaryDirectory() as folder:
            with _output_to(log := Path(folder, "log")):
                placed.lower(*shapes).compile({"xla_dump_to": folder})
            (thunks,) = Path(folder).glob("*thunk_sequence.txt")
            return read_figures(log.read_text(), thunks.read_text())


def _inputs(case):
    """No segment ids, since every kernel is the same with them. test_pallas.py checks that."""
    arrays = draw(case.rule, B=4, T=1, H=8, K=case.head, V=case.head)
    return {
        name: jax.ShapeDtypeStruct(
            (len(x), _TOKENS, *x.shape[2:]) if name in PER_TOKEN else x.shape, case.dtype
        )
        for name, x in arrays.items()
    }


@contextlib.contextmanager
def _output_to(path):
    """Both streams, of native code too."""
    before = {stream: os.dup(stream) for stream in (1, 2)}
    with path.open("w") as file:
        for stream in before:
            os.dup2(file.fileno(), stream)
    try:
        yield
    finally:
        sys.stdout.flush()
        for stream, copy in before.items():
            os.dup2(copy, stream)
            os.close(copy)


@contextlib.contextmanager
def compiling_for(card):
    kind = _KNOWN_AS.get(card.name, card.name)
    device = AbstractDevice(device_kind=kind, num_cores=None, platform="cuda")
    mesh = AbstractMesh((), (), abstract_device=device)
    with hardware.targeting("gpu", card), use_abstract_mesh(mesh):
        yield Compiler(card)


def check_itself():
    """Chunks of 128 tokens are too large, so the check must fail them on both counts."""
    with (
        mock.patch.object(Blocks, "largest_chunk", return_value=128),
        mock.patch.object(Blocks, "of", return_value=Launch(strip=32, warps=4)),
        compiling_for(hardware.H100) as compiler,
    ):
        forward = functools.partial(run, implementation="pallas_gpu", chunk_size=128)
        inputs = _inputs(Case("pallas_gpu", "H100", "bfloat16", 128, "gdn"))
        *_, last = kernels_of(forward, inputs)
        found = "\n".join(faults(dict([compiler.figures(last)])))
    if "spills" not in found or "shared memory" not in found:
        sys.exit(f"The check no longer fails a kernel that is too large.\n{found}")
    print(f"Chunks of 128 fail, as they should:\n{found}\n", flush=True)


def check(name, compiler, stored):
    """Prints a case's worst figures, adds them all to `stored`, and returns its faults."""
    try:
        stored[name] = kernels = compiler.measure(CASES[name])
    except Exception:
        traceback.print_exc()
        stored.pop(name, None)
        return ["It does not compile, or the compiler gave no figures."]
    print(f"{name}: {len(kernels)} kernels, {kernels_cases.worst(kernels.values())}", flush=True)
    return faults(kernels)


def main():
    flags, names = parse("--kernels", "case", "*-H100-*", CASES, kernels_cases.STORED)
    if not flags.names:
        check_itself()
    stored, found = json.loads(flags.out.read_text())["cases"] if flags.out.exists() else {}, []
    for card, group in itertools.groupby(names, lambda name: CASES[name].card):
        with compiling_for(CARDS[card]) as compiler:
            found += [f"{x}: {fault}" for x in group for fault in check(x, compiler, stored)]
        cases = {name: stored[name] for name in CASES if name in stored}
        write(flags.out, {"jax": jax.__version__, "cases": cases})
    sys.exit("\n".join(found) or 0)


if __name__ == "__main__":
    main()
