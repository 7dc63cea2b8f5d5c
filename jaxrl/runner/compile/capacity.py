"""Which batches fit in this process, found before anything is allocated."""

import math
from collections.abc import Sequence

from jaxrl.core import ConfigError, checked, hardware, warning_log
from jaxrl.core.files import format_bytes
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.plan.sweep import RunSpec
from jaxrl.runner.plan.warm_start import WarmStart

# Wider batches outgrow a CPU's caches, and each of their runs gets slower.
_RUNS_PER_CORE = 4
_SMALLER = "Use fewer environments or smaller sizes."
_NARROWER = "Lower runs_at_once, or leave it unset."


class Capacity:
    """The hardware, under the user's limits.

    Attributes:
      workers: The device of each batch that can train at the same time as the others.
      memory: The bytes for each accelerator, or for all of a CPU's workers.
    """

    def __init__(self, *, runs_at_once: int | None, max_memory_gb: float | None) -> None:
        self.runs_at_once: int | None = checked("runs_at_once", runs_at_once, int | None, minimum=1)
        limit = checked("max_memory_gb", max_memory_gb, float | None, above=0)
        self.memory = hardware.usable_memory() if limit is None else int(limit * 1e9)
        self.workers = hardware.workers()
        self._workers_are_cores = len(self.workers) > len(hardware.devices())
        self._sharers, self._efficient_width = 1, 2**31
        if hardware.platform() == "cpu":
            self._sharers = len(self.workers)
            self._efficient_width = _RUNS_PER_CORE * max(1, hardware.cpu_count() // self._sharers)

    def split(
        self, specs: Sequence[RunSpec], workers: int, start: WarmStart | None = None
    ) -> list[Batch]:
        """Equal batches of one program. By default each of so many workers gets as many."""
        single, chosen = Batch(specs=specs, width=1), self.runs_at_once
        together, run_bytes = 1 if chosen else workers, single.state_bytes()
        # With little memory, a worker for each run comes before several runs for a worker.
        room = self.memory // (1 if chosen else min(self._sharers, len(specs)))
        widest = chosen or min(room // run_bytes, self._efficient_width)
        while True:
            widest = max(widest, 1) if single.is_compiled else 1
            rounds = math.ceil(len(specs) / (widest * together))
            width = math.ceil(len(specs) / (rounds * together))
            batches = [
                Batch(specs=specs[first : first + width], width=width, start=start)
                for first in range(0, len(specs), width)
            ]
            limit, needed = self.memory if width == 1 else room, width * run_bytes
            if needed <= limit:  # Only then is it worth compiling.
                needed = batches[0].needed_bytes
            widest = batches[0].external_width if needed <= limit else width * limit // needed
            if widest == width:
                return batches
            if width == 1 or chosen:
                if needed <= limit:
                    raise _too_large_beside_xla(batches[0])
                raise self._too_large(batches[0], needed, _SMALLER if width == 1 else _NARROWER)

    def describe(self, batches: Sequence[Batch], all_workers: int) -> str:
        """How these will train, with so many workers in all processes."""
        own = 1
        while own < len(batches) and self.admits(batches[: own + 1]):
            own += 1
        used = min(own * all_workers // len(self.workers), len(batches))
        places = "cores" if self._workers_are_cores else "devices"
        where, each = (f" on each of {used} {places}", " each") if used > 1 else ("", "")
        size = format_bytes(batches[0].needed_bytes)
        return f"Training {batches[0].width} at a time{where}, in {size}{each}."

    def admits(self, batches: Sequence[Batch]) -> bool:
        """Whether these may train at the same time."""
        if len(batches) == 1:
            return True
        if len(batches) > len(self.workers) or not all(batch.is_compiled for batch in batches):
            return False
        if self._sharers == 1:
            return True
        # A user's callback need not be safe in two threads, and Python would run one at a time.
        if self._workers_are_cores and any(x.program().calls_python for x in batches):
            return False
        if any(x.program().blocks_thread_pool for x in batches):
            return False
        return sum(x.needed_bytes for x in batches) <= self.memory

    def allows(self, batch: Batch) -> bool:
        """Whether a batch that was planned earlier is within today's limits."""
        if batch.width > 1 and not batch.is_compiled:
            return False
        if batch.width > (self.runs_at_once or batch.width) or batch.state_bytes() > self.memory:
            return False
        return batch.needed_bytes <= self.memory and batch.external_width == batch.width

    def check_started(self, batch: Batch) -> None:
        """A run keeps its batch, because another width would round differently."""
        if batch.width > 1 and not batch.is_compiled:
            raise ConfigError(
                f"These runs began together in a batch of {batch.width} and must stay so, but with "
                "these options, such as a mesh, runs train one at a time. Use the earlier options."
            )
        if (needed := batch.state_bytes()) > self.memory:
            raise self._too_large(batch, needed, "These runs began together and must stay so.")
        if self.runs_at_once and batch.width > self.runs_at_once:
            warning_log.show(
                f"runs_at_once={self.runs_at_once} does not apply to {len(batch.specs)} runs that "
                "began together."
            )

    def _too_large(self, batch: Batch, needed: int, advice: str) -> ConfigError:
        runs = "One run needs" if batch.width == 1 else f"{batch.width} runs at once need"
        return ConfigError(
            f"{runs} at least {format_bytes(needed)} of memory, and the limit (max_memory_gb) is "
            f"{format_bytes(self.memory)}. {advice}"
        )


def _too_large_beside_xla(batch: Batch) -> ConfigError:
    program, fewer = batch.program(), "environments" if batch.width == 1 else "runs_at_once"
    return ConfigError(
        f"The simulator needs {format_bytes(program.external_bytes)} outside XLA's share of the "
        f"device, and {format_bytes(program.external_limit or 0)} is left. Use fewer {fewer}, or "
        "set XLA_CLIENT_MEM_FRACTION lower."
    )
