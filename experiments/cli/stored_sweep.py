"""The sweep that a `config.json` records, as the flags beside it extend or change it."""

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Container
from pathlib import Path
from typing import Any

from absl import flags

import jaxrl
from jaxrl import envs
from jaxrl.core import Algorithm, ConfigError, describe, user_code
from jaxrl.core.behaviour.comparison import SECTION
from jaxrl.core.behaviour.hashing import is_a_credential
from jaxrl.core.config import find_option, planned
from jaxrl.core.problem import MADE_WITH, TASK_PREFIX, as_stored, task_options, with_options
from jaxrl.core.record import find_type, type_name
from jaxrl.envs.factory import call_factory
from jaxrl.experiments.cli import init_from, parsing, saved_runs, tasks
from jaxrl.experiments.cli.changes import Changes, Grid, Listed
from jaxrl.experiments.cli.new_sweep import Experiment, number, seeds_of, task_flags, with_settings
from jaxrl.experiments.cli.stored_options import Rebuilder, is_withheld, shown
from jaxrl.runner.plan import sweep as sweeps, warm_start
from jaxrl.runner.plan.growth import key_of
from jaxrl.runner.plan.init_from import InitFrom
from jaxrl.storage import migrations

_SWEPT = "swept options"


def from_config(
    stored: dict[str, Any], values: flags.FlagValues, fixed: Container[str] = ()
) -> Experiment:
    """No preset has a say. `jaxrl.train` then checks that the result continues the run.

    The options in `fixed` follow no budget, whatever the config says.
    """
    own = _own_algorithm(stored, values)
    task = tasks.find_task(values.env) if values.env else None
    config = migrations.upgraded(stored)  # Only now are the user's classes defined.
    steps, iterations = number(values, "steps"), number(values, "iterations")
    rebuilder = Rebuilder(
        given=_given(config, values),
        knows_classes=own is not None,
        has_functions=bool(config.get(SECTION, {}).get("algorithm")),
        # Such a command may be the one that started the run, repeated.
        takes_credentials=bool(own and values.env and (steps or iterations)),
    )
    algorithm = rebuilder.config(config["algorithm"], own)
    if task is None and not config["built_in_task"]:
        rebuilder.ask_for("--env=FILE.py:name")
    task = task or str(config["env"]["name"])
    config["env"] = _supplied_task(config["env"], task, rebuilder)
    recorded, replaced = _recorded_sweep(config, algorithm, rebuilder, values)
    if rebuilder.missing:
        raise ConfigError(
            "This run used your own code or credentials, which a run directory cannot supply. Add "
            f"{' '.join(rebuilder.missing)}"
        )
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(f"{config['algorithm']['type']} is no algorithm.")

    options = saved_runs.recorded_options(task, config, is_kept=True)[1]
    options |= {k: parsing.as_tuples(x) for k, x in config["env"].get(_SWEPT, {}).items()}
    changes = Changes.of(values, algorithm, task, options.get("pixels"))
    problem = _made(task, config["env"], options | changes.task_options | task_flags(values))
    sweep = _grown(recorded, _loaded(changes.sweep, rebuilder), replaced, algorithm)
    first = with_options(problem, x) if (x := task_options(sweeps.entries(sweep)[0])) else problem
    algorithm = _with_plans(algorithm, first, config, fixed)
    settings = {name: rebuilder.loaded(name, x) for name, x in changes.options.items()}
    settings |= {} if values.model is None else {"model": values.model}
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
        init_from=init_from.chosen(values) or _recorded_source(config, values),
        keep_best=values.keep_best if values["keep_best"].present else "keep_best" in config,
    )


def from_source(source: InitFrom, workdir: Path, values: flags.FlagValues) -> Experiment:
    """That of a new run with the settings of the runs that it starts from."""
    result = jaxrl.load_result(workdir)
    chosen = [run for run in result.runs if run.run in (source.runs or [run.run])] or result.runs
    overrides, stored = chosen[0].overrides, copy.deepcopy(result.config)
    wraps = getattr(find_type(stored["algorithm"]["type"]), "wraps", None)
    for name in (name for name in overrides if not name.startswith(TASK_PREFIX)):
        *slots, last = name.split(".")
        slots = slots if (*slots, last)[0] in stored["algorithm"] else [str(wraps), *slots]
        functools.reduce(operator.getitem, slots, stored["algorithm"])[last] = overrides[name]
    if values.env in (None, stored["env"]["name"]) or user_code.is_address(values.env):
        stored["env"][_SWEPT] = task_options(overrides)
    has_seeds = values["seed"].present or values["num_seeds"].present
    seeds = seeds_of(values) if has_seeds else list(dict.fromkeys(run.seed for run in chosen))
    for name in ("eval_every", "runs_at_once", "keep_best"):
        stored.pop(name, None)
    return from_config(stored | {"sweep": {}, "seeds": seeds}, values, fixed=overrides)


def _recorded_source(config: dict[str, Any], values: flags.FlagValues) -> InitFrom | None:
    if not (source := warm_start.recorded(config)):
        return None
    record = config["init_from"]
    if values.overwrite and not record["source"]:
        raise ConfigError("This run began from weights in memory. To start again, add --init_from.")
    return dataclasses.replace(source, critic_warmup_steps=record["critic_warmup_steps"])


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


def _given(config: dict[str, Any], values: flags.FlagValues) -> dict[str, str]:
    """The text for each option that a flag names, under every name that it may stand for."""
    swept = parsing.split("sweep", values.sweep or [])
    texts = {name: text.partition(",")[0] for name, text in swept.items()}
    texts |= parsing.split("set", values.set or [])
    texts |= {f"{TASK_PREFIX}reward_function": values.reward} if values.reward else {}
    wraps = getattr(find_type(config["algorithm"]["type"]), "wraps", None)
    short = {name: text for name, text in texts.items() if name not in config["algorithm"]}
    return {
        x + name: text for x in (TASK_PREFIX, f"{wraps}.") for name, text in short.items()
    } | texts


def _supplied_task(recorded: dict[str, Any], task: Any, rebuilder: Rebuilder) -> dict[str, Any]:
    """Its description, with the command's code and credentials in the place of the recorded."""

    def supplied(options: dict[str, Any]) -> dict[str, Any]:
        found = dict(options)
        for name in (name for name, value in options.items() if is_withheld(name, value)):
            value = found.pop(name)
            if TASK_PREFIX + name in rebuilder.given:
                found[name] = rebuilder.given[TASK_PREFIX + name]
            elif not (rebuilder.takes_credentials and is_a_credential(name, value)):
                flag = "--reward" if name == "reward_function" else f"--set={TASK_PREFIX}{name}"
                rebuilder.ask_for(f"{flag}={shown(name, value)}")
        return found

    fields = _fields(task, recorded)
    passed = (MADE_WITH, _SWEPT, *["options"] * (task == recorded["name"] or bool(fields)))
    sections = {x: supplied(recorded[x]) for x in passed if isinstance(recorded.get(x), dict)}
    rest = {name: x for name, x in recorded.items() if name not in fields}
    return rest | supplied({x: recorded[x] for x in fields if x in recorded}) | sections


def _fields(task: Any, recorded: dict[str, Any]) -> dict[str, Any]:
    """The defaults of a dataclass whose instance was made directly, and so noted no arguments."""
    if not (isinstance(task, type) and dataclasses.is_dataclass(task)) or MADE_WITH in recorded:
        return {}
    return {field.name: field.default for field in dataclasses.fields(task) if field.init}


def _made(task: Any, recorded: dict[str, Any], options: dict[str, Any]) -> Any:
    if not (fields := _fields(task, recorded)):
        return envs.make(task, **options)
    known = recorded | (recorded["options"] if isinstance(recorded.get("options"), dict) else {})
    arguments = {
        name: parsing.as_tuples(known[name])
        for name, default in fields.items()
        if name in known and known[name] != as_stored(describe(default))
        if isinstance(default, int | float | str | tuple | None) or default is dataclasses.MISSING
    }
    arguments |= {name: x for name, x in options.items() if name in fields}
    rest = {name: x for name, x in options.items() if name not in fields}
    return envs.make(call_factory(task, arguments)[0], **rest)


def _recorded_sweep(
    config: dict[str, Any], algorithm: Any, rebuilder: Rebuilder, values: flags.FlagValues
) -> tuple[Grid | Listed, set[str]]:
    """The sweep, and its options whose values are code or credentials, which flags replace."""
    recorded = config["sweep"]
    if isinstance(recorded, dict):
        pairs = [(name, x) for name, choices in recorded.items() for x in choices]
    else:
        pairs = [pair for entry in recorded for pair in entry.items()]
    annotations = {name: _annotation(algorithm, name) for name in dict(pairs)}
    replaced = {name for name, x in pairs if rebuilder.needs_flag(name, x, annotations[name])}

    def rebuilt(name: str, value: Any) -> Any:
        return None if name in replaced else rebuilder.value(name, value)

    if isinstance(recorded, list):
        if replaced and values.sweep_file is None:
            rebuilder.ask_for("--sweep_file=FILE.json")
        return [{k: rebuilt(k, x) for k, x in entry.items()} for entry in recorded], replaced
    swept = parsing.split("sweep", values.sweep or [])
    for name in sorted(replaced):
        if not (values.sweep_file or {name, name.removeprefix(TASK_PREFIX)} & swept.keys()):
            typed = (
                shown(name, x) if rebuilder.needs_flag(name, x, annotations[name]) else str(x)
                for x in recorded[name]
            )
            rebuilder.ask_for(f"--sweep={name}={','.join(typed)}")
    return {k: [rebuilt(k, x) for x in choices] for k, choices in recorded.items()}, replaced


def _annotation(algorithm: Algorithm | None, name: str) -> Any:
    with contextlib.suppress(ConfigError):  # It is the task's, or a whole nested config.
        return algorithm and find_option(algorithm, name).annotation
    return None


def _loaded(sweep: Grid | Listed, rebuilder: Rebuilder) -> Grid | Listed:
    if isinstance(sweep, list):
        return [{name: rebuilder.loaded(name, x) for name, x in one.items()} for one in sweep]
    return {name: [rebuilder.loaded(name, x) for x in choices] for name, choices in sweep.items()}


def _grown(
    recorded: Grid | Listed, given: Grid | Listed, replaced: set[str], algorithm: Algorithm
) -> Grid | Listed:
    """A grid gains values, and a list configurations. Those that it has may be given again."""
    if isinstance(recorded, dict) and isinstance(given, dict):
        grid = dict(recorded)
        for name, choices in given.items():
            if name in replaced:
                grid[name] = choices
            elif name in recorded or name.startswith(TASK_PREFIX):
                grid[name] = _joined(recorded.get(name, []), choices)
            else:  # The runs so far have the algorithm's own value.
                grid[name] = _joined([find_option(algorithm, name).value], choices)
        return grid
    if replaced:
        return given
    return _joined(sweeps.entries(recorded), sweeps.entries(given)) if given else recorded


def _joined(old: list[Any], new: list[Any]) -> list[Any]:
    known = {key_of(describe(x)) for x in old}
    return old + [x for x in new if key_of(describe(x)) not in known]


def _with_plans(
    algorithm: Algorithm, problem: Any, config: dict[str, Any], fixed: Container[str]
) -> Algorithm:
    """The options that followed the budget do so again, as in the command that started the run."""
    if not config.get("schedule"):
        return algorithm
    plans = migrations.plans(config, type(algorithm), algorithm.steps_on(problem))
    changes = {
        name: planned(parsing.as_tuples(x["value"]), grows=x["grows"], **{x["unit"]: x["budget"]})
        for name, x in plans.items()
        if name not in fixed
    }
    return algorithm.replace(**changes)


def _seeds(recorded: list[int], values: flags.FlagValues) -> list[int]:
    """`--num_seeds` alone counts all seeds. With `--seed`, they name those to add."""
    if values["seed"].present:
        return list(dict.fromkeys([*recorded, *seeds_of(values)]))
    count = len(seeds_of(values)) if values["num_seeds"].present else len(recorded)
    return [*recorded, *range(max(recorded) + 1, max(recorded) + 1 + count)][:count]
