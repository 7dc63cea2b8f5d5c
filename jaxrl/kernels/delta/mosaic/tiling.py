"""Tiles that are read a block at a time, from memory or from a formula.

A warpgroup has the registers for about seven blocks of 64 × 64 floats. So a tile is a recipe for
its blocks, and takes no register until one is read.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

# Untyped, since mypy may read the oldest JAX, which lacks part of it.
plgpu: Any = mosaic_gpu

BLOCK = 64
DOWN, ACROSS = 0, 1


class Span(NamedTuple):
    """`BLOCK` entries of a tile's axis that run `DOWN` or `ACROSS` the registers, or one entry."""

    start: int = 0
    direction: int | None = None


Window = tuple[Span, ...]
"""A span for each axis. It reads as a block, a column, a row or a scalar."""
Reader = Callable[["Tile", Window], jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Tile:
    """An array of at most two axes, each of one entry or of whole blocks."""

    shape: tuple[int, ...]
    recipe: Callable[[Reader, Window], jax.Array]
    slots: frozenset[Any] = frozenset()
    """The shared memory that the recipe reads."""
    in_registers: bool = False
    """If so, only its own `windows` can be read."""
    transposed: bool = False
    """Whether it is cheaper to read with the directions swapped."""
    memory: Callable[[Window], Any] | None = None
    """If it is stored, the reference to a window."""

    def read(self, window: Window) -> jax.Array:
        """Computes each tile that this one depends on once."""
        known: dict[tuple[Tile, Window], jax.Array] = {}

        def read(tile: Tile, window: Window) -> jax.Array:
            if (tile, window) not in known:
                known[tile, window] = tile.recipe(read, window)
            return known[tile, window]

        return read(self, window)


def spans(size: int, direction: int) -> list[Span]:
    """Those that cover an axis."""
    if size == 1:
        return [Span()]
    return [Span(start, direction) for start in range(0, size, BLOCK)]


def windows(shape: Sequence[int]) -> list[Window]:
    """Those that cover a tile."""
    return list(itertools.product(*(spans(size, axis) for axis, size in enumerate(shape))))


def directions(window: Window) -> list[int]:
    """Those of the axes that a reading keeps."""
    return [span.direction for span in window if span.direction is not None]


def layout(window: Window) -> Any:
    """How the threads share a block, a column or a row: as wgmma gives and takes them."""
    kept = directions(window)
    return plgpu.Layout.WGMMA if len(kept) == 2 else plgpu.Layout.WGMMA.reduce(1 - kept[0])


def spread(value: jax.Array, source: Window, target: Window) -> jax.Array:
    """Broadcasts a reading."""
    rank = len(directions(target))
    if value.ndim == rank:
        return value
    wide = jax.lax.broadcast_in_dim(value, (BLOCK,) * rank, directions(source))
    return plgpu.layout_cast(wide, layout(target))


def scalar(value: Any) -> Tile:
    """A tile of no axes."""
    return Tile((), lambda *_: value)


def held(shape: tuple[int, ...], compute: Callable[[Window], jax.Array]) -> Tile:
    """A tile that is computed now, and stays in registers."""
    blocks = {window: compute(window) for window in windows(shape)}
    return Tile(shape, lambda _, window: blocks[window], in_registers=True)


def index(window: Window) -> tuple[Any, ...]:
    """A window, as a reference takes it."""
    return tuple(x.start if x.direction is None else pl.ds(x.start, BLOCK) for x in window)


def stored(
    shape: tuple[int, ...], memory: Callable[[Window], Any], slots: frozenset[Any] = frozenset()
) -> Tile:
    """A tile that is loaded whenever it is read."""

    def load(_: Reader, window: Window) -> jax.Array:
        ref, kept = memory(window), directions(window)
        if not kept:
            return ref[...]
        if kept != [ACROSS, DOWN]:
            return plgpu.load(ref, layout=layout(window), optimized=False)
        turned = plgpu.load(
            ref.transpose((1, 0)), layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False
        )
        return plgpu.layout_cast(turned, plgpu.Layout.WGMMA)

    return Tile(shape, load, slots, memory=memory)


def in_device_memory(ref: Any) -> Tile:
    """An input or an output."""
    return stored(tuple(ref.shape), lambda window: ref.at[index(window)])


def copy(source: Tile, target: Tile) -> Tile:
    """Fills a stored tile, and returns it."""
    assert target.memory
    for window in windows(source.shape):
        plgpu.store(target.memory(window), source.read(window), optimized=False)
    return target
