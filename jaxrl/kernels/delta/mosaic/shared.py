"""A kernel's shared memory: the operands of a product, and slots for tiles that are read again."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrl.kernels.delta.mosaic import tiling
from jaxrl.kernels.delta.mosaic.tiling import ACROSS, BLOCK, DOWN, Span, Tile, Window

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
        return tiling.held((a.shape[0], b.shape[1]), lambda at: self._block_of_product(a, b, *at))

    def _block_of_product(self, a: Tile, b: Tile, rows: Span, columns: Span) -> jax.Array:
        def accumulate(total: Any) -> jax.Array:
            for start in range(0, a.shape[1], BLOCK):
                if start:
                    plgpu.wgmma_wait(0)  # Until then, the last products are reading `operand`.
                right = self._stage(b, start, columns.start)
                left = _pieces(a.read((rows, Span(start, ACROSS))))
                pairs = itertools.product(range(len(left)), range(len(right)))
                for i, j in sorted(pairs, key=sum, reverse=True):
                    if i + j < _PIECES:
                        plgpu.wgmma(total, left[i], right[j])
            return total[...]

        return pl.run_scoped(accumulate, plgpu.ACC((BLOCK, BLOCK), jnp.float32))

    def _stage(self, tile: Tile, row: int, column: int) -> list[Any]:
        """Puts a block's pieces where wgmma reads them. It transposes them for free."""
        first, second = (ACROSS, DOWN) if tile.transposed else (DOWN, ACROSS)
        pieces = _pieces(tile.read((Span(row, first), Span(column, second))))
        refs = [self.operand.at[i] for i in range(len(pieces))]
        for ref, piece in zip(refs, pieces, strict=True):
            plgpu.store(ref, piece)
        plgpu.commit_smem()
        return [ref.transpose((1, 0)) for ref in refs] if tile.transposed else refs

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
