"""The sizes in which the Triton kernels work on each card.

With these, no kernel spills a register or takes over 99 kB of shared memory. They were never timed.
After a change here or in the chunk maths, run `bash .ci/check-gpu-compile --kernels`.
"""

import dataclasses
from typing import NamedTuple

from jaxrl.core.hardware import Card

# Earlier cards have no tensor cores for bfloat16 or TF32, and at most 96 kB of shared memory.
OLDEST = (8, 0)
# The sequential passes hold a chunk's queries, keys and write keys whole.
_TILE_BYTES = 16 * 1024
_SMALLEST_TILE = 16


class Launch(NamedTuple):
    """How one kernel runs."""

    strip: int
    """The channels that it takes at once."""
    warps: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blocks:
    """The sizes for one card and one kind of input."""

    multiplies_in_registers: bool
    """Unlike an H100 or a B200, whose tensor cores read their operands from shared memory."""
    half_precision: bool
    per_channel: bool
    key_width: int

    def largest_chunk(self) -> int:
        """In tokens."""
        is_short = not self.half_precision or (self.per_channel and self.multiplies_in_registers)
        row_bytes = self.key_width * (2 if self.half_precision else 4)
        return min(32 if is_short else 64, _TILE_BYTES // row_bytes)

    def of(self, kernel: str) -> Launch:
        """By the name of the function that the kernel runs."""
        if kernel in ("advance", "retreat") and self.key_width > 128:
            return Launch(strip=16, warps=8)
        if kernel == "key_gradients" and self.half_precision:
            if self.per_channel and self.multiplies_in_registers:
                return Launch(strip=16, warps=4)
            if self.per_channel or self.multiplies_in_registers:
                return Launch(strip=16, warps=8)
        return Launch(strip=32, warps=8)


def padded(channels: int) -> int:
    """Triton's tiles have a power of two."""
    return max(_SMALLEST_TILE, 1 << (channels - 1).bit_length())


def for_card(
    card: Card, *, half_precision: bool, per_channel: bool, key_width: int
) -> Blocks | None:
    """None if no sizes fit the card."""
    if card.capability < OLDEST:
        return None
    return Blocks(
        multiplies_in_registers=card.capability[0] not in (9, 10),
        half_precision=half_precision,
        per_channel=per_channel,
        key_width=key_width,
    )
