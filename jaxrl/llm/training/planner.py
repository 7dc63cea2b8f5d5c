"""Chooses how much of a training step is done at once, from the memory of each device.

It compiles nothing and reads no weights. It goes by a device's capacity and not by what is free,
so every process of a job, and a run that is continued, comes to the same plan.
"""

import bisect
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from jaxrl.core import ConfigError, hardware
from jaxrl.llm.generation import layout
from jaxrl.llm.models import checkpoint, sharding
from jaxrl.llm.models.architecture import Architecture, is_tiny
from jaxrl.llm.models.decoder import Decoder, Precision
from jaxrl.llm.training import memory, sizing, updates

# On an accelerator, recomputing costs less than passes that are shorter than this.
_FEWEST_TOKENS_WITHOUT_REMAT = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """What decides the arrays that training keeps."""

    architecture: Architecture
    dtype: Precision
    lora_rank: int | None
    mesh: tuple[int, ...] | None
    optimizer: Any
    """The tree structure of an `Optimizer`."""
    reference: Precision | None
    """The type of the starting model's weights, if it is kept apart from the trained ones."""


class Footprint(NamedTuple):
    """The shapes of a setup, and its bytes on each device."""

    model: Decoder
    trained: int
    resident: int
    """The weights, the optimiser's state and any reference."""


class Draw(NamedTuple):
    """Completions that are asked for in one call."""

    prompts: int
    per_prompt: int
    limit: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """All that a plan follows from."""

    setup: Setup
    remat: bool | None
    longest: int
    """The tokens of the longest row, with its prompt."""
    prompt_length: int
    draws: tuple[Draw, ...]
    held: int
    """The bytes of a method's further models and copies."""
    rows: int
    """Those of a batch, to size its arrays of scores."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How a job fits its devices. All bytes are those of one device."""

    tokens: int
    """The most nodes of a pack on each `data` shard. It holds the longest row with its prompt."""
    rows: int
    """The most rows of a padded micro-batch, over all devices. It may be less than a group."""
    remat: bool
    resident: int
    phases: dict[str, int]
    """The peak of `sampling`, `scoring`, `gradient` and `step`, with what is resident."""
    available: int

    @property
    def bytes(self) -> int:
        """The peak."""
        return max(self.phases.values())

    @property
    def fits(self) -> bool:
        """If not, it is the smallest plan that there is."""
        return self.bytes <= self.available


def plan(job: Job) -> Plan:
    """The fastest that fits. Blocks are recomputed only if one row would be too much without."""
    return _plan(job, hardware.platform(), sizing.device_bytes(job.setup.mesh))


@functools.lru_cache(maxsize=64)
def footprint(setup: Setup) -> Footprint:
    """Its mesh is abstract, so the devices need not be there."""
    mesh: Any = setup.mesh and AbstractMesh(setup.mesh, ("data", "model"))
    stored_as = setup.dtype if setup.lora_rank else "float32"
    model = checkpoint.abstract_model(setup.architecture, stored_as, mesh)
    model = model.replace(dtype=setup.dtype)
    if rank := setup.lora_rank:  # Tracing those of the pattern is enough.
        period = len(setup.architecture.pattern)
        first = model.replace(params={"layers": model.params["layers"][:period]})
        adapters = jax.eval_shape(lambda: first.with_lora(jax.random.key(0), rank).adapters)
        model = model.replace(adapters=adapters * (setup.architecture.num_layers // period))
    trained = jax.tree.map(lambda x: x.update(sharding=None), updates.trained(model))
    moments, reference = jax.eval_shape(_optimizer(setup).init, trained), None
    if setup.reference:
        reference = checkpoint.abstract_model(setup.architecture, setup.reference).params
    resident = memory.on_a_device(model, (model, moments, reference))
    return Footprint(model, memory.on_a_device(model, trained), resident)


@functools.lru_cache(maxsize=256)
def _plan(job: Job, platform: str, available: int) -> Plan:
    model, trained, resident = footprint(job.setup)
    resident += job.held
    is_packed = sizing.is_packed(model.architecture)
    # A pass is so many units on each shard: steps of a pack's length, or padded rows.
    least = -(-job.longest // sizing.PACK_STEP) if is_packed else 1
    unit = sizing.PACK_STEP if is_packed else job.longest
    batch = memory.batch_bytes(job.rows, job.longest)

    def activations(units: int, remat: bool, with_gradient: bool = True) -> int:
        shape = (1, units * unit) if is_packed else (units, unit)
        return memory.pass_bytes(model.replace(remat=remat), *shape, with_gradient)

    before_a_pass = resident + batch + trained + memory.weight_copies(model, True)
    room = available - before_a_pass
    if platform == "cpu" or is_tiny(model.architecture):  # Several runs may share the device.
        room = min(room, sizing.working_bytes())
    if (remat := job.remat) is None:
        useful = 0 if platform == "cpu" else _FEWEST_TOKENS_WITHOUT_REMAT // unit
        remat = activations(max(least, useful), False) > room
    tried = range(least + 1, sizing.most_tokens(model.architecture) // unit + 1)
    units = least + bisect.bisect(tried, room, key=lambda units: activations(units, remat))

    is_adam = is_packed and _optimizer(job.setup).rule == "adam"
    scoring = memory.weight_copies(model, False) + activations(units, remat, False)
    phases = {
        "scoring": resident + batch + scoring,
        "gradient": before_a_pass + activations(units, remat),
        "step": resident + batch + trained + memory.step_bytes(model, trained, is_adam),
    }
    if job.draws:
        sampled = (_sampling_bytes(model, job.prompt_length, draw) for draw in job.draws)
        phases["sampling"] = resident + batch + max(sampled)
    return Plan(
        tokens=units * unit,
        rows=max(units * unit // job.longest, 1) * sharding.data_size(model.mesh),
        remat=remat,
        resident=resident,
        phases=phases,
        available=available,
    )


def _optimizer(setup: Setup) -> Any:
    return setup.optimizer.unflatten([1.0] * setup.optimizer.num_leaves)


def _sampling_bytes(model: Decoder, width: int, draw: Draw) -> int:
    rows, lanes = draw.prompts * draw.per_prompt, sharding.data_size(model.mesh)
    if not model.architecture.causal:
        return memory.unmasking_bytes(
            model, rows if rows % lanes else rows // lanes, width, draw.limit
        )
    sizes = draw.prompts, width, draw.limit
    try:
        slots = layout.count_slots(model, rows, *sizes)
    except ConfigError:  # The plan's own refusal says more.
        slots = lanes
    return layout.working_bytes(model, slots, *sizes)
