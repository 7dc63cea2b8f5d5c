"""From a run directory to its policies and tasks, as the flags of a command change them."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from absl import flags

import jaxrl
from jaxrl import envs
from jaxrl.core import Algorithm, ConfigError, user_code
from jaxrl.core.family import family_of
from jaxrl.core.problem import task_options
from jaxrl.core.record import find_type
from jaxrl.envs import adapters, registry
from jaxrl.experiments.cli.parsing import as_tuples, parse_task_flags
from jaxrl.experiments.cli.stored_options import names_code
from jaxrl.experiments.cli.stored_task import recorded_options
from jaxrl.experiments.cli.tasks import find_task, option_types, reward_option
from jaxrl.storage.task_changes import task_changes

_logger = logging.getLogger("jaxrl")


def define_flags(values: flags.FlagValues) -> None:
    """Those of commands that use a run's policies. A run directory never chooses code to run."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    string("env", None, "Another task, or your own named again. [the run's own]")
    string("algo", None, "Your own algorithm named again, if it defines the policy.")
    flags.DEFINE_multi_string(
        "set", None, "env.name=value: changes an option of the task.", flag_values=values
    )
    string("physics", None, "The engine. [the run's own]")
    flags.DEFINE_multi_string(
        "reward", None, "A text run's own, named again. Repeatable.", flag_values=values
    )
    flags.DEFINE_float("alpha", None, "For a CVaR policy. [the run's own]", flag_values=values)
    best = "Use the best policy of a run that trained with --keep_best."
    flags.DEFINE_bool("best", False, best, flag_values=values)


class RunTasks:
    """The task of each run of a sweep, as those flags change it."""

    def __init__(
        self, result: jaxrl.Result, values: flags.FlagValues, *, is_scored: bool = True
    ) -> None:
        self._config, recorded = result.config, result.config["env"]
        family = family_of(recorded)
        if not (values.env or result.config["built_in_task"]):
            raise ConfigError(
                f"This run's task, {recorded['name']!r}, is not built in. Name it with "
                f"--env=FILE.py:name, or use Python: {family.package}.evaluate("
                "jaxrl.load_result(workdir).policy(run), env)."
            )
        self._task = find_task(values.env) if values.env else str(recorded["name"])
        is_kept = not (values.physics or values.set)
        made, self._options = recorded_options(self._task, result.config, is_kept)
        # The task that will be built decides which options are code, whatever the directory says.
        is_named = isinstance(made, str) and not adapters.library_of(made)
        self._code_options = (registry.family_of_task(made) if is_named else family).code_options
        self._options |= {"physics": values.physics} if values.physics else {}
        self._changes = self._parse_changes(values.set or [])
        self._is_compared = bool(values.env) or not self._changes
        self._must_match = is_scored and not (values.env or values.physics)
        self._changes |= reward_option(values.reward)
        self._made: dict[str, Any] = {}

    def of(self, run: jaxrl.Run) -> Any:
        """Runs with the same task share one."""
        swept = {name: as_tuples(x) for name, x in task_options(run.overrides).items()}
        options = self._options | swept | self._changes
        for name, refusal in self._code_options.items():
            if names_code(given := options.get(name)) and name not in self._changes:
                listed = given if isinstance(given, list | tuple) else [given]
                raise ConfigError(refusal.format(" --reward=".join(map(str, listed))))
        if repr(options) not in self._made:
            self._made[repr(options)] = task = envs.make(self._task, **options)
            if self._is_compared and (
                changes := task_changes(self._config, task, task_options(run.overrides))
            ):
                text = "The task is not what the run trained on: " + "; ".join(changes) + "."
                if self._must_match:
                    raise ConfigError(f"{text} To score on it anyway, add --env={self._task}.")
                _logger.warning(text)
        return self._made[repr(options)]

    def _parse_changes(self, assignments: Sequence[str]) -> dict[str, Any]:
        types, is_open = option_types(self._task, self._options.get("pixels"))
        changes, others = parse_task_flags("set", assignments, types, is_open, taken=())
        if others:
            raise ConfigError(f"--set={others[0]} is no option of the task: those begin with env.")
        return changes


def load_run(arguments: Sequence[str], values: flags.FlagValues, usage: str) -> jaxrl.Result:
    """The directory that a command names, once the user's classes that it needs are defined."""
    if len(arguments) != 1:
        raise ConfigError(f"Name one run directory. Usage: jaxrl {usage}")
    if values.algo:
        user_code.load(values.algo, "algorithm")
    if values.env:
        find_task(values.env)
    result = jaxrl.load_result(arguments[0])
    return result.at_best() if values.best else result


def algorithm_class(config: dict[str, Any]) -> type[Algorithm]:
    """That of a run if it is defined, and else the nearest of its bases that is ours."""
    kinds = (find_type(str(x)) for x in (config["algorithm"].get("type"), config["algorithm_base"]))
    return next((x for x in kinds if x and issubclass(x, Algorithm)), Algorithm)


def policy_of(
    result: jaxrl.Result, run: int, values: flags.FlagValues, *, is_played: bool = True
) -> jaxrl.Policy:
    """That of a run, as the flags change it."""
    policy = result.policy(run)
    policy = policy if values.alpha is None else policy.with_alpha(values.alpha)
    return policy._for_changed_task() if values.set and is_played else policy


def one_policy(arguments: Sequence[str], values: flags.FlagValues, usage: str) -> tuple[Any, Any]:
    """The policy and the task of the run that `--run` picks from a directory."""
    result = load_run(arguments, values, usage)
    tasks = RunTasks(result, values, is_scored=False)
    policy = policy_of(result, values.run, values)
    return policy, tasks.of(result.runs[values.run])
