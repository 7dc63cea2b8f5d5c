"""The program of `.ci/check-gpu-compile`, which alone should start it."""

import argparse
import contextlib
import dataclasses
import fnmatch
import functools
import importlib.metadata
import json
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import jax

from jaxrl import envs, llm
from jaxrl.core import hardware, trees
from jaxrl.envs import factory
from jaxrl.experiments import preset
from jaxrl.experiments.comparison.results import write
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.capacity import Capacity
from jaxrl.runner.compile.program import Program
from jaxrl.runner.compile.xla_options import compiler_options
from jaxrl.runner.plan.budget import Budget
from jaxrl.runner.plan.sweep import Sweep
from tests.gpu_compile import papers, pretraining, results
from tests.gpu_compile.cards import absent_cards
from tests.gpu_compile.papers import ConditionCase, FunctionCase
from tests.gpu_compile.programs import CASES, Case
from tests.gpu_compile.waits import find_waits

CARD = hardware.H100.name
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


def measure(case, device):
    """Compiles the runner's three programs, as `jaxrl train` would."""
    found = preset(case.algorithm, case.task, hardware="accelerator")
    if isinstance(found.algorithm, llm.Pretrain):
        return {"algorithm": case.algorithm} | measure_pretraining(found, device)
    problem = _make(case.task, case.physics, pixels=found.pixels, **case.task_options)
    specs = Sweep.create(found.algorithm, problem, range(case.seeds), {}).specs
    batch = Batch(specs=specs, width=case.seeds)
    result = {"algorithm": case.algorithm, "is_compiled": batch.is_compiled}
    if not batch.is_compiled:
        return result
    batch.algorithm.check(problem)
    with _compiling_for(device):
        return result | _measure_batch(batch)


def measure_condition(case, device):
    """Compiles a batch of the seeds that the runner would train together on the card."""
    if isinstance(case.condition.algorithm, llm.Pretrain):
        return size_condition(case) | measure_pretraining(case.condition, device)
    with _compiling_for(device):
        batches = Capacity(runs_at_once=None, max_memory_gb=None).split(_runs(case), workers=1)
        return size_condition(case) | {"is_compiled": True} | _measure_batch(batches[0])


def measure_pretraining(case, device):
    """Python drives its programs, so they have no loop in which to wait."""
    with pretraining.with_stand_in(case.algorithm) as algorithm:
        result = pretraining.measure(algorithm, device, lambda x: x.compile(QUICK_KERNELS))
    return result | {"versions": _versions()}


def measure_function(case, device):
    """No plan covers it, so it need only compile and fit."""
    function, arguments = case.build()
    place = jax.sharding.make_single_device_sharding(device)
    lowered = jax.jit(function, in_shardings=place, out_shardings=place).lower(*arguments)
    program = lowered.compile(_with_quick_kernels(lowered, runs_once=False))
    return {"is_compiled": True, "device_bytes": _held_bytes(program), "versions": _versions()}


def size_condition(case):
    """One run's training state, from its shapes. Nothing is compiled."""
    if isinstance(case.condition.algorithm, llm.Pretrain):
        with pretraining.with_stand_in(case.condition.algorithm) as algorithm:
            return {"run_bytes": trees.size_in_bytes(pretraining.state_of(algorithm))}
    run = _runs(case)[0]
    state = jax.eval_shape(lambda: run.algorithm.init(jax.random.key(0), run.problem.problem))
    return {"run_bytes": trees.size_in_bytes(state)}


def _runs(case):
    condition = case.condition
    problem = _make(condition.task, case.physics, **condition.task_options)
    sweep = Sweep.create(condition.algorithm, problem, range(condition.num_seeds), {})
    sweep.specs[0].algorithm.check(problem)
    return sweep.fitted(Budget(steps=condition.steps, iterations=None, eval_every=None)).specs


def _make(task, physics, **options):
    """With the renderer that `auto` is where this engine is the default."""
    with mock.patch("jaxrl.envs.pixels.environment.resolve_engine", return_value=physics):
        return envs.make(task, physics=physics or "auto", **options)


@contextlib.contextmanager
def _compiling_for(device):
    """Only a real card can tell what Warp takes beside XLA."""
    compile_once = functools.cache(Program)

    def program(batch):
        return compile_once(batch.structure, batch.problem, batch.width, device)

    with (
        mock.patch("jaxrl.runner.compile.program.compiler_options", _with_quick_kernels),
        mock.patch.multiple(Program, external_bytes=0, external_limit=None),
        mock.patch.object(Batch, "program", program),
    ):
        yield


def _measure_batch(batch):
    program = batch.program()
    training = find_waits(program.advance.as_text(), in_one_turn=True)
    evaluation = find_waits(program.evaluate.as_text())
    steps = _sequential_steps(batch.algorithm, batch.problem.problem)
    return {
        "seeds": batch.width,
        "device_bytes": _device_bytes(program, batch),
        "planned_bytes": batch.state_bytes() + program.working_bytes(),
        "training": {"steps": steps[0], "waits": list(map(dataclasses.asdict, training))},
        "evaluation": {"steps": steps[1], "waits": list(map(dataclasses.asdict, evaluation))},
        "versions": _versions(),
    }


def _versions():
    return {name: importlib.metadata.version(name) for name in _PACKAGES}


def _with_quick_kernels(*arguments, **options):
    own = compiler_options(*arguments, **options) if hardware.platform() == "gpu" else {}
    return own | QUICK_KERNELS


def _device_bytes(program, batch):
    """The most that XLA holds during any call. The state is there, used by the call or not."""
    later = (_held_bytes(x, batch.state_bytes()) for x in (program.advance, program.evaluate))
    return max(_held_bytes(program.init), *later)


def _held_bytes(part, least_inputs=0):
    sizes = part.memory_analysis()
    inputs = max(sizes.argument_size_in_bytes, least_inputs)
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return inputs + outputs + sizes.temp_size_in_bytes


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
    how = {Case: measure, ConditionCase: measure_condition, FunctionCase: measure_function}
    try:
        result = how[type(case)](case, device)
    except Exception:
        traceback.print_exc()
        return ["It does not compile."]
    store(path, case.name, result)
    kind = results if isinstance(case, Case) else papers
    if result["is_compiled"]:
        print(kind.row(case.name, result), flush=True)
    else:
        print(f"{case.name} is stepped from Python.", flush=True)
    return kind.faults(result)


def check_shapes(case, path):
    """The same for a condition's state alone. What was compiled stays while that keeps its size."""
    result, stored = size_condition(case), load(path).get(case.name, {})
    if stored.get("run_bytes") != result["run_bytes"]:
        store(path, case.name, result)
    print(papers.row(case.name, result), flush=True)
    return papers.faults(result)


def load(path):
    return json.loads(path.read_text())["programs"] if path.exists() else {}


def store(path, name, result):
    """Keeps the other programs' results, in the order of the cases."""
    stored = load(path) | {name: result}
    programs = {x.name: stored[x.name] for x in (*CASES, *papers.CASES) if x.name in stored}
    write(path, {"card": CARD, "programs": programs})


def main():
    parser = argparse.ArgumentParser("check-gpu-compile")
    parser.add_argument(
        "names", nargs="*", help="Programs, or patterns such as 'ppo-*'. [all but 'paper-*']"
    )
    parser.add_argument("--list", action="store_true", help="Only print their names.")
    parser.add_argument("--missing", action="store_true", help="Skip those that were compiled.")
    parser.add_argument("--shapes", action="store_true", help="Only size the papers' conditions.")
    parser.add_argument("--out", type=Path, help="The results to update. [the stored ones]")
    flags = parser.parse_args()
    usual = papers.CONDITIONS if flags.shapes else CASES
    cases = {x.name: x for x in (usual if flags.shapes else (*CASES, *papers.CASES))}
    for pattern in flags.names:
        if not fnmatch.filter(cases, pattern):
            parser.error(f"No program is named {pattern}. --list shows them.")
    names = [x for one in flags.names for x in fnmatch.filter(cases, one)]
    paths = {
        name: flags.out or (results if isinstance(cases[name], Case) else papers).STORED
        for name in names or (case.name for case in usual)
    }
    if flags.missing:
        paths = {x: path for x, path in paths.items() if "is_compiled" not in load(path).get(x, {})}
    if flags.list:
        return print("\n".join(paths))
    if flags.shapes:
        check_one = check_shapes
    else:
        check_one = functools.partial(check, device=(device := absent_card()))
        if not flags.names:
            check_itself(device)
        print(results.HEADER)
    with tracing_as("gpu"):
        faults = [f"{x}: {y}" for x, path in paths.items() for y in check_one(cases[x], path=path)]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
