"""`jaxrl train`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from absl import flags

import jaxrl
from jaxrl import envs
from jaxrl.core import ConfigError, checked, override, user_code
from jaxrl.core.problem import TASK_PREFIX
from jaxrl.core.random_streams import MAX_SEED
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.experiments.cli import cluster, compilation_cache, parsing, tasks
from jaxrl.experiments.presets import Preset, preset
from jaxrl.runner.plan.sweep import MAX_RUNS

USAGE = "--algo=ppo --env=CheetahRun --workdir=runs/a [flags]"


def define_flags(values: flags.FlagValues) -> None:
    """Counts are strings, so that 4e6 is accepted."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    repeated = functools.partial(flags.DEFINE_multi_string, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=values)
    string("algo", None, "The algorithm: see `jaxrl list`. Or your own: FILE.py:name.")
    string("env", None, "The task: see `jaxrl list`. Or brax/ant and the like, or FILE.py:name.")
    string("model", None, "A language model's folder or hub name. [a tiny one, from scratch]")
    string("data", None, "Your own examples in place of --env: a .jsonl, .json or .csv file.")
    string("reward", None, "Scores replies to them: FILE.py:function or module:function.")
    string("workdir", None, "The run directory. What is already there is continued.")
    string("steps", None, "Environment steps for each run. [the preset's]")
    string("iterations", None, "The budget in iterations, instead of steps.")
    string("num_seeds", "1", "How many seeds to train.")
    string("seed", "0", "The first seed; the others follow it.")
    repeated(
        "set", None, "name=value: changes an option, or a task's; see `jaxrl list`. Repeatable."
    )
    repeated("sweep", None, "name=a,b: trains every combination. Repeatable.")
    string("physics", "auto", "The engine of a MuJoCo task: auto, c, mjx or warp.")
    string("solver", None, "Replaces a MuJoCo task's solver: newton, cg or pgs. [the task's]")
    string("solver_iterations", None, "Replaces that solver's limit. [the task's]")
    string("preset", "auto", "Whose settings to start from: auto, cpu or accelerator.")
    string("eval_every", None, "Logging period, in the budget's unit. [a twentieth of it]")
    string("runs_at_once", None, "The most runs on one device together. [chosen for the device]")
    string("max_memory_gb", None, "Limit on state and working buffers. [80% of the device]")
    boolean("assume_unchanged", False, "Continue although code or data was edited, and record it.")
    boolean("tensorboard", False, "Also log to WORKDIR/tensorboard.")
    boolean("progress", True, "Show progress; --noprogress turns it off.")
    cluster.define_flags(values)
    compilation_cache.define_flag(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Trains, then prints the final scores."""
    if arguments:
        raise ConfigError(f"Unexpected argument {arguments[0]!r}. Usage: jaxrl train {USAGE}")

    def number(name: str, kind: type = int) -> int | None:
        text = values[name].value
        return None if text is None else parsing.parse_value(name, text, kind)

    def required(name: str) -> str:
        if not values[name].value:
            raise ConfigError(f"--{name} is required. Usage: jaxrl train {USAGE}")
        return str(values[name].value)

    own_data, distributed = _own_data(values), cluster.join(values)
    algo, task = required("algo"), tasks.find_task(required("env"))
    base = _starting_point(algo, task, values)
    task_flags = *tasks.option_types(task, base.pixels), vars(base.algorithm)
    task_options, assignments = parsing.parse_task_flags("set", values.set or [], *task_flags)
    task_sweep, swept = parsing.parse_task_flags("sweep", values.sweep or [], *task_flags)
    settings = parsing.parse_settings(base.algorithm, assignments)
    sweep = parsing.parse_sweep(base.algorithm, swept)
    task_sweep = {name: tasks.as_typed(name, choices) for name, choices in task_sweep.items()}
    if both := sorted((settings.keys() & sweep.keys()) | (task_options.keys() & task_sweep.keys())):
        raise ConfigError(f"{both[0]} is given to both --set and --sweep.")
    # Some settings are valid only together with the swept values.
    algorithm = override(base.algorithm, settings | {name: x[0] for name, x in sweep.items()})
    first_seed = checked("seed", number("seed"), int, minimum=0, maximum=MAX_SEED)
    num_seeds = checked("num_seeds", number("num_seeds"), int, minimum=1, maximum=MAX_RUNS)
    steps, iterations = number("steps"), number("iterations")
    if steps is None and iterations is None:
        if not base.steps:
            raise ConfigError(f"{algo} has no preset, so give --steps or --iterations.")
        steps, iterations = (None, base.iterations) if base.iterations else (base.steps, None)
    workdir, eval_every = required("workdir"), number("eval_every")
    if eval_every is None and base.evaluations:
        eval_every = math.ceil((steps or iterations or 0) / base.evaluations)

    needs_mjx = algorithm.differentiates_problem and resolve_engine("auto") == "warp"
    env = envs.make(
        task,
        physics="mjx" if needs_mjx and values.physics == "auto" else values.physics,
        pixels=base.pixels,
        solver=values.solver,
        solver_iterations=number("solver_iterations"),
        **task_options | own_data,
    )
    result = jaxrl.train(
        algorithm,
        env,
        steps=steps,
        iterations=iterations,
        seeds=range(first_seed, first_seed + num_seeds),
        sweep=sweep | {TASK_PREFIX + name: x for name, x in task_sweep.items()},
        workdir=workdir,
        eval_every=eval_every,
        runs_at_once=number("runs_at_once"),
        max_memory_gb=number("max_memory_gb", float),
        tensorboard=values.tensorboard,
        progress=values.progress,
        distributed=distributed,
        assume_unchanged=values.assume_unchanged,
    )
    if jax.process_index() == 0:
        _print_scores(result)


def _starting_point(algo: str, task: Any, values: flags.FlagValues) -> Preset:
    if not user_code.is_address(algo):
        given = dict(assignment.partition("=")[::2] for assignment in values.set or [])
        revision = parsing.parse_value("revision", given.get("revision", "none"), str | None)
        return preset(algo, task, hardware=values.preset, model=values.model, revision=revision)
    algorithm = tasks.load_algorithm(algo)
    changes = {} if values.model is None else {"model": values.model}
    return Preset(algorithm=override(algorithm, changes), steps=0)


def _own_data(values: flags.FlagValues) -> dict[str, str]:
    """The options of the task `Data` that have flags of their own."""
    if values.data is None:
        if values.reward is not None:
            raise ConfigError("--reward scores replies to your own prompts, so it needs --data.")
        return {}
    if values.env not in (None, "Data"):
        raise ConfigError("--data takes the place of --env. Give one of them.")
    values["env"].parse("Data")
    return {"path": values.data} | ({"reward_function": values.reward} if values.reward else {})


def _print_scores(result: jaxrl.Result) -> None:
    from jaxrl.reporting import groups, tables  # Late, so that errors need not wait for SciPy.

    print(f"Final {result.config['score_metric']}, with 95% intervals over seeds:")
    print(tables.scores_as_text(groups.group_runs(result)))
    if rate := result.timing["steps_per_second"]:
        print(
            f"{rate:,.0f} steps a second, after {result.timing['compile_seconds']:.0f} s compiling."
        )
