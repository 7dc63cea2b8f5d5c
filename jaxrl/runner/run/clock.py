"""Time, divided among the batches that train side by side."""

import contextlib
import threading
import time
from collections.abc import Iterator


class SharedClock:
    """Runs at 1/n while n batches train, so that their times add up to the time that passed.

    With several processes they add up to the mean of the processes' times.
    """

    def __init__(self, processes: int = 1) -> None:
        self._processes, self.batches, self._lock = processes, 0, threading.Lock()
        self._reading, self._read_at = 0.0, time.perf_counter()

    def __call__(self) -> float:
        """In seconds."""
        return self._update(0)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Counts one more batch."""
        self._update(1)
        try:
            yield
        finally:
            self._update(-1)

    def _update(self, more_batches: int) -> float:
        with self._lock:
            now = time.perf_counter()
            self._reading += (now - self._read_at) / (max(self.batches, 1) * self._processes)
            self._read_at, self.batches = now, self.batches + more_batches
            return self._reading
