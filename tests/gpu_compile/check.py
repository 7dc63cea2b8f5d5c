"""The program of `.ci/check-gpu-compile`, which alone should start it."""

import argparse
import contextlib
import dataclasses
import fnmatch
import importlib.metadata
import importlib.util
import json
import mmap
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from jax.experimental import topologies

from jaxrl import envs
from jaxrl.core import hardware
from jaxrl.envs import factory
from jaxrl.experiments import preset
from jaxrl.experiments.comparison.results import write
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.program import Program
from jaxrl.runner.compile.xla_options import compiler_options
from jaxrl.runner.plan.sweep import Sweep
from tests.gpu_compile import results
from tests.gpu_compile.programs import CASES, Case
from tests.gpu_compile.waits import find_waits

CARD = "NVIDIA H100 80GB HBM3"
# What JAX takes of the card by default. Language models size their batches by it.
CARD_BYTES = int(0.75 * 80 * 2**30)
_SCRATCH = tempfile.TemporaryDirectory()
# No kernel runs, and polishing them changes neither buffers nor control flow.
QUICK_KERNELS = {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_kernel_cache_file": f"{_SCRATCH.name}/kernels",
}
_PACKAGES = ("jax", "mujoco-mjx", "warp-lang")


def absent_card():
    return absent_cards(1)[0]


def absent_cards(count):
    """Devices that can be compiled for, from the description inside XLA's CUDA plug-in."""
    folder = Path(importlib.util.find_spec("jax_plugins.xla_cuda13").origin).parent
    last_line = f'device_description_str: "{CARD}"'.encode()
    with (folder / "xla_cuda_plugin.so").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    if (end := library.find(last_line)) < 0:
        sys.exit(f"This version of JAX's CUDA plug-in does not describe the {CARD}.")
    text = library[library.rfind(b"gpu_device_info {", 0, end) : end + len(last_line)].decode()
    return topologies.get_topology_desc(
        "gpu", "cuda", target_config=text, topology=f"1x1x{count}"
    ).devices


def measure(case, device):
    """Compiles the runner's three programs, as `jaxrl train` would."""
    found = preset(case.algorithm, case.task, hardware="accelerator")
    pixels = found.pixels and found.pixels.replace(
        renderer={"mjx": "jax"}.get(case.physics, "warp")
    )
    problem = envs.make(
        case.task, physics=case.physics or "auto", pixels=pixels, **case.task_options
    )
    specs = Sweep.create(found.algorithm, problem, range(case.seeds), {}).specs
    batch, algorithm = Batch(specs=specs, width=case.seeds), specs[0].algorithm
    result = {"algorithm": case.algorithm, "is_compiled": batch.is_compiled}
    if not batch.is_compiled:
        return result
    algorithm.check(problem)
    with mock.patch("jaxrl.runner.compile.program.compiler_options", _with_quick_kernels):
        program = Program(batch.structure, batch.problem, batch.width, device)
    training = find_waits(program.advance.as_text(), in_one_turn=True)
    evaluation = find_waits(program.evaluate.as_text())
    steps = _sequential_steps(algorithm, problem)
    return result | {
        "seeds": case.seeds,
        "device_bytes": _device_bytes(program, batch),
        "planned_bytes": batch.state_bytes() + program.working_bytes(),
        "training": {"steps": steps[0], "waits": list(map(dataclasses.asdict, training))},
        "evaluation": {"steps": steps[1], "waits": list(map(dataclasses.asdict, evaluation))},
        "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
    }


def _with_quick_kernels(*arguments, **options):
    own = compiler_options(*arguments, **options) if hardware.platform() == "gpu" else {}
    return own | QUICK_KERNELS


def _device_bytes(program, batch):
    """The most that XLA holds during any call. The state is there, used by the call or not."""

    def held(part, least_inputs=0):
        sizes = part.memory_analysis()
        inputs = max(sizes.argument_size_in_bytes, least_inputs)
        outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return inputs + outputs + sizes.temp_size_in_bytes

    state = batch.state_bytes()
    return max(held(program.init), held(program.advance, state), held(program.evaluate, state))


def _sequential_steps(algorithm, problem):
    """Those of an iteration and of an evaluation. A text task has no fixed number."""
    if horizon := getattr(problem, "horizon", None):
        return getattr(algorithm, "steps_per_agent", horizon), horizon
    if cost := algorithm.evaluation_cost(problem):
        steps = getattr(algorithm, "learner", algorithm).unroll_length
        return steps, round(cost * steps)
    return None, None


@contextlib.contextmanager
def tracing_as(platform):
    """With the card's memory, whatever the platform."""
    with (
        hardware.targeting(platform),
        mock.patch.object(hardware, "device_memory", lambda: CARD_BYTES),
    ):
        yield
    factory._shared.cache_clear()


def check_itself(device):
    """The CPU's code waits at every step and update, so the check must fail it."""
    with tracing_as("cpu"):
        found = "\n".join(results.faults(measure(Case("td3", "Pendulum-v1", seeds=1), device)))
    for file in ("collector.py", "updates.py", "evaluation.py"):
        if file not in found:
            sys.exit(f"The check no longer finds the wait in the CPU's branch of {file}.\n{found}")
    print(f"The CPU's branches fail, as they should:\n{found}\n", flush=True)


def check(case, device, path):
    """Prints and stores a program's results, and returns its faults."""
    try:
        result = measure(case, device)
    except Exception:
        traceback.print_exc()
        return ["It does not compile."]
    store(path, case.name, result)
    if result["is_compiled"]:
        print(results.row(case.name, result), flush=True)
    else:
        print(f"{case.name} is stepped from Python.", flush=True)
    return results.faults(result)


def load(path):
    return json.loads(path.read_text())["programs"] if path.exists() else {}


def store(path, name, result):
    """Keeps the other programs' results, in the order of the cases."""
    stored = load(path) | {name: result}
    programs = {case.name: stored[case.name] for case in CASES if case.name in stored}
    write(path, {"card": CARD, "programs": programs})


def main():
    parser = argparse.ArgumentParser("check-gpu-compile")
    parser.add_argument("names", nargs="*", help="Programs, or patterns such as 'ppo-*'. [all]")
    parser.add_argument("--list", action="store_true", help="Only print their names.")
    parser.add_argument("--missing", action="store_true", help="Skip those that have a result.")
    parser.add_argument("--out", type=Path, default=results.STORED, help="The results to update.")
    flags, cases = parser.parse_args(), {case.name: case for case in CASES}
    for pattern in flags.names:
        if not fnmatch.filter(cases, pattern):
            parser.error(f"No program is named {pattern}. --list shows them.")
    names = dict.fromkeys(x for one in flags.names or "*" for x in fnmatch.filter(cases, one))
    names = [name for name in names if not (flags.missing and name in load(flags.out))]
    if flags.list:
        return print("\n".join(names))
    device = absent_card()
    if not flags.names:
        check_itself(device)
    print(results.HEADER)
    with tracing_as("gpu"):
        faults = [f"{name}: {x}" for name in names for x in check(cases[name], device, flags.out)]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
