"""`jaxrl eval --data`: the problem that a run's family makes of the user's data."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from absl import flags

import jaxrl
from jaxrl import envs
from jaxrl.core import ConfigError
from jaxrl.core.family import Family, family_of
from jaxrl.core.problem import task_options
from jaxrl.experiments.cli import tasks
from jaxrl.experiments.cli.parsing import as_tuples, parse_task_flags
from jaxrl.experiments.cli.stored_options import names_code
from jaxrl.experiments.cli.stored_task import recorded_options


def for_each_run(result: jaxrl.Result, make: Callable[[Mapping[str, Any]], Any]) -> list[Any]:
    """`make` of the options with which a run read its own data. Equal options share a problem."""
    recorded = result.config["env"]
    read_data = result.config["built_in_task"] and recorded["name"] == family_of(recorded).data_task
    inherited = [options_of(result, run) if read_data else {} for run in result.runs]
    made = {key: make(x) for key, x in {repr(x): x for x in inherited}.items()}
    return [made[repr(options)] for options in inherited]


def data_problem(
    family: Family,
    values: flags.FlagValues,
    inherited: Mapping[str, Any],
    own_flags: Container[str] = (),
) -> Any:
    """One that evaluates on all of `--data`."""
    tasks.check_data_task(task := tasks.data_task_of(family), values)
    changes, scored = task_changes(task, values, own_flags), family.scored_data(values.data)
    if fixed := [name for name in scored if name in changes]:
        raise ConfigError(f"All of --data is scored, so leave {fixed[0]} out.")
    changes |= tasks.reward_option(values.reward)
    for name, refusal in family.code_options.items():
        if names_code(given := inherited.get(name)) and name not in changes:
            listed = given if isinstance(given, list | tuple) else [given]
            raise ConfigError(refusal.format(" --reward=".join(map(str, listed))))
    return envs.make(task, **{**inherited, **changes, **scored})


def task_changes(
    task: Any, values: flags.FlagValues, own_flags: Container[str], more: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """The values of `--set`. `more` has the annotations of further options."""
    types, is_open = tasks.option_types(task, None)
    changes, others = parse_task_flags("set", values.set or [], {**types, **more}, is_open, ())
    if others:
        is_flag = others[0].partition("=")[0] in own_flags
        hint = f"Use --{others[0]}." if is_flag else "`jaxrl list` shows a task's options."
        raise ConfigError(f"--set={others[0]} is no option of the task. {hint}")
    return changes


def options_of(result: jaxrl.Result, run: jaxrl.Run) -> dict[str, Any]:
    """Those of a run's built-in task."""
    options = recorded_options(str(result.config["env"]["name"]), result.config, True)[1]
    return options | {name: as_tuples(x) for name, x in task_options(run.overrides).items()}
