"""Shows on standard error that long work goes on. Work that ends quickly shows nothing."""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

_QUIET_SECONDS = 3.0
_SECONDS_BETWEEN_FRAMES, _SECONDS_BETWEEN_LINES = 1.0, 30.0
_COMPILATION = "/jax/core/compile/"

_is_shown = contextvars.ContextVar("is_shown", default=False)
_under_way: list["_Work"] = []


@contextlib.contextmanager
def shown(enabled: bool) -> Iterator[None]:
    """Whether the work within it shows itself. Outside of any, none does."""
    token = _is_shown.set(enabled)
    try:
        yield
    finally:
        _is_shown.reset(token)


@contextlib.contextmanager
def working(
    label: str, total: int = 0, unit: str = "", *, done: int = 0
) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal or in a notebook, and two lines a minute in a log file.

    It gives the function to call with each further number of units that are done. Work without a
    `total` shows only its time.
    """
    work = _Work(label, total, unit, done)
    with work.displayed() if _is_shown.get() else contextlib.nullcontext():
        yield work.advance


class _Work:
    """A thread displays it, since one batch or one compilation may take minutes."""

    def __init__(self, label: str, total: int, unit: str, done: int) -> None:
        self._label, self._total, self._unit, self._done = label, total, unit, done
        self._began, self._ended, self._compilations = time.monotonic(), threading.Event(), 0
        self._marks = [(self._began, done)]

    def advance(self, units: int) -> None:
        self._done += units
        self._marks[2:] = [(time.monotonic(), self._done)]

    @contextlib.contextmanager
    def displayed(self) -> Iterator[None]:
        def enter(event: str, *_: Any, **__: Any) -> None:
            self._compilations += event.startswith(_COMPILATION)

        def leave(event: str, *_: Any, **__: Any) -> None:
            self._compilations -= event.startswith(_COMPILATION)

        jax.monitoring.register_scalar_listener(enter)
        jax.monitoring.register_event_duration_secs_listener(leave)
        (thread := threading.Thread(target=self._display, daemon=True)).start()
        _under_way.append(self)
        try:
            yield
        finally:
            self._ended.set()
            _under_way.remove(self)
            jax.monitoring.unregister_scalar_listener(enter)
            jax.monitoring.unregister_event_duration_listener(leave)
            thread.join()

    def _display(self) -> None:
        if self._ended.wait(_QUIET_SECONDS):
            return
        from tqdm.auto import tqdm  # Late, because it looks for a notebook.

        form = "{desc} |{bar}|" if self._total else "{desc}"
        bar = tqdm(desc=self._label, total=self._total, bar_format=form, leave=False, disable=None)
        # The work goes on if this cannot, as when a log file's disk is full.
        with contextlib.suppress(OSError), bar:
            while True:
                if not bar.disable:
                    bar.n, bar.desc = self._done, self._status(tqdm.format_interval)
                    bar.refresh()
                elif self in _under_way[-1:]:  # The innermost work says most.
                    tqdm.write(self._status(tqdm.format_interval), file=sys.stderr)
                pause = _SECONDS_BETWEEN_LINES if bar.disable else _SECONDS_BETWEEN_FRAMES
                if self._ended.wait(pause):
                    break

    def _status(self, clock: Callable[[float], str]) -> str:
        now, marks = time.monotonic(), list(self._marks)
        count = f"{self._done:,} of {self._total:,} {self._unit} in " if self._total else ""
        parts = [f"{self._label}: {count}{clock(now - self._began)}"]
        if len(marks) > 1:  # The first units, which include compiling, count only while alone.
            (start, before), (end, after) = marks[-2:]
            left = (end - start) * (self._total - after) / max(after - before, 1) - (now - end)
            parts += [f"{clock(left)} left"] * (left >= 1)
        return ", ".join(parts + ["compiling"] * (self._compilations > 0))
