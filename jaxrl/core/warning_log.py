"""Collects the warnings that the `jaxrl` logger gets, so that they are stored with the results.

Warnings are kept by topic, and the first of a topic stays. The topic is the text itself, unless a
warning whose wording varies names one: `logger.warning(..., extra={"topic": "reward raised"})`.
"""

import contextlib
import contextvars
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

Warnings = dict[str, str]
_Function = TypeVar("_Function", bound=Callable[..., Any])

_DEEPEST_WRAPPING = 4
_logger = logging.getLogger("jaxrl")
_current = contextvars.ContextVar[Warnings | None]("warnings", default=None)
_by_object: dict[int, Warnings] = {}


class _Listener(logging.Filter):
    """A filter, since any handler would end Python's own printing of warnings."""

    def __init__(self) -> None:
        super().__init__()
        self.sweeps: dict[int, Warnings] = {}
        self._lock, self._users = threading.Lock(), 0
        self._own_level = self._shown_from = logging.NOTSET

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and getattr(record, "is_stored", True):
            note(record.getMessage(), getattr(record, "topic", None))
        return record.levelno >= self._shown_from

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """A logger that the user has silenced stays silent, and is still heard here."""
        with self._lock:
            self._users += 1
            _logger.addFilter(self)
            if (level := _logger.getEffectiveLevel()) > logging.WARNING:
                self._own_level, self._shown_from = _logger.level, level
                _logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and self._shown_from:
                    _logger.setLevel(self._own_level)
                    self._shown_from = logging.NOTSET


_listener = _Listener()


def show(text: str) -> None:
    """Logs a warning that has no bearing on any number, or is stored in another way."""
    _logger.warning(text, extra={"is_stored": False}, stacklevel=2)


def note(text: str, topic: str | None = None) -> None:
    """Stores a warning without showing it, for code that shows each only once in a process."""
    if (own := _current.get()) is not None:
        own.setdefault(topic or text, text)
    elif threading.current_thread() is not threading.main_thread():
        for sweep in list(_listener.sweeps.values()):
            sweep.setdefault(topic or text, text)


@contextlib.contextmanager
def collecting(*, from_workers: bool = False) -> Iterator[Warnings]:
    """The warnings of this thread, and optionally of threads that have no collection of their own.

    Only the innermost collection gets a warning.
    """
    token = _current.set(found := Warnings())
    if from_workers:
        _listener.sweeps[id(found)] = found
    try:
        with _listener.listening():
            yield found
    finally:
        _listener.sweeps.pop(id(found), None)
        _current.reset(token)


def remembered(make: _Function) -> _Function:
    """Ties the warnings of a factory, `__init__` or `__post_init__` to the object that it makes."""

    @functools.wraps(make)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        with collecting() as found:
            made = make(*arguments, **options)
        if found:
            _attach(arguments[0] if made is None else made, found)
            _pass_on(found)
        return made

    return cast(_Function, wrapped)


def cached(maxsize: int | None) -> Callable[[_Function], _Function]:
    """Like `functools.lru_cache`, but a later caller collects the first call's warnings too."""

    def decorate(function: _Function) -> _Function:
        @functools.lru_cache(maxsize)
        def call(*arguments: Any, **options: Any) -> tuple[Any, Warnings]:
            with collecting() as found:
                return function(*arguments, **options), found

        @functools.wraps(function, updated=())
        def wrapped(*arguments: Any, **options: Any) -> Any:
            value, found = call(*arguments, **options)
            _pass_on(found)
            return value

        vars(wrapped).update(cache_clear=call.cache_clear, cache_info=call.cache_info)
        return cast(_Function, wrapped)

    return decorate


def of(problem: Any) -> Warnings:
    """Those that were given while a problem was made, or anything that it wraps."""
    found, level = Warnings(), [problem]
    for _ in range(_DEEPEST_WRAPPING if _by_object else 0):
        for one in level:
            found = _by_object.get(id(one), {}) | found
        parts = (x for one in level for x in getattr(one, "__dict__", {}).values())
        level = list({id(x): x for x in parts}.values())
    return found


def _attach(made: Any, found: Warnings) -> None:
    """By identity, since an attribute would become part of a record or of a description."""
    if id(made) not in _by_object:
        try:
            weakref.finalize(made, _by_object.pop, id(made), None)
        except TypeError:  # A tuple, or a class with slots.
            return
    _by_object[id(made)] = found | _by_object.get(id(made), {})


def _pass_on(found: Warnings) -> None:
    for topic, text in found.items() if _current.get() is not None else ():
        note(text, topic)
