"""Splits a sweep into batches that each fit in memory and share a compiled program."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import hardware, mappings, trees, warning_log
from jaxrl.core.errors import ConfigError
from jaxrl.core.files import format_bytes
from jaxrl.core.problem import StaticProblem
from jaxrl.runner.compile.host_program import HostProgram
from jaxrl.runner.compile.program import Program, abstract_run_state, compile_program
from jaxrl.runner.plan.sweep import RunSpec

# Wider batches outgrow a CPU's caches, and each of their runs gets slower.
_RUNS_PER_CORE = 4

mappings.also_release(compile_program.cache_clear)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """Runs that train together. Copies of the last one pad them to `width`."""

    specs: Sequence[RunSpec]
    width: int

    @property
    def structure(self) -> Any:
        """The static options, which all specs share."""
        return jax.tree.structure(self.specs[0].algorithm)

    @property
    def problem(self) -> StaticProblem:
        """All specs share it too."""
        return self.specs[0].problem

    @functools.cached_property
    def is_compiled(self) -> bool:
        """If not, its width must be 1."""
        return self.specs[0].algorithm.is_compiled(self.problem.problem)

    def program(self, device: Any = None) -> Program | HostProgram:
        """The compiled program, from a cache if it was used before."""
        if not self.is_compiled:
            return HostProgram(self.structure, self.problem)
        device = device or hardware.devices()[0]
        return compile_program(self.structure, self.problem, self.width, device)

    def state_bytes(self) -> int:
        """The size of the batch's training state, on each device."""
        if not self.is_compiled:
            return trees.size_in_bytes(jax.tree.map(_one_shard, self.program().shapes))
        return self.width * trees.size_in_bytes(abstract_run_state(self.structure, self.problem))

    @functools.cached_property
    def needed_bytes(self) -> int:
        """The state and the working buffers. It compiles the program."""
        return self.state_bytes() + self.program().working_bytes() + self.program().external_bytes

    @property
    def external_width(self) -> int:
        """How many of these runs fit in the memory that XLA leaves to a library such as Warp."""
        needed, limit = self.program().external_bytes, self.program().external_limit
        return self.width if limit is None or needed <= limit else self.width * limit // needed

    def inputs(self) -> tuple[Any, np.ndarray]:
        """The stacked algorithms and seeds."""
        padded = [*self.specs, *[self.specs[-1]] * (self.width - len(self.specs))]
        algorithms = jax.tree.map(
            lambda *values: np.array(values, np.float32), *(spec.algorithm for spec in padded)
        )
        return algorithms, np.array([spec.seed for spec in padded], np.uint32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batcher:
    """Chooses batches under a memory limit, before anything is allocated."""

    lanes: int
    """How many batches this process can train at once: see `hardware.lanes`."""
    all_lanes: int
    """Those of all processes."""
    runs_at_once: int | None
    max_memory_gb: float | None
    announce: Callable[[str], None]

    def split(self, specs: Sequence[RunSpec]) -> list[Batch]:
        """Batches for runs that have none yet."""
        groups: dict[Any, list[RunSpec]] = {}
        for spec in specs:
            kind = jax.tree.structure(spec.algorithm), spec.problem
            groups.setdefault(kind, []).append(spec)
        return [
            batch
            for group in groups.values()
            for batch in self._split_group(group, len(group) / len(specs))
        ]

    def check_recorded(self, batch: Batch) -> None:
        """A run keeps its batch, because another width would round differently."""
        if (needed := batch.state_bytes()) > self._limit:
            raise self._too_large(batch, needed, "These runs began together and must stay so.")
        if self.runs_at_once and batch.width > self.runs_at_once:
            logging.getLogger("jaxrl").warning(
                "runs_at_once=%d does not apply to %d runs that began together.",
                self.runs_at_once,
                len(batch.specs),
                extra=warning_log.NOT_STORED,
            )

    def allows(self, batch: Batch) -> bool:
        """Whether a batch that was planned earlier is within today's limits."""
        if batch.width > (self.runs_at_once or batch.width) or batch.state_bytes() > self._limit:
            return False
        return batch.needed_bytes <= self._limit and batch.external_width == batch.width

    def fit_together(self, batches: Sequence[Batch]) -> bool:
        """Whether these may train at the same time. Only a CPU's lanes share their memory."""
        if not all(batch.is_compiled for batch in batches):
            return False
        if self._sharers == 1:
            return True
        # A user's callback need not be safe in two threads, and Python would run one at a time.
        if self._lanes_are_cores and any(x.program().calls_python for x in batches):
            return False
        return sum(x.needed_bytes for x in batches) <= self._limit

    def _split_group(self, specs: list[RunSpec], share: float) -> list[Batch]:
        """Unless `runs_at_once` decides, each lane in this share of them gets as many batches."""
        lanes = math.ceil(share * self.all_lanes)
        together = 1 if self.runs_at_once else lanes
        run_bytes = Batch(specs=specs, width=1).state_bytes()
        # With little memory, a lane for each run comes before several runs for a lane.
        room = self._limit // (1 if self.runs_at_once else min(self._sharers, len(specs)))
        widest = self.runs_at_once or min(room // run_bytes, self._efficient_width) or 1
        if not Batch(specs=specs, width=1).is_compiled:
            widest = 1
        self.announce(
            f"Training state: {format_bytes(run_bytes)} a run, for {len(specs)} "
            f"run{'s' * (len(specs) > 1)}. Compiling..."
        )
        while True:
            rounds = math.ceil(len(specs) / (widest * together))
            width = math.ceil(len(specs) / (rounds * together))
            batches = [
                Batch(specs=specs[first : first + width], width=width)
                for first in range(0, len(specs), width)
            ]
            limit, needed = self._limit if width == 1 else room, width * run_bytes
            if needed <= limit:
                needed = batches[0].needed_bytes
            if needed <= limit and (widest := batches[0].external_width) < width:
                if width == 1 or self.runs_at_once:
                    raise _too_large_beside_xla(batches[0])
                widest = max(1, widest)
                continue
            if needed <= limit:
                self._announce_split(batches, needed)
                return batches
            if width == 1:
                raise self._too_large(
                    batches[0], needed, "Use fewer environments or smaller sizes."
                )
            if self.runs_at_once:
                raise self._too_large(batches[0], needed, "Lower runs_at_once, or leave it unset.")
            widest = max(1, width * limit // needed)

    def _announce_split(self, batches: Sequence[Batch], needed: int) -> None:
        own = 1
        while own < min(self.lanes, len(batches)) and self.fit_together(batches[: own + 1]):
            own += 1
        used = min(own * self.all_lanes // self.lanes, len(batches))
        places = "cores" if self._lanes_are_cores else "devices"
        where, each = (f" on each of {used} {places}", " each") if used > 1 else ("", "")
        size = format_bytes(needed)
        self.announce(f"Training {batches[0].width} at a time{where}, in {size}{each}.")

    @property
    def _limit(self) -> int:
        """For each accelerator, or for all of a CPU's lanes."""
        if self.max_memory_gb is None:
            return hardware.usable_memory()
        return int(self.max_memory_gb * 1e9)

    @property
    def _lanes_are_cores(self) -> bool:
        return self.lanes > len(hardware.devices())

    @property
    def _sharers(self) -> int:
        return self.lanes if hardware.platform() == "cpu" else 1

    @property
    def _efficient_width(self) -> int:
        if hardware.platform() != "cpu":
            return 2**31
        return _RUNS_PER_CORE * max(1, hardware.cpu_count() // self.lanes)

    def _too_large(self, batch: Batch, needed: int, advice: str) -> ConfigError:
        runs = "One run needs" if batch.width == 1 else f"{batch.width} runs at once need"
        return ConfigError(
            f"{runs} at least {format_bytes(needed)} of memory, and the limit (max_memory_gb) is "
            f"{format_bytes(self._limit)}. {advice}"
        )


def _too_large_beside_xla(batch: Batch) -> ConfigError:
    program, fewer = batch.program(), "environments" if batch.width == 1 else "runs_at_once"
    return ConfigError(
        f"The simulator needs {format_bytes(program.external_bytes)} outside XLA's share of the "
        f"device, and {format_bytes(program.external_limit or 0)} is left. Use fewer {fewer}, or "
        "set XLA_CLIENT_MEM_FRACTION lower."
    )


def _one_shard(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    shape = x.sharding.shard_shape(x.shape) if x.sharding else x.shape
    return jax.ShapeDtypeStruct(shape, x.dtype)
