"""Calls a user's code on text that nobody foresaw, and outlives its failures."""

import inspect
import logging
import math
import numbers
from collections.abc import Callable
from typing import Any

from jaxrl.core import ConfigError, checked, user_code, warning_log
from jaxrl.llm.cache import derived

_logger = logging.getLogger("jaxrl")


class Guard:
    """Holds the user's functions of one task, and logs each kind of failure once."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    @derived
    def function(self, given: Any, *parameters: str) -> Callable[..., Any]:
        """Found once for a run, so that editing its file changes no run under way."""
        return find_function(given, *parameters)

    def call(
        self,
        noun: str,
        function: Callable[[], Any],
        convert: Callable[[Any], Any],
        origin: str,
        completion: str,
        is_only_watched: bool = False,
    ) -> Any:
        """`convert(function())`, or None if either raises. `convert` says what is amiss."""
        try:
            value = function()
        except Exception as error:  # The user's code.
            kind, fault = type(error).__name__, f"raised {error!r:.300}"
        else:
            try:
                return convert(value)
            except (TypeError, ValueError) as error:
                kind, fault = type(value).__name__, f"returned {value!r:.100} ({error})"
        effect = "Such completions teach nothing, and count at the worst score."
        if is_only_watched:
            effect = "Its weight is 0, so such completions only count at its worst score in logs."
        text = (
            f"The {noun} {fault} on {origin}, for the completion {completion!r:.200}. {effect} "
            "Where no score_range says what that is, a mean over them is not reported."
        )
        if (topic := f"{noun} {kind}") in self._seen:
            warning_log.note(text, topic)
        else:
            self._seen.add(topic)
            _logger.warning("%s", text, extra={"topic": topic})
        return None


def as_number(value: Any) -> float:
    """Refuses anything but a finite one."""
    value = value.item() if hasattr(value, "item") else value
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise ValueError("not a finite number")
    return float(value)


def as_share(value: Any) -> float:
    """Refuses anything but a number from 0 to 1."""
    if not 0 <= (number := as_number(value)) <= 1:
        raise ValueError("not between 0 and 1")
    return number


def checked_range(given: Any) -> tuple[float, float] | None:
    """A `score_range`."""
    bounds = checked("score_range", given, tuple[float, ...] | None)
    if bounds is not None and not (len(bounds) == 2 and bounds[0] < bounds[1]):
        raise ConfigError(f"score_range={given!r} must be the lowest score and then the highest.")
    return None if bounds is None else (bounds[0], bounds[1])


def stated_range(scorer: Any) -> tuple[float, float] | None:
    """The attribute `score_range` of a user's function or environment."""
    return checked_range(getattr(scorer, "score_range", None))


def find_function(given: Any, *parameters: str) -> Callable[..., Any]:
    """A function that a user has passed, or named as `FILE.py:name` or `module:name`."""
    function = user_code.load(given, "function") if isinstance(given, str) else given
    if not callable(function):
        raise ConfigError(f"{given} must be a function, not a {type(function).__name__}.")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError as error:
        raise ConfigError(f"{given} must take ({', '.join(parameters)}): {error}.") from error
    return function
