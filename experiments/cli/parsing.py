"""Reads option values from text, guided by the option's type. Nothing is evaluated."""

import contextlib
import decimal
import re
import types
import typing
from collections.abc import Container, Mapping, Sequence
from typing import Any

from jaxrl.core import Config, ConfigError, unknown_name
from jaxrl.core.config import find_option
from jaxrl.core.problem import TASK_PREFIX

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(\[]*[)\]])")
_MAX_DIGITS = 30
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse_settings(config: Config, assignments: Sequence[str]) -> dict[str, Any]:
    """The values of `--set=name=value` flags."""
    return {
        name: parse_value(name, text, find_option(config, name).annotation)
        for name, text in split("set", assignments).items()
    }


def parse_sweep(config: Config, assignments: Sequence[str]) -> dict[str, list[Any]]:
    """The values of `--sweep=name=a,b` flags. Tuples go in brackets: `[64,64],[256,256]`."""
    return {
        name: _parse_choices(name, text, find_option(config, name).annotation)
        for name, text in split("sweep", assignments).items()
    }


def parse_task_flags(
    flag: str,
    assignments: Sequence[str],
    annotations: Mapping[str, Any],
    is_open: bool,
    taken: Container[str],
) -> tuple[dict[str, Any], list[str]]:
    """The values of the `--set` or `--sweep` flags that are a task's, and the other flags.

    A known option needs no prefix `env.`, unless the algorithm has `taken` its name. If the task
    `is_open` to other options, their values are read by their looks.
    """

    def is_the_tasks(assignment: str) -> bool:
        name = assignment.partition("=")[0].strip()
        return name.startswith(TASK_PREFIX) or (name in annotations and name not in taken)

    own = [x.strip().removeprefix(TASK_PREFIX) for x in filter(is_the_tasks, assignments)]
    parse, values = _parse_choices if flag == "sweep" else parse_value, {}
    for name, text in split(flag, own).items():
        if name not in annotations and not is_open:
            raise unknown_name("task option", name, annotations)
        values[name] = parse(name, text, annotations.get(name, Any))
    return values, [x for x in assignments if not is_the_tasks(x)]


def parse_value(name: str, text: str, annotation: Any) -> Any:
    """Text as a value of the annotated type. Ranges are checked by whatever takes the value."""
    text = text.strip()
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        if text.lower() in ("none", "null"):
            return None
        # One of a few names, or a list of them. Free text may have commas of its own.
        is_list = typing.get_origin(arguments[0]) is typing.Literal and re.search(r"[,(\[]", text)
        lists = (x for x in arguments if is_list and typing.get_origin(x) is tuple)
        return parse_value(name, text, next(lists, arguments[0]))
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
    return _parse_by_looks(name, text) if annotation is Any else text.strip("'\"")


def _parse_choices(name: str, text: str, annotation: Any) -> list[Any]:
    items = _COMMA_OUTSIDE_BRACKETS.split(text)
    if not all(item.strip() for item in items):
        raise ConfigError(f"--sweep={name}={text} has an empty value.")
    return [parse_value(name, item, annotation) for item in items]


def _parse_by_looks(name: str, text: str) -> Any:
    """Quotes keep text as it is."""
    if text[:1] in ("'", '"'):
        return parse_value(name, text, str)
    if "," in text or text[:1] + text[-1:] in ("[]", "()"):
        return parse_value(name, text, tuple[Any, ...])
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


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


def as_tuples(value: Any) -> Any:
    """JSON data as the command line would give it."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def split(flag: str, assignments: Sequence[str]) -> dict[str, str]:
    """The text of each `name=text`."""
    texts: dict[str, str] = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise ConfigError(f"--{flag}={assignment} must have the form --{flag}=name=value.")
        if name in texts:
            raise ConfigError(f"--{flag} gives {name} twice.")
        texts[name] = text
    return texts
