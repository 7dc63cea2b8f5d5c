"""Gives what was stored before an option or a field existed the value that keeps its behaviour."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from jaxrl.core.archive import earlier_values as earlier_values
from jaxrl.core.behaviour.hashing import without_credentials
from jaxrl.core.config import Config, describe
from jaxrl.core.problem import public_data
from jaxrl.core.record import find_type, own_classes

LEGACY_PHYSICS = "legacy_physics"


def completed(stored: Any) -> Any:
    """What `describe` once gave, with the options that its configs have gained since."""
    if isinstance(stored, list):
        return [completed(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    inner = {name: completed(item) for name, item in stored.items()}
    return _with_options(inner, _config_class(stored.get("type")))


def completed_task(stored: dict[str, Any], current: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The same for a task's description, which keeps options without the name of their class.

    Only `current`, the task's description today, shows whether a fix to its physics concerns it.
    """
    task = {name: completed(item) for name, item in without_credentials(stored).items()}
    if LEGACY_PHYSICS in current:
        task.setdefault(LEGACY_PHYSICS, True)
    if stored.get("family") == "mean_field":
        return _completed_game(task)
    for section, kind in {
        "options": _recipe(task),
        "pixels": _config_class("jaxrl.Pixels"),
    }.items():
        if isinstance(task.get(section), dict):
            task[section] = _with_options(task[section], kind)
    return _with_options(task, _config_class(task.get("type")))


def _completed_game(game: dict[str, Any]) -> dict[str, Any]:
    if not ((kind := _config_class(game.get("type"))) and game.keys() >= {"options", "constants"}):
        return game
    names = {field.name for field in dataclasses.fields(kind)}
    promoted = {name: x for name, x in game["constants"].items() if name in names}
    constants = _as_json(public_data(kind)) | game["constants"]
    return game | {
        "options": _with_options(promoted | game["options"], kind),
        "constants": {name: x for name, x in constants.items() if name not in names},
    }


def _recipe(task: Mapping[str, Any]) -> Any:
    """The class of the options that built a text task or a table."""
    if task.get("family") == "text":
        return _config_class(f"jaxrl.{task.get('name')}")
    if task.get("family") != "tabular":
        return None
    kinds = (
        _config_class(x) for x, where in own_classes().items() if "jaxrl.envs.tabular" in where
    )
    return next((x for x in kinds if getattr(x, "task", None) == task.get("name")), None)


def _config_class(name: Any) -> Any:
    kind = find_type(name) if isinstance(name, str) else None
    return kind if kind and issubclass(kind, Config) else None


def _with_options(stored: dict[str, Any], kind: Any) -> dict[str, Any]:
    values = earlier_values(kind) if kind else {}
    return stored | _as_json(describe({x: values[x] for x in values if x not in stored}))


def _as_json(data: dict[str, Any]) -> dict[str, Any]:
    """As it would read back from `config.json`."""
    return dict(json.loads(json.dumps(data), parse_constant=str))
