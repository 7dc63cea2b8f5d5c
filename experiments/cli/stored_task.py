"""Makes a task again from what `config.json` says of it."""

import dataclasses
from typing import Any

from jaxrl import envs
from jaxrl.core import Config, describe
from jaxrl.core.behaviour.comparison import SECTION
from jaxrl.core.problem import MADE_WITH, as_stored
from jaxrl.envs import adapters, registry
from jaxrl.envs.factory import call_factory
from jaxrl.envs.physics.dynamics import Dynamics
from jaxrl.envs.tasks.catalog import mujoco_names
from jaxrl.experiments.cli.parsing import as_tuples
from jaxrl.experiments.cli.stored_options import Rebuilder
from jaxrl.experiments.cli.tasks import as_typed
from jaxrl.storage import migrations


class StoredTask:
    """A run's task, to train on. Unless the command names it, it must be built in.

    Attributes:
      task: What `envs.make` takes.
      options: Its recorded options, with the command's code and credentials.
    """

    def __init__(self, config: dict[str, Any], named: Any, rebuilder: Rebuilder) -> None:
        recorded, asked = config["env"], len(rebuilder.missing)
        self.task = str(recorded["name"]) if named is None else named
        if named is None and not config["built_in_task"]:
            rebuilder.ask_for("--env=FILE.py:name")
        arguments = rebuilder.task_options(recorded.get(MADE_WITH, {}))
        self._fields, self.options = _fields(self.task, recorded), dict[str, Any]()
        if len(rebuilder.missing) > asked:
            return
        if self._fields:
            options = _changed_fields(self._fields, recorded) | _wrapped_engine(config)
        else:
            config = config | {"env": recorded | {MADE_WITH: arguments}}
            options = recorded_options(self.task, config, is_kept=True)[1]
        self.options = rebuilder.task_options(options)

    def known_value(self, name: str) -> list[Any]:
        """A list of an option's value, or an empty one if only the user's code knows that."""
        configs = _default_options(self.task), self.options.get("pixels")
        known = {k: x for config in configs if config for k, x in vars(config).items()}
        known |= self._fields | self.options
        return as_typed(name, [known[name]]) if name in known else []

    def make(self, changes: dict[str, Any]) -> Any:
        """With some options changed."""
        options = self.options | changes
        if not self._fields:
            return envs.make(self.task, **options)
        own = {name: options.pop(name) for name in self._fields if name in options}
        return envs.make(call_factory(self.task, own, options.get("physics", "auto"))[0], **options)


def recorded_options(
    task: Any, config: dict[str, Any], is_kept: bool
) -> tuple[Any, dict[str, Any]]:
    """What a task makes, and the run's options for that. `is_kept`: no flag changes the task."""
    recorded = config["env"]
    arguments = {name: as_tuples(x) for name, x in recorded.get(MADE_WITH, {}).items()}
    made, left = call_factory(task, arguments)
    options = {name: x for name, x in arguments.items() if name not in left}
    is_same = isinstance(made, str) and made == recorded["name"]
    if isinstance(made, envs.MujocoTask) or made in mujoco_names():
        options["physics"] = recorded.get("physics", "auto")
        options |= {"pixels": envs.Pixels(**recorded["pixels"])} if "pixels" in recorded else {}
        if is_same or getattr(made, "name", None) == recorded["name"]:
            options |= recorded.get("solver_changes", {}) | recorded.get("dynamics", {})
    elif made is not task:
        options |= _wrapped_engine(config)
    if (library := adapters.library_of(made)) and _is_its_model(made, recorded["name"]):
        options["privileged_keys"] = tuple(recorded.get("privileged_keys", ()))
        is_same |= library == "gymnasium" and not config["built_in_task"]  # For its time limit.
    if is_kept and _is_its_model(made, recorded["name"]):
        options |= migrations.physics_options(config)
    return made, options | (recorded.get("options", {}) if is_same else {})


def _wrapped_engine(config: dict[str, Any]) -> dict[str, str]:
    """That of the tasks within the run's own, if they have the same."""
    wrapped = config[SECTION]["tasks"][0].get("wraps", {}) if SECTION in config else {}
    engines = {x["physics"] for x in wrapped.values() if "physics" in x}
    return {"physics": engines.pop()} if len(engines) == 1 else {}


def _is_its_model(made: Any, name: str) -> bool:
    """Whether this is the run's own task, and one that jaxrl simulates or adapts."""
    if isinstance(made, str | envs.MujocoTask):
        return getattr(made, "name", made) == name
    return adapters.library_of(made) is not None


def _default_options(task: Any) -> Config | None:
    if isinstance(task, str) and not adapters.library_of(task):
        return registry.default_options(task)
    return Dynamics() if isinstance(task, envs.MujocoTask) else None


def _fields(task: Any, recorded: dict[str, Any]) -> dict[str, Any]:
    """The defaults of a dataclass whose instance was made directly, and so noted no arguments."""
    if not (isinstance(task, type) and dataclasses.is_dataclass(task)) or MADE_WITH in recorded:
        return {}
    defaults = {field.name: field.default for field in dataclasses.fields(task) if field.init}
    names = task.__name__, getattr(task, "name", None)
    return defaults if hasattr(task, "describe") and recorded["name"] in names else {}


def _changed_fields(defaults: dict[str, Any], recorded: dict[str, Any]) -> dict[str, Any]:
    known = recorded | (recorded["options"] if isinstance(recorded.get("options"), dict) else {})
    return {
        name: as_tuples(known[name])
        for name, default in defaults.items()
        if name in known and known[name] != as_stored(describe(default))
        if isinstance(default, int | float | str | tuple | None) or default is dataclasses.MISSING
    }
