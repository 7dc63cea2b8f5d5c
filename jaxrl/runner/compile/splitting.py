"""Splits runs into equal batches that fit in memory, before anything is allocated."""

import math
from collections.abc import Iterator, Sequence

from jaxrl.core.errors import ConfigError
from jaxrl.core.files import format_bytes
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.capacity import Capacity
from jaxrl.runner.console import Console
from jaxrl.runner.plan.sweep import RunSpec


def split(
    specs: Sequence[RunSpec], capacity: Capacity, all_workers: int, console: Console
) -> Iterator[Batch]:
    """Each program is compiled, and gets its share of the workers of all processes."""
    groups: dict[object, list[RunSpec]] = {}
    for spec in specs:
        groups.setdefault(spec.program_key, []).append(spec)
    for group in groups.values():
        console.announce(
            f"Training state: {format_bytes(Batch(specs=group, width=1).state_bytes())} a run, "
            f"for {len(group)} run{'s' * (len(group) > 1)}. Compiling..."
        )
        batches = _split_group(group, capacity, math.ceil(len(group) / len(specs) * all_workers))
        console.announce(_describe(batches, capacity, all_workers))
        yield from batches


def _split_group(specs: list[RunSpec], capacity: Capacity, workers: int) -> list[Batch]:
    """Unless `runs_at_once` decides, each of so many workers gets as many batches."""
    single, chosen = Batch(specs=specs, width=1), capacity.runs_at_once
    together, run_bytes = 1 if chosen else workers, single.state_bytes()
    # With little memory, a worker for each run comes before several runs for a worker.
    room = capacity.memory // (1 if chosen else min(capacity.sharers, len(specs)))
    widest = chosen or min(room // run_bytes, capacity.efficient_width)
    if not single.is_compiled:
        widest = 1
    while True:
        rounds = math.ceil(len(specs) / (max(widest, 1) * together))
        width = math.ceil(len(specs) / (rounds * together))
        batches = [
            Batch(specs=specs[first : first + width], width=width)
            for first in range(0, len(specs), width)
        ]
        limit, needed = capacity.memory if width == 1 else room, width * run_bytes
        if needed <= limit:  # Only then is it worth compiling.
            needed = batches[0].needed_bytes
        widest = batches[0].external_width if needed <= limit else width * limit // needed
        if widest == width:
            return batches
        if width == 1 or chosen:
            raise _refusal(batches[0], capacity, needed, limit)


def _refusal(batch: Batch, capacity: Capacity, needed: int, limit: int) -> ConfigError:
    if needed > limit and batch.width == 1:
        return capacity.too_large(batch, needed, "Use fewer environments or smaller sizes.")
    if needed > limit:
        return capacity.too_large(batch, needed, "Lower runs_at_once, or leave it unset.")
    program, fewer = batch.program(), "environments" if batch.width == 1 else "runs_at_once"
    return ConfigError(
        f"The simulator needs {format_bytes(program.external_bytes)} outside XLA's share of the "
        f"device, and {format_bytes(program.external_limit or 0)} is left. Use fewer {fewer}, or "
        "set XLA_CLIENT_MEM_FRACTION lower."
    )


def _describe(batches: Sequence[Batch], capacity: Capacity, all_workers: int) -> str:
    own = 1
    while own < len(batches) and capacity.admits(batches[: own + 1]):
        own += 1
    used = min(own * all_workers // len(capacity.workers), len(batches))
    places = "cores" if capacity.workers_are_cores else "devices"
    where, each = (f" on each of {used} {places}", " each") if used > 1 else ("", "")
    size = format_bytes(batches[0].needed_bytes)
    return f"Training {batches[0].width} at a time{where}, in {size}{each}."
