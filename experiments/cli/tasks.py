"""From `--env`, `--algo` and their `--set` flags, or from a run directory, to a problem."""

import functools
import json
import logging
from collections.abc import Sequence
from typing import Any

from absl import flags

import jaxrl
from jaxrl import envs
from jaxrl.core import migrations, user_code
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.behaviour import comparison, fingerprints
from jaxrl.core.behaviour.comparison import SECTION
from jaxrl.core.behaviour.fingerprints import without_addresses
from jaxrl.core.config import Config, list_options
from jaxrl.core.differences import differences
from jaxrl.core.errors import ConfigError
from jaxrl.core.problem import MADE_WITH, task_options
from jaxrl.core.record import find_type
from jaxrl.envs import adapters
from jaxrl.envs.factory import call_factory
from jaxrl.envs.physics.dynamics import Dynamics
from jaxrl.envs.registry import default_options
from jaxrl.envs.tasks.catalog import mujoco_names
from jaxrl.experiments.cli.parsing import parse_task_flags

_logger = logging.getLogger("jaxrl")


def find_task(text: str) -> Any:
    """What `envs.make` takes for the value of `--env`."""
    return user_code.load(text, "task") if user_code.is_address(text) else text


def load_algorithm(address: str) -> Algorithm:
    """A user's own, from an instance, a class or a function."""
    found = user_code.load(address, "algorithm")
    try:
        algorithm = found() if callable(found) else found
    except TypeError as error:
        raise ConfigError(f"Could not call {address} without arguments: {error}.") from error
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(f"{address} must be a jaxrl.extend.Algorithm, not {algorithm!r:.100}.")
    return algorithm


def option_types(task: Any, pixels: Config | None) -> tuple[dict[str, Any], bool]:
    """The annotations of a task's known options, and whether it may have others."""
    is_open = not isinstance(task, str) or adapters.library_of(task) is not None
    own = task if isinstance(task, Config) else None
    if not is_open:
        own = default_options(task)
    elif isinstance(task, envs.MujocoTask):
        own, is_open = Dynamics(), False
    configs = filter(None, (own, pixels))
    return {x.name: x.annotation for config in configs for x in list_options(config)}, is_open


def as_typed(name: str, choices: list[Any]) -> list[Any]:
    """A fixed factor is labelled 2.0, and not as a range with one end."""
    is_factor = name in vars(Dynamics())
    return [x[0] if is_factor and isinstance(x, tuple) and len(x) == 1 else x for x in choices]


def define_flags_for_a_run(values: flags.FlagValues) -> None:
    """Those of commands that use a run's policies. A run directory never chooses code to run."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    string("env", None, "Another task, or your own named again. [the run's own]")
    string("algo", None, "Your own algorithm named again, if it defines the policy.")
    flags.DEFINE_multi_string(
        "set", None, "env.name=value: changes an option of the task.", flag_values=values
    )
    string("physics", None, "The engine. [the run's own]")
    string("reward", None, "A text run's own, named again.")
    flags.DEFINE_float("alpha", None, "For a CVaR policy. [the run's own]", flag_values=values)


class RunTasks:
    """The task of each run of a sweep, as those flags change it."""

    def __init__(
        self, result: jaxrl.Result, values: flags.FlagValues, *, is_scored: bool = True
    ) -> None:
        self._config, recorded = result.config, migrations.completed_task(result.config["env"])
        self._task = find_task(values.env) if values.env else _built_in_name(recorded)
        is_kept = not (values.physics or values.set)
        self._options = _recorded_options(self._task, recorded, result.config.get(SECTION), is_kept)
        self._options |= {"physics": values.physics} if values.physics else {}
        self._changes = self._parse_changes(values.set or [])
        self._is_compared = bool(values.env) or not self._changes
        self._must_match = is_scored and not (values.env or values.physics)
        self._changes |= {"reward_function": values.reward} if values.reward else {}
        self._made: dict[str, Any] = {}

    def of(self, run: jaxrl.Run) -> Any:
        """Runs with the same task share one."""
        swept = {name: _as_tuples(x) for name, x in task_options(run.overrides).items()}
        options = self._options | swept | self._changes
        if (used := options.get("reward_function")) and "reward_function" not in self._changes:
            raise ConfigError(
                f"This run scored with your own code. To run it, add --reward={used}."
            )
        used = self._task == "Data" and options.get("environment")
        if used and "environment" not in self._changes:
            raise ConfigError(
                f"This run played in your own code. To run it, add --set=env.environment={used}."
            )
        if repr(options) not in self._made:
            self._made[repr(options)] = task = envs.make(self._task, **options)
            if self._is_compared and (
                changes := self._differences(task, task_options(run.overrides))
            ):
                text = "The task is not what the run trained on: " + "; ".join(changes) + "."
                if self._must_match:
                    raise ConfigError(f"{text} To score on it anyway, add --env={self._task}.")
                _logger.warning(text)
        return self._made[repr(options)]

    def _differences(self, task: Any, swept: dict[str, Any]) -> list[str]:
        current = without_addresses(json.loads(json.dumps(task.describe()), parse_constant=str))
        recorded = without_addresses(migrations.completed_task(self._config["env"], current))
        found = differences(("env",), recorded, {name: current.get(name) for name in recorded})
        if not swept and (settings := list(map(str, found))):
            return settings
        if SECTION not in self._config:
            return []
        now = {SECTION: {"tasks": [fingerprints.of_task(task, swept)]}}
        return comparison.changes(self._config, now, only="task")

    def _parse_changes(self, assignments: Sequence[str]) -> dict[str, Any]:
        types, is_open = option_types(self._task, self._options.get("pixels"))
        changes, others = parse_task_flags("set", assignments, types, is_open, taken=())
        if others:
            raise ConfigError(f"--set={others[0]} is no option of the task: those begin with env.")
        return changes


def _recorded_options(
    task: Any, recorded: dict[str, Any], behaviour: dict[str, Any] | None, is_kept: bool
) -> dict[str, Any]:
    """Those of a run's that apply to this task. `is_kept` says that no flag changes it."""
    arguments = {name: _as_tuples(x) for name, x in recorded.get(MADE_WITH, {}).items()}
    made, left = call_factory(task, arguments)
    options = {name: x for name, x in arguments.items() if name not in left}
    is_same = isinstance(made, str) and made == recorded["name"]
    if isinstance(made, envs.MujocoTask) or made in mujoco_names():
        options["physics"] = recorded.get("physics", "auto")
        options |= {"pixels": envs.Pixels(**recorded["pixels"])} if "pixels" in recorded else {}
        if is_same or getattr(made, "name", None) == recorded["name"]:
            options |= recorded.get("solver_changes", {}) | recorded.get("dynamics", {})
    elif behaviour and made is not task:
        wrapped = behaviour["tasks"][0].get("wraps", {}).values()
        if len(engines := {x["physics"] for x in wrapped if "physics" in x}) == 1:
            options["physics"] = engines.pop()
    # A run without a fingerprint is older than the fixes to its physics.
    is_legacy = recorded.get(migrations.LEGACY_PHYSICS, behaviour is None)
    if is_legacy and is_kept and _is_its_model(made, recorded):
        options[migrations.LEGACY_PHYSICS] = True
    return options | (recorded.get("options", {}) if is_same else {})


def _is_its_model(made: Any, recorded: dict[str, Any]) -> bool:
    """Whether this is the run's own task, and one that jaxrl simulates or adapts from MJX."""
    if isinstance(made, str | envs.MujocoTask):
        return bool(recorded.get("model")) and getattr(made, "name", made) == recorded["name"]
    return bool(recorded.get("model") and adapters.library_of(made))


def _as_tuples(value: Any) -> Any:
    """As the command line gave them, before JSON."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _built_in_name(recorded: dict[str, Any]) -> str:
    """A user's own game or table may bear a built-in one's name."""
    name, family = str(recorded["name"]), recorded.get("family", "control")
    if family == "mean_field":
        is_ours = recorded["type"].startswith("jaxrl.")
    else:
        is_ours = family == "control" or "options" in recorded
    is_adapted = adapters.library_of(name) and "options" in recorded
    if (is_ours and name in envs.names(family)) or is_adapted:
        return name
    package = {"mean_field": "jaxrl.mean_field", "text": "jaxrl.llm"}.get(family, "jaxrl")
    raise ConfigError(
        f"This run's task, {name!r}, is not built in. Name it with --env=FILE.py:name, or use "
        f"Python: {package}.evaluate(jaxrl.load_result(workdir).policy(run), env)."
    )


def load_run(arguments: Sequence[str], values: flags.FlagValues, usage: str) -> jaxrl.Result:
    """The directory that a command names, once the user's classes that it needs are defined."""
    if len(arguments) != 1:
        raise ConfigError(f"Name one run directory. Usage: jaxrl {usage}")
    if values.algo:
        user_code.load(values.algo, "algorithm")
    if values.env:
        find_task(values.env)
    return jaxrl.load_result(arguments[0])


def algorithm_class(config: dict[str, Any]) -> Any:
    """That of a run if it is defined, and else the nearest of its bases that is ours."""
    kind = find_type(config["algorithm"].get("type", ""))
    return kind if kind and issubclass(kind, Algorithm) else Algorithm


def policy_changes(values: flags.FlagValues) -> dict[str, Any]:
    """The options of a saved policy that flags change."""
    return {} if values.alpha is None else {"alpha": values.alpha}


def policy_of(
    result: jaxrl.Result, run: int, values: flags.FlagValues, *, is_played: bool = True
) -> jaxrl.Policy:
    """That of a run, as the flags change it."""
    policy = result.policy(run)
    policy = policy if values.alpha is None else policy.with_alpha(values.alpha)
    return policy._for_changed_task() if values.set and is_played else policy


def one_policy(
    arguments: Sequence[str], values: flags.FlagValues, usage: str, *, is_played: bool = True
) -> tuple[Any, Any]:
    """The policy and the task of the run that `--run` picks from a directory."""
    result = load_run(arguments, values, usage)
    tasks = RunTasks(result, values, is_scored=False)
    return policy_of(result, values.run, values, is_played=is_played), tasks.of(
        result.runs[values.run]
    )
