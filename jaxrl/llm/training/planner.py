"""Chooses how much of a training step is done at once, from the memory of each device."""

import dataclasses
import math

from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import sizing


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How a job fits its devices."""

    tokens: int
    """The most nodes of a pack on each `data` shard. It holds the longest row with its prompt."""
    rows: int
    """The most rows of a padded micro-batch, over all devices. It may be less than a group."""
    remat: bool
    bytes: int
    """The peak on each device."""


def plan(model: Decoder, longest: int, remat: bool | None) -> Plan:
    """For rows of up to `longest` tokens with their prompts."""
    if remat is None:
        remat = sizing.gradient_bytes(model, longest) > 2 * sizing.working_bytes()
    needed = sizing.gradient_bytes(model.replace(remat=remat), longest)
    shards = model.mesh.shape["data"] if model.mesh else 1
    tokens = max(sizing.scored_at_once(model, longest)[0], 128 * math.ceil(longest / 128))
    rows = max(sizing.working_bytes() // needed, 1) * shards
    return Plan(tokens=tokens, rows=rows, remat=remat, bytes=needed)
