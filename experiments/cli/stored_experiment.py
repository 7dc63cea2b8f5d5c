"""The experiment that a `config.json` records, as the flags beside it extend or change it."""

import copy
import functools
import operator
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from absl import flags

import jaxrl
from jaxrl.core import Algorithm, ConfigError, describe, user_code
from jaxrl.core.behaviour.comparison import SECTION
from jaxrl.core.config import find_option, planned
from jaxrl.core.defaults import unset_options, with_unset
from jaxrl.core.differences import differences
from jaxrl.core.problem import TASK_PREFIX, as_stored, task_options, with_options
from jaxrl.core.record import find_type, type_name
from jaxrl.experiments.cli import init_from, parsing, tasks
from jaxrl.experiments.cli.changes import Changes
from jaxrl.experiments.cli.new_experiment import (
    Experiment,
    number,
    seeds_of,
    task_flags,
    with_settings,
)
from jaxrl.experiments.cli.stored_options import Rebuilder
from jaxrl.experiments.cli.stored_sweep import StoredSweep
from jaxrl.experiments.cli.stored_task import StoredTask
from jaxrl.runner.plan import sweep as sweeps, warm_start
from jaxrl.runner.plan.init_from import InitFrom
from jaxrl.storage import migrations


def looks_whole(values: flags.FlagValues) -> bool:
    """Whether a command with the user's own algorithm has all that it takes to start a run."""
    return bool(values.algo and values.env and (values.steps or values.iterations))


def from_config(
    stored: dict[str, Any], values: flags.FlagValues, fixed: Mapping[str, Any] = {}
) -> Experiment:
    """No preset has a say. `jaxrl.train` then checks that the result continues the run.

    `fixed` has the swept values of a source. They are the task's options, or follow no budget.
    """
    own = _own_algorithm(stored, values)
    named = tasks.find_task(values.env) if values.env else None
    config = migrations.upgraded(stored)  # Only now are the user's classes defined.
    steps, iterations = number(values, "steps"), number(values, "iterations")
    rebuilder = Rebuilder(
        given=_typed_names(config, values),
        knows_classes=own is not None,
        has_functions=bool(config.get(SECTION, {}).get("algorithm")),
        takes_credentials=looks_whole(values),
    )
    algorithm = rebuilder.config(config["algorithm"], own)
    task = StoredTask(config, named, rebuilder)
    task.options |= rebuilder.task_options(task_options(fixed))
    recorded = StoredSweep(config["sweep"], algorithm, rebuilder, values)
    if rebuilder.missing:
        raise ConfigError(
            "This run used your own code or credentials, which a run directory cannot supply. Add "
            f"{' '.join(rebuilder.missing)}"
        )
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(f"{config['algorithm']['type']} is no algorithm.")

    rest = [x for x in values.set or [] if x.partition("=")[0].strip() not in rebuilder.used]
    changes = Changes.of(values, rest, algorithm, task.task, task.options.get("pixels"))
    problem = task.make(changes.task_options | task_flags(values))
    set_names = (*changes.options, *(TASK_PREFIX + x for x in changes.task_options))
    if values.overwrite:
        sweep = recorded.replaced(changes.sweep, set_names)
    else:
        sweep = recorded.grown(changes.sweep, functools.partial(_unswept, algorithm, task))
    entries = sweeps.entries(sweep)
    for name in set_names:
        if not values.sweep_file and all(name in entry for entry in entries):
            raise ConfigError(f"This run sweeps {name}, so give a further value with --sweep.")
    first = with_options(problem, x) if (x := task_options(entries[0])) else problem
    algorithm = _with_plans(algorithm, own, first, config, fixed)
    algorithm = with_unset(algorithm, config.get("unset", ()))
    settings = changes.options | ({} if values.model is None else {"model": values.model})
    if own and looks_whole(values):
        followers = {*unset_options(own)} & {*unset_options(algorithm)}  # Of --model, for one.
        given = {*settings, *rebuilder.used, *followers, *algorithm.unused_options()}
        _refuse_differences(own, algorithm, given)
    if steps is None and iterations is None:
        steps, iterations = config["steps"], config["iterations"]
    has_same_unit = (steps is None) == (config["steps"] is None)
    period, width = number(values, "eval_every"), number(values, "runs_at_once")
    return Experiment(
        algorithm=with_settings(algorithm, settings, sweep)[0],
        problem=problem,
        seeds=_seeds(config["seeds"], values),
        sweep=sweep,
        steps=steps,
        iterations=iterations,
        eval_every=config.get("eval_every") if period is None and has_same_unit else period,
        runs_at_once=config.get("runs_at_once") if width is None else width,
        init_from=init_from.chosen(values, warm_start.recorded(config)),
        keep_best=values.keep_best if values["keep_best"].present else "keep_best" in config,
    )


def from_source(source: InitFrom, workdir: Path, values: flags.FlagValues) -> Experiment:
    """That of a new run with the settings of the runs that it starts from."""
    result = jaxrl.load_result(workdir)
    chosen = [run for run in result.runs if run.run in (source.runs or [run.run])] or result.runs
    overrides, stored = chosen[0].overrides, copy.deepcopy(result.config)
    for name in (name for name in overrides if not name.startswith(TASK_PREFIX)):
        *slots, last = name.split(".")
        slots = slots if (*slots, last)[0] in stored["algorithm"] else [_wraps(stored), *slots]
        functools.reduce(operator.getitem, slots, stored["algorithm"])[last] = overrides[name]
    if stored["built_in_task"] and values.env not in (None, stored["env"]["name"]):
        overrides = {k: x for k, x in overrides.items() if not k.startswith(TASK_PREFIX)}
    has_seeds = values["seed"].present or values["num_seeds"].present
    seeds = seeds_of(values) if has_seeds else list(dict.fromkeys(run.seed for run in chosen))
    for name in ("eval_every", "runs_at_once", "keep_best"):
        stored.pop(name, None)
    return from_config(stored | {"sweep": {}, "seeds": seeds}, values, fixed=overrides)


def _own_algorithm(stored: dict[str, Any], values: flags.FlagValues) -> Algorithm | None:
    name, kind = stored["algorithm"]["name"], stored["algorithm"]["type"]
    if values.algo and user_code.is_address(values.algo):
        own = tasks.load_algorithm(values.algo)
        if type_name(type(own)) != kind:
            raise ConfigError(f"The run is of {kind}, and {values.algo} is a {type(own).__name__}.")
        return own
    if values.algo not in (None, name):
        raise ConfigError(f"The run is of {name}. For a run of {values.algo}, give --env too.")
    if values["preset"].present:
        raise ConfigError("--preset needs --algo and --env. Without them, config.json decides.")
    return None


def _refuse_differences(own: Algorithm, recorded: Algorithm, given: Container[str]) -> None:
    """An edit of an option in the user's file must not be passed over."""
    found = differences((), as_stored(describe(recorded)), as_stored(describe(own)))
    if listed := [str(x) for x in found if ".".join(map(str, x.path)) not in given]:
        raise ConfigError(
            f"The options of --algo are not those of the run: {'; '.join(listed)}. To continue it, "
            "give the run's with --set. To start again, add --overwrite."
        )


def _typed_names(config: dict[str, Any], values: flags.FlagValues) -> dict[str, tuple[str, str]]:
    """The name and the text that a flag gives, under each full name that it may stand for."""
    swept = parsing.split("sweep", values.sweep or [])
    texts = {name: text.partition(",")[0] for name, text in swept.items()}
    texts |= parsing.split("set", values.set or [])
    texts |= {f"{TASK_PREFIX}reward_function": ",".join(values.reward)} if values.reward else {}
    short = [name for name in texts if name not in config["algorithm"]]
    names = {x + name: name for x in (TASK_PREFIX, f"{_wraps(config)}.") for name in short}
    return {full: (name, texts[name]) for full, name in (names | {x: x for x in texts}).items()}


def _wraps(config: dict[str, Any]) -> str:
    return str(getattr(find_type(config["algorithm"]["type"]), "wraps", None))


def _unswept(algorithm: Algorithm, task: StoredTask, name: str) -> list[Any]:
    if name.startswith(TASK_PREFIX):
        return task.known_value(name.removeprefix(TASK_PREFIX))
    return [find_option(algorithm, name).value]


def _with_plans(
    algorithm: Algorithm,
    own: Algorithm | None,
    problem: Any,
    config: dict[str, Any],
    fixed: Container[str],
) -> Algorithm:
    """The options that followed the budget do so again, as in the command that started the run."""
    if not config.get("schedule"):
        return algorithm
    plans = migrations.plans(config, own or type(algorithm), algorithm.steps_on(problem))
    changes = {
        name: planned(parsing.as_tuples(x["value"]), grows=x["grows"], **{x["unit"]: x["budget"]})
        for name, x in plans.items()
        if name not in fixed
    }
    return algorithm.replace(**changes)


def _seeds(recorded: list[int], values: flags.FlagValues) -> list[int]:
    """`--num_seeds` alone counts all seeds. With `--seed`, they name those to add or to redo."""
    named = seeds_of(values)
    count = len(named) if values["num_seeds"].present else len(recorded)
    if values["seed"].present and values.overwrite:
        return list(range(named[0], named[0] + count))
    if values["seed"].present:
        return list(dict.fromkeys([*recorded, *named]))
    return [*recorded, *range(max(recorded) + 1, max(recorded) + 1 + count)][:count]
