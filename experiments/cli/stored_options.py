"""Makes options again from what `config.json` says of them.

A run directory never chooses code to run, and holds no credentials. The command must give those.
"""

import dataclasses
import inspect
import shlex
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

from jaxrl.core import Config, ConfigError, checked, describe, user_code
from jaxrl.core.behaviour.hashing import is_a_credential
from jaxrl.core.config import plain
from jaxrl.core.problem import TASK_PREFIX, as_stored
from jaxrl.core.record import find_type, type_name
from jaxrl.experiments.cli.parsing import parse_value

_NOT_FINITE = ("Infinity", "-Infinity", "NaN")  # JSON has no such numbers.
_DATA = (bool, int, float, str, tuple, list, dict, type(None))


def names_code(value: Any) -> bool:
    """Whether `user_code.load` would import something for it, or for any item of it."""
    if isinstance(value, list | tuple | dict):
        return any(map(names_code, value.values() if isinstance(value, dict) else value))
    place, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    return bool(place) and name.isidentifier()


def is_withheld(name: str, value: Any) -> bool:
    """Whether a recorded value is one that only the command can give."""
    return is_a_credential(name, value) or names_code(value)


def shown(name: str, value: Any) -> str:
    """Such a value, as the user would type it."""
    if is_a_credential(name, value):
        return "SECRET"
    if not names_code(value):
        return "FILE.py:name"
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


@dataclasses.dataclass(kw_only=True)
class Rebuilder:
    """It notes the flags that the command lacks, so that one message can list them all.

    Attributes:
      given: The name that a flag has and the text that it gives, by the full name of its option.
      knows_classes: Whether the command names an algorithm, whose file defines the user's classes.
      has_functions: Whether the run's algorithm held any code of the user's.
      takes_credentials: Whether those in the user's code will do.
      objects: The options that held a Python object, for which a flag's address is to be loaded.
      used: The names of the flags whose texts have been taken.
    """

    given: Mapping[str, tuple[str, str]]
    knows_classes: bool
    has_functions: bool
    takes_credentials: bool
    objects: set[str] = dataclasses.field(default_factory=set)
    used: set[str] = dataclasses.field(default_factory=set)
    missing: list[str] = dataclasses.field(default_factory=list)

    def ask_for(self, flag: str) -> None:
        """Notes a flag that the command must add."""
        if (quoted := shlex.quote(flag)) not in self.missing:
            self.missing.append(quoted)

    def config(self, recorded: Mapping[str, Any], own: Any = None, prefix: str = "") -> Any:
        """None if anything is missing. `own` is what the user's code has in its place."""
        kind = self._class(recorded["type"], own)
        if kind is None:
            for name in (name for name in recorded if is_a_credential(name, recorded[name])):
                self._supplied(prefix + name, recorded[name], None)
            return self.ask_for("--algo=FILE.py:name")
        hints, fields = typing.get_type_hints(kind), {x.name for x in dataclasses.fields(kind)}
        own_options = {x: plain(vars(own)[x]) for x in fields} if type(own) is kind else {}
        options = dict(own_options)
        for name, value in recorded.items():
            # Checksums are taken again, since a sweep may name other files.
            is_derived = name.endswith("_checksum") and name.removesuffix("_checksum") in fields
            if is_derived or (name in ("type", "name") and name not in fields):
                continue
            path, annotation, mine = prefix + name, hints.get(name), own_options.get(name)
            if value is None and not _takes_none(annotation):
                continue  # Another option has replaced it.
            if self.needs_flag(path, value, annotation):
                options[name] = self._supplied(path, value, mine)
            elif mine is None or not _is_kept(mine, value):
                options[name] = self.value(path, value, mine)
        return None if self.missing else kind(**options)

    def value(self, name: str, recorded: Any, own: Any = None) -> Any:
        """One that is data, or a config."""
        if isinstance(recorded, list | tuple):
            return tuple(self.value(name, item) for item in recorded)
        if isinstance(recorded, str) and recorded in _NOT_FINITE:
            return float(recorded)
        if not isinstance(recorded, dict):
            return recorded
        if "type" in recorded:
            return self.config(recorded, own, f"{name}.")
        return {key: self.value(name, item) for key, item in recorded.items()}

    def task_options(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Keywords of `envs.make`, less any that are missing or left to the user's code."""
        options = {}
        for name, value in recorded.items():
            path = TASK_PREFIX + name
            if not is_withheld(name, value):
                options[name] = value if isinstance(value, dict) else self.value(path, value)
            elif path in self.given or not (
                self.takes_credentials and is_a_credential(name, value)
            ):
                given = self._supplied(path, value, None)
                options |= {} if given is None else {name: given}
        return options

    def needs_flag(self, name: str, recorded: Any, annotation: Any) -> bool:
        """Whether an option's recorded value is code or a credential."""
        if isinstance(recorded, dict) and "type" in recorded:
            return False
        if is_withheld(name, recorded):
            return True
        is_object = isinstance(recorded, str) and (
            self.has_functions if annotation is Any else _is_function(recorded, annotation)
        )
        self.objects |= {name} if is_object else set()
        return is_object

    def loaded(self, name: str, value: Any) -> Any:
        """A flag's value, or the object at its address if the run had an object there."""
        is_object = isinstance(value, str) and name in self.objects and names_code(value)
        return user_code.load(value, "name") if is_object else value

    def _supplied(self, name: str, recorded: Any, own: Any) -> Any:
        if name in self.given:
            typed, text = self.given[name]
            self.used.add(typed)
            kind = tuple[str, ...] if isinstance(recorded, list | tuple) else str
            return self.loaded(name, parse_value(name, text, kind))
        if is_a_credential(name, recorded):
            if own and self.takes_credentials:
                return own
        elif own is not None and (names_code(own) or _is_kept(own, recorded)):
            return own
        if name != f"{TASK_PREFIX}reward_function":
            return self.ask_for(f"--set={name}={shown(name, recorded)}")
        for reward in recorded if isinstance(recorded, list | tuple) else [shown(name, recorded)]:
            self.ask_for(f"--reward={reward}")
        return None

    def _class(self, name: str, own: Any) -> type[Config] | None:
        if isinstance(own, Config) and type_name(type(own)) == name:
            return type(own)
        is_ours = name.startswith("jaxrl.")
        if not (is_ours or self.knows_classes):
            return None
        kind = find_type(name)
        if kind is None or not issubclass(kind, Config) or inspect.isabstract(kind):
            where = "This version of jaxrl" if is_ours else "The file of --algo"
            raise ConfigError(f"{where} does not define {name}, which the run needs.")
        return kind


def _is_kept(own: Any, recorded: Any) -> bool:
    """What JSON cannot give back is the user's, and is compared like the rest before training."""
    # A config may hold a credential, and a default rate would follow the stored options.
    if isinstance(own, Config) or type(own) is float:
        return False
    return not isinstance(own, _DATA) or bool(as_stored(describe(own)) == recorded)


def _is_function(text: str, annotation: Any) -> bool:
    """Whether it describes the value of an option that takes a name or a Python object."""
    members = (annotation, *typing.get_args(annotation))
    takes_function = any((typing.get_origin(x) or x) is Callable for x in members)
    names = (y for x in members if typing.get_origin(x) is Literal for y in typing.get_args(x))
    return takes_function and str not in members and text not in names


def _takes_none(annotation: Any) -> bool:
    try:
        checked("", None, annotation)
    except ConfigError:
        return False
    return True
