"""The experiment that a whole command describes, starting from a preset."""

import contextlib
import dataclasses
import functools
from typing import Any

from absl import flags

from jaxrl import envs
from jaxrl.core import Algorithm, ConfigError, checked, override, user_code
from jaxrl.core.problem import TASK_PREFIX, Problem
from jaxrl.core.random_streams import MAX_SEED
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.experiments.cli import init_from, parsing, tasks
from jaxrl.experiments.cli.changes import Changes, Grid, Listed
from jaxrl.experiments.presets import Preset, preset
from jaxrl.runner.plan import sweep as sweeps
from jaxrl.runner.plan.init_from import InitFrom


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """The arguments of `jaxrl.train` that a run directory records."""

    algorithm: Algorithm
    problem: Problem
    seeds: list[int]
    sweep: Grid | Listed
    steps: int | None
    iterations: int | None
    eval_every: int | None
    runs_at_once: int | None
    init_from: InitFrom | None
    keep_best: bool


def from_flags(values: flags.FlagValues) -> Experiment:
    """The flags name both the algorithm and the task."""
    if values.reward is not None and values.data is None:
        raise ConfigError("--reward scores replies to your own prompts, so it needs --data.")
    task = tasks.find_task(values.env)
    base = starting_point(values.algo, task, values)
    changes = Changes.of(values, values.set or [], base.algorithm, task, base.pixels)
    algorithm, first = with_settings(base.algorithm, changes.options, changes.sweep)
    seeds = seeds_of(values)
    steps, iterations = number(values, "steps"), number(values, "iterations")
    if steps is None and iterations is None and not base.steps:
        raise ConfigError(f"{values.algo} has no preset, so give --steps or --iterations.")
    options: dict[str, Any] = {"pixels": base.pixels, **changes.task_options, **task_flags(values)}
    if first.differentiates_problem and resolve_engine("auto") == "warp":
        options.setdefault("physics", "mjx")
    problem = envs.make(task, **options)
    if steps is None and iterations is None:
        steps = base.steps_for(first, problem) if base.steps_for else base.steps
        steps, iterations = (None, base.iterations) if base.iterations else (steps, None)
    return Experiment(
        algorithm=algorithm,
        problem=problem,
        seeds=seeds,
        sweep=changes.sweep,
        steps=steps,
        iterations=iterations,
        eval_every=number(values, "eval_every"),
        runs_at_once=number(values, "runs_at_once"),
        init_from=init_from.chosen(values),
        keep_best=values.keep_best,
    )


def with_settings(
    base: Algorithm, settings: dict[str, Any], sweep: Grid | Listed
) -> tuple[Algorithm, Algorithm]:
    """The algorithm that a sweep varies, and that of its first configuration."""
    entries = sweeps.entries(sweep)
    swept = {name: x for name, x in entries[0].items() if not name.startswith(TASK_PREFIX)}
    first = override(base, settings | swept)
    with contextlib.suppress(ConfigError):
        if (unswept := override(base, settings)).label == first.label:
            return unswept, first
    # Some settings are valid only with the swept values, and some of those name the method.
    common = {name: x for name, x in swept.items() if all(name in entry for entry in entries)}
    return override(base, settings | common), first


def number(values: flags.FlagValues, name: str, kind: type = int) -> Any:
    """The value of a flag, if it has one."""
    text = values[name].value
    return None if text is None else parsing.parse_value(name, text, kind)


def seeds_of(values: flags.FlagValues) -> list[int]:
    """Those that `--seed` and `--num_seeds` name."""
    first = checked("seed", number(values, "seed"), int, minimum=0, maximum=MAX_SEED)
    count = number(values, "num_seeds")
    count = checked("num_seeds", count, int, minimum=1, maximum=sweeps.MAX_RUNS)
    return list(range(first, first + count))


def task_flags(values: flags.FlagValues) -> dict[str, Any]:
    """The arguments of `envs.make` that have flags of their own, where those are given."""
    given = {
        "physics": None if values.physics == "auto" else values.physics,
        "solver": values.solver,
        "solver_iterations": number(values, "solver_iterations"),
        "path": values.data,
        **tasks.reward_option(values.reward),
    }
    return {name: value for name, value in given.items() if value is not None}


def starting_point(algo: str, task: Any, values: flags.FlagValues) -> Preset:
    """What `--set` changes, given `--model` and `--preset`."""
    if not user_code.is_address(algo):
        given = dict(assignment.partition("=")[::2] for assignment in values.set or [])
        revision = parsing.parse_value("revision", given.get("revision", "none"), str | None)
        find = functools.partial(preset, algo, task, hardware=values.preset, revision=revision)
        base = find(model=values.model)
        if "model" in given and "model" in vars(base.algorithm):  # Else it is the task's option.
            return find(model=parsing.parse_value("model", given["model"], str | None))
        return base
    algorithm = tasks.load_algorithm(algo)
    changes = {} if values.model is None else {"model": values.model}
    return Preset(algorithm=override(algorithm, changes), steps=0)
