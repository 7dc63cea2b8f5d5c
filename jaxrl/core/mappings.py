"""Frees old compiled programs before the process runs out of memory mappings.

Each kernel that XLA compiles for a CPU keeps a few, Linux often allows only 65,530, and XLA
crashes when it gets no more. JAX's caches keep thousands of programs alive.
"""

import functools
import gc
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxrl.core.errors import JaxrlError

_LIMIT, _MAPS = Path("/proc/sys/vm/max_map_count"), Path("/proc/self/maps")
_COMPILING = "/jax/core/compile/backend_compile_duration"
# Large programs take a few thousand, and several may be compiling at once.
_ROOM_TO_KEEP, _LEAST_ROOM = 20_000, 1_000
_MAX_SHARE_OF_TIME_COUNTING = 0.05
_caches: list[Callable[[], None]] = [jax.clear_caches]


def also_release(clear: Callable[[], None]) -> None:
    """Names the function that empties a further cache of compiled programs."""
    _caches.append(clear)


@functools.cache
def guard() -> None:
    """Checks before JAX compiles or loads a program, whichever of our functions asked for it."""
    try:
        limit = int(_LIMIT.read_text())
        _count()
    except (OSError, ValueError):  # Other systems have no such limit.
        return
    jax.monitoring.register_scalar_listener(_Guard(limit))


class _Guard:
    def __init__(self, limit: int) -> None:
        self._limit, self._most = limit, max(limit - _ROOM_TO_KEEP, limit // 2)
        self._threshold, self._counts_again_at = self._most, 0.0
        self._lock = threading.Lock()

    def __call__(self, event: str, value: Any, **labels: Any) -> None:
        if event == _COMPILING and self._lock.acquire(blocking=False):
            try:
                self._make_room()
            finally:
                self._lock.release()

    def _make_room(self) -> None:
        if time.monotonic() < self._counts_again_at:
            return
        began, count = time.thread_time(), _count()
        pause = (time.thread_time() - began) / _MAX_SHARE_OF_TIME_COUNTING
        if count > self._threshold:
            for clear in _caches:
                clear()
            gc.collect()
            count = _count()
            if self._limit - count < _LEAST_ROOM:
                raise JaxrlError(
                    f"This process holds {count:,} of the {self._limit:,} memory mappings that it "
                    "may, so compiling would crash it. Drop compiled functions that you no longer "
                    "need, restart it, or raise vm.max_map_count."
                )
            # What is left is in use, and freeing again at once would only repeat compilations.
            self._threshold = max(self._most, (count + self._limit) // 2)
        elif count < self._most:
            self._threshold = self._most
        # The less room is left, the less may be taken unseen.
        room = min(1, (self._limit - count) / _ROOM_TO_KEEP)
        self._counts_again_at = time.monotonic() + pause * room**2


def _count() -> int:
    return _MAPS.read_bytes().count(b"\n")
