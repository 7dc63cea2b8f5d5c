"""Reads option values from text, guided by the option's type. Nothing is evaluated."""

import decimal
import re
import types
import typing
from collections.abc import Sequence
from typing import Any

from jaxrl.config import Config, find_option
from jaxrl.errors import ConfigError

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(\[]*[)\]])")
_MAX_DIGITS = 30
_TASK_PREFIX = "env."


def parse_settings(config: Config, assignments: Sequence[str]) -> dict[str, Any]:
    """The values of `--set=name=value` flags."""
    return {
        name: parse_value(name, text, find_option(config, name).annotation)
        for name, text in _split("set", assignments).items()
    }


def parse_task_options(
    task: Config, assignments: Sequence[str], swept: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """The values of the `--set` flags that are a task's, and the other flags.

    Options of a task may be named with the prefix `env.` or without.
    """

    def is_the_tasks(assignment: str) -> bool:
        name = assignment.partition("=")[0].strip()
        return name.startswith(_TASK_PREFIX) or name in vars(task)

    for assignment in filter(is_the_tasks, swept):
        raise ConfigError(
            f"--sweep={assignment} changes the task, and a run directory holds one task. "
            "Use --set, with a workdir for each value."
        )
    own = [x.strip().removeprefix(_TASK_PREFIX) for x in filter(is_the_tasks, assignments)]
    return parse_settings(task, own), [x for x in assignments if not is_the_tasks(x)]


def parse_sweep(config: Config, assignments: Sequence[str]) -> dict[str, list[Any]]:
    """The values of `--sweep=name=a,b` flags. Tuples go in brackets: `[64,64],[256,256]`."""
    sweep = {}
    for name, text in _split("sweep", assignments).items():
        annotation = find_option(config, name).annotation
        items = _COMMA_OUTSIDE_BRACKETS.split(text)
        if not all(item.strip() for item in items):
            raise ConfigError(f"--sweep={name}={text} has an empty value.")
        sweep[name] = [parse_value(name, item, annotation) for item in items]
    return sweep


def parse_value(name: str, text: str, annotation: Any) -> Any:
    """Text as a value of the annotated type. Ranges are checked by whatever takes the value."""
    text = text.strip()
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return None if text.lower() in ("none", "null") else parse_value(name, text, arguments[0])
    if origin is tuple:
        inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
        items = inner.removesuffix(",").split(",") if inner.strip() else []
        return tuple(parse_value(name, item, arguments[0]) for item in items)
    if annotation is bool:
        if text.lower() not in _BOOLEANS:
            raise ConfigError(f"{name}={text} must be true or false.")
        return _BOOLEANS[text.lower()]
    if annotation in (int, float):
        return _parse_number(name, text, annotation)
    return text.strip("'\"")


def _parse_number(name: str, text: str, kind: type) -> Any:
    """Whole numbers may be written as 4e6 or 4_000_000."""
    try:
        if kind is float:
            return float(text)
        number = decimal.Decimal(text)
        if number.adjusted() < _MAX_DIGITS and number == int(number):
            return int(number)
    except (ValueError, ArithmeticError):
        pass
    wanted = (
        "a whole number, such as 1000 or 4e6" if kind is int else "a number, such as 0.5 or 3e-4"
    )
    raise ConfigError(f"{name}={text} must be {wanted}.")


def _split(flag: str, assignments: Sequence[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise ConfigError(f"--{flag}={assignment} must have the form --{flag}=name=value.")
        if name in texts:
            raise ConfigError(f"--{flag} gives {name} twice.")
        texts[name] = text
    return texts
