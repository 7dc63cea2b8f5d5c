"""What the chunk maths needs from a backend: a few operations on tiles, and a few loops."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Tiles = Any
"""A pytree of matrices. Outside a loop, each has the leading axes [chunk, sequence]."""
Step = Callable[[jax.Array, Tiles, Tiles], tuple[jax.Array, Tiles]]
Strip = Any
"""An index of adjacent channels."""
Stage = Callable[["Backend", Tiles, Strip], tuple[Tiles, Tiles]]


def grid(rows: int, columns: int | None = None) -> tuple[jax.Array, jax.Array]:
    """The row and the column of each entry of a matrix."""
    shape = rows, columns or rows
    i, j = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    return i, j


def add_to_last_row(x: jax.Array, row: jax.Array) -> jax.Array:
    """By a product, since a `where` would keep a CPU's loop from being vectorised."""
    return x + jnp.maximum(grid(*x.shape)[0] + 2 - len(x), 0).astype(x.dtype) * row


def columns(tiles: Tiles, strip: Strip) -> Tiles:
    """Reads a strip of each tile. A tile of one column serves all channels."""
    return jax.tree.map(lambda x: x[...] if x.shape[1] == 1 else x[:, strip], tiles)


def halves(size: int, first: int = 1) -> list[int]:
    """The powers of two from `first` to size / 2."""
    return [1 << level for level in range(first.bit_length() - 1, size.bit_length() - 1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend(abc.ABC):
    """The operations are masks, sums and products here, because not every compiler can slice."""

    half_precision: bool
    """Whether the inputs have 16 bits, so that `dot` may round its operands."""
    operand_bits: int = 7
    """The bits of mantissa that `dot` then keeps: 7 in bfloat16, and 10 in TF32."""

    @abc.abstractmethod
    def map(self, function: Callable[[Tiles], Tiles], tiles: Tiles) -> Tiles:
        """Applies a function to every chunk of every sequence, in any order."""

    @abc.abstractmethod
    def scan(
        self, step: Step, state: jax.Array, tiles: Tiles, columns: Tiles, *, reverse: bool = False
    ) -> tuple[jax.Array, Tiles]:
        """Runs `state, outputs = step(state, tiles, columns)` along each sequence's chunks.

        Column j of the state and of each output depends on no other column of the state or of
        `columns`, so a backend may split the work by column.
        """

    def map_strips(self, stage: Stage, tiles: Tiles, width: int) -> tuple[Tiles, Tiles]:
        """`map` for `sums, strips = stage(ops, tiles, strip)`, which works on `width` channels.

        A backend may run it on several strips of them, add up the `sums` and put the `strips` side
        by side. The tiles may still be in memory, so a stage indexes each one before using it.
        """
        results: tuple[Tiles, Tiles] = self.map(lambda x: stage(self, x, slice(None)), tiles)
        return results

    def total(self, function: Callable[[Strip], Tiles], width: int) -> Tiles:
        """Within a stage, the sum of a function over strips that cover `width` channels."""
        return function(slice(None))

    def over_halves(
        self, body: Callable[[Tiles, Any], Tiles], carry: Tiles, size: int, first: int = 1
    ) -> Tiles:
        """Runs `carry = body(carry, half)` for each of `halves`, which a backend may trace."""
        return functools.reduce(body, halves(size, first), carry)

    def operand(self, x: jax.Array) -> jax.Array:
        """An array that `dot` will round, in the dtype that it is best stored in."""
        return x

    def rounded(self, x: jax.Array) -> jax.Array:
        """The values that `dot` would see, in the same dtype."""
        if not self.half_precision:
            return x
        result: jax.Array = jax.lax.reduce_precision(x, 8, self.operand_bits)
        return result

    def padded(self, channels: int) -> int:
        """The least number of channels, from this one up, that a tile may have."""
        return channels

    def dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """A product as precise as the inputs were, summed in at least float32."""
        if not self.half_precision:
            return self.exact_dot(a, b)
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
        return jnp.dot(a, b, precision="default", preferred_element_type=jnp.float32)

    def exact_dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """A product with the whole precision of its operands."""
        return jnp.dot(a, b, precision="highest")

    def to_middle(self, sums: jax.Array, half: Any) -> jax.Array:
        """From running sums, the sum between each row and the middle of its `2 * half` rows."""
        i, j = grid(len(sums))
        gaps = sums - self.pick_rows((j == (i & -2 * half) + half - 1).astype(sums.dtype), sums)
        return jnp.where(grid(*sums.shape)[0] & half == 0, -gaps, gaps)

    def pick_rows(self, one_hot: jax.Array, x: jax.Array) -> jax.Array:
        """`exact_dot` with a matrix that has a single 1 in each row."""
        return self.exact_dot(one_hot, x)

    def last_row(self, x: jax.Array) -> jax.Array:
        """[n, m] to [1, m]."""
        return jnp.where(grid(*x.shape)[0] == len(x) - 1, x, 0).sum(0, keepdims=True)

    def flip(self, vector: jax.Array) -> jax.Array:
        """A row as a column, or a column as a row."""
        if vector.size == 1:
            return vector
        i, j = grid(vector.size)
        return jnp.where(i == j, vector, 0).sum(int(len(vector) == 1), keepdims=True)
