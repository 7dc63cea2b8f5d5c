"""What this process can train at once."""

import logging
from collections.abc import Sequence

from jaxrl.core import hardware, warning_log
from jaxrl.core.config import checked
from jaxrl.core.errors import ConfigError
from jaxrl.core.files import format_bytes
from jaxrl.runner.compile.batch import Batch

# Wider batches outgrow a CPU's caches, and each of their runs gets slower.
_RUNS_PER_CORE = 4


class Capacity:
    """The hardware, under the user's limits.

    Attributes:
      workers: The device of each batch that can train at the same time as the others.
      memory: The bytes for each accelerator, or for all of a CPU's workers.
      sharers: How many workers divide `memory` among them.
      efficient_width: The most runs that a batch gets by default.
    """

    def __init__(self, *, runs_at_once: int | None, max_memory_gb: float | None) -> None:
        self.runs_at_once: int | None = checked("runs_at_once", runs_at_once, int | None, minimum=1)
        limit = checked("max_memory_gb", max_memory_gb, float | None, above=0)
        self.memory = hardware.usable_memory() if limit is None else int(limit * 1e9)
        self.workers = hardware.lanes()
        self.workers_are_cores = len(self.workers) > len(hardware.devices())
        self.sharers, self.efficient_width = 1, 2**31
        if hardware.platform() == "cpu":
            self.sharers = len(self.workers)
            self.efficient_width = _RUNS_PER_CORE * max(1, hardware.cpu_count() // self.sharers)

    def admits(self, batches: Sequence[Batch]) -> bool:
        """Whether these may train at the same time."""
        if len(batches) == 1:
            return True
        if len(batches) > len(self.workers) or not all(batch.is_compiled for batch in batches):
            return False
        if self.sharers == 1:
            return True
        # A user's callback need not be safe in two threads, and Python would run one at a time.
        if self.workers_are_cores and any(x.program().calls_python for x in batches):
            return False
        if any(x.program().blocks_thread_pool for x in batches):
            return False
        return sum(x.needed_bytes for x in batches) <= self.memory

    def allows(self, batch: Batch) -> bool:
        """Whether a batch that was planned earlier is within today's limits."""
        if batch.width > (self.runs_at_once or batch.width) or batch.state_bytes() > self.memory:
            return False
        return batch.needed_bytes <= self.memory and batch.external_width == batch.width

    def check_started(self, batch: Batch) -> None:
        """A run keeps its batch, because another width would round differently."""
        if (needed := batch.state_bytes()) > self.memory:
            raise self.too_large(batch, needed, "These runs began together and must stay so.")
        if self.runs_at_once and batch.width > self.runs_at_once:
            logging.getLogger("jaxrl").warning(
                "runs_at_once=%d does not apply to %d runs that began together.",
                self.runs_at_once,
                len(batch.specs),
                extra=warning_log.NOT_STORED,
            )

    def too_large(self, batch: Batch, needed: int, advice: str) -> ConfigError:
        """The refusal of a batch that needs so many bytes."""
        runs = "One run needs" if batch.width == 1 else f"{batch.width} runs at once need"
        return ConfigError(
            f"{runs} at least {format_bytes(needed)} of memory, and the limit (max_memory_gb) is "
            f"{format_bytes(self.memory)}. {advice}"
        )
