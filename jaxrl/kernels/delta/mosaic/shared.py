"""A kernel's shared memory: the operands of a product, and slots for tiles that are read again."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxrl.kernels.delta.mosaic import tiling
from jaxrl.kernels.delta.mosaic.tiling import ACROSS, BLOCK, DOWN, Span, Tile, Window, plgpu

_PIECES = 3
# Eight more floats in a row put the rows that a warp reads in different banks.
_PADDED_ROW = BLOCK + 8


class Shared(NamedTuple):
    """97 kB, which leaves 2 kB of the 99 for the compiler's sums across warps."""

    operand: Any
    blocks: Any
    vectors: Any

    @classmethod
    def types(cls) -> "Shared":
        """What a kernel allocates."""
        for_wgmma = plgpu.TilingTransform((8, BLOCK)), plgpu.SwizzleTransform(128)
        return cls(
            operand=plgpu.SMEM((_PIECES, BLOCK, BLOCK), jnp.bfloat16, transforms=for_wgmma),
            blocks=plgpu.SMEM((4, BLOCK, _PADDED_ROW), jnp.float32),
            vectors=plgpu.SMEM((4, BLOCK), jnp.float32),
        )

    def product(self, a: Tile, b: Tile) -> Tile:
        """a @ b, as precise as the operands.

        wgmma would cut float32 to TF32's 11 bits. So a float32 is the sum of three bfloat16
        pieces, and the six products of pieces that matter are added, the smallest first.
        """
        # Blocks above one another use the same block of b, which is then still in place.
        stage = functools.lru_cache(1)(functools.partial(self._stage, b))

        def accumulate(rows: Span, columns: Span, total: Any) -> jax.Array:
            for start in range(0, a.shape[1], BLOCK):
                if start:
                    plgpu.wgmma_wait(0)  # Until then, the last products are reading `operand`.
                right = [self.operand.at[i] for i in range(stage(start, columns.start))]
                if b.transposed:  # It costs wgmma nothing.
                    right = [ref.transpose((1, 0)) for ref in right]
                left = _pieces(a.read((rows, Span(start, ACROSS))))
                pairs = itertools.product(range(len(left)), range(len(right)))
                for i, j in sorted(pairs, key=sum, reverse=True):
                    if i + j < _PIECES:
                        plgpu.wgmma(total, left[i], right[j])
            return total[...]

        def block(window: Window) -> jax.Array:
            accumulator = plgpu.ACC((BLOCK, BLOCK), jnp.float32)
            return pl.run_scoped(functools.partial(accumulate, *window), accumulator)

        return tiling.held((a.shape[0], b.shape[1]), block)

    def _stage(self, tile: Tile, row: int, column: int) -> int:
        """Puts a block's pieces where wgmma reads them, and counts them."""
        first, second = (ACROSS, DOWN) if tile.transposed else (DOWN, ACROSS)
        pieces = _pieces(tile.read((Span(row, first), Span(column, second))))
        for i, piece in enumerate(pieces):
            plgpu.store(self.operand.at[i], piece)
        plgpu.commit_smem()
        return len(pieces)

    def keep(self, tile: Tile, taken: frozenset[Any]) -> Tile:
        """Copies a tile of float32 to slots that are not taken."""
        windows = tiling.windows(tile.shape)
        kind = "blocks" if len(tiling.directions(windows[0])) == 2 else "vectors"
        pool, taken = getattr(self, kind), taken | tile.slots
        free = [i for i in range(pool.shape[0]) if (kind, i) not in taken]
        assert len(free) >= len(windows), f"A stage keeps more {kind} than shared memory holds."
        slots = dict(zip(map(_corner, windows), free, strict=False))

        def memory(window: Window) -> Any:
            long = (span for span, size in zip(window, tile.shape, strict=True) if size > 1)
            inside = tuple(Span(span.start % BLOCK, span.direction) for span in long)
            return pool.at[slots[_corner(window)], *tiling.index(inside or (Span(),))]

        used = frozenset((kind, i) for i in slots.values())
        return tiling.copy(tile, tiling.stored(tile.shape, memory, used))


def _corner(window: Window) -> tuple[int, ...]:
    return tuple(span.start // BLOCK for span in window)


def _pieces(x: jax.Array) -> list[jax.Array]:
    pieces = [x.astype(jnp.bfloat16)]
    while x.dtype != jnp.bfloat16 and len(pieces) < _PIECES:
        x = x.astype(jnp.float32) - pieces[-1].astype(jnp.float32)
        pieces.append(x.astype(jnp.bfloat16))
    return pieces
