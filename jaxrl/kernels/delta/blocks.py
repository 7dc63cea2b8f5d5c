"""The sizes in which the Triton kernels work on each card.

They are the widest with which no kernel spills a register or takes over 99 kB of shared memory.
After a change here or in the chunk maths, run `bash .ci/check-gpu-compile --kernels`.
"""

import dataclasses
from typing import NamedTuple

from jaxrl.core.hardware import Card

# Earlier cards have no tensor cores for bfloat16 or TF32, and at most 96 kB of shared memory.
_OLDEST = (8, 0)
# The sequential passes hold a chunk's queries, keys and write keys whole.
_TILE_BYTES = 16 * 1024


class Launch(NamedTuple):
    """How one kernel runs."""

    strip: int
    """The channels that it takes at once."""
    warps: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blocks:
    """The sizes for one card and one kind of input."""

    has_wgmma: bool
    half_precision: bool
    per_channel: bool

    def largest_chunk(self, key_width: int) -> int:
        """In tokens."""
        most, item_bytes = (64, 2) if self.half_precision else (32, 4)
        return min(most, _TILE_BYTES // (key_width * item_bytes))

    def of(self, kernel: str) -> Launch:
        """By the name of the function that the kernel runs."""
        return Launch(32, 8)


def for_card(card: Card, *, half_precision: bool, per_channel: bool) -> Blocks | None:
    """None if no sizes fit the card."""
    if card.capability < _OLDEST:
        return None
    return Blocks(
        has_wgmma=card.capability[0] == 9, half_precision=half_precision, per_channel=per_channel
    )
