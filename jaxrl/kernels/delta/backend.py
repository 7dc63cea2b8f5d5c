"""What the chunk maths needs from a backend: a few operations on tiles, and two kinds of loop."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Tiles = Any
"""A pytree of matrices. Outside a loop, each has the leading axes [chunk, sequence]."""
Step = Callable[[jax.Array, Tiles, Tiles], tuple[jax.Array, Tiles]]


def grid(rows: int, columns: int | None = None) -> tuple[jax.Array, jax.Array]:
    """The row and the column of each entry of a matrix."""
    shape = rows, columns or rows
    i, j = (jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    return i, j


def add_to_last_row(x: jax.Array, row: jax.Array) -> jax.Array:
    """By a product, since a `where` would keep a CPU's loop from being vectorised."""
    return x + jnp.maximum(grid(*x.shape)[0] + 2 - len(x), 0).astype(x.dtype) * row


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backend(abc.ABC):
    """The operations are masks, sums and products here, because not every compiler can slice."""

    half_precision: bool
    """Whether the inputs have 16 bits, so that `dot` may round its operands."""

    @abc.abstractmethod
    def map(self, function: Callable[[Tiles], Tiles], tiles: Tiles) -> Tiles:
        """Applies a function to every chunk of every sequence, in any order."""

    @abc.abstractmethod
    def scan(
        self, step: Step, state: jax.Array, tiles: Tiles, columns: Tiles, *, reverse: bool = False
    ) -> tuple[jax.Array, Tiles]:
        """Runs `state, outputs = step(state, tiles, columns)` along each sequence's chunks.

        `columns` may be None. Otherwise column j of the state and of each output depends on no
        other column of the state or of `columns`, so a backend may split the work by column.
        """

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

    def last_row(self, x: jax.Array) -> jax.Array:
        """[n, m] to [1, m]."""
        return jnp.where(grid(*x.shape)[0] == len(x) - 1, x, 0).sum(0, keepdims=True)

    def flip(self, vector: jax.Array) -> jax.Array:
        """A row as a column, or a column as a row."""
        if vector.size == 1:
            return vector
        i, j = grid(vector.size)
        return jnp.where(i == j, vector, 0).sum(int(len(vector) == 1), keepdims=True)
