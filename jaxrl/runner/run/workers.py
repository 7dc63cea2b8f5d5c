"""Trains batches side by side, each in a thread and on a device or a core of its own."""

from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax

from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.capacity import Capacity


class WorkerPool(futures.ThreadPoolExecutor):
    """It starts no more batches at once than the capacity admits."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(len(capacity.workers))
        self._capacity, self._idle = capacity, list(reversed(capacity.workers))
        self._busy: dict[futures.Future[None], tuple[Batch, Any]] = {}

    def wait_for_room(self, batch: Batch) -> Any:
        """The device on which it can start now. Raises the error of any batch that has ended."""
        while not self._capacity.admits([batch, *(x for x, _ in self._busy.values())]):
            self._wait_for_one()
        return self._idle[-1]

    def start(self, batch: Batch, work: Callable[[], None]) -> None:
        """On that device, and with what a `with` block has set for this thread."""
        settings = (jax.enable_x64, jax.default_device, jax.default_matmul_precision)
        x64, device, precision = (setting(setting.value) for setting in settings)

        def work_with_settings() -> None:
            with x64, device, precision:
                work()

        self._busy[self.submit(work_with_settings)] = batch, self._idle.pop()

    def wait_for_all(self) -> None:
        """Raises the first error as soon as it happens."""
        while self._busy:
            self._wait_for_one()

    def _wait_for_one(self) -> None:
        for done in futures.wait(self._busy, return_when=futures.FIRST_COMPLETED).done:
            self._idle.append(self._busy.pop(done)[1])
            done.result()
