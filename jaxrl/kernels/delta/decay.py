"""How much of a state survives between two tokens of a chunk. No exponent here is positive."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxrl.core import Record
from jaxrl.kernels.delta.backend import Backend, grid


def halves(size: int) -> list[int]:
    """1, 2, 4, ..., size / 2."""
    return [1 << level for level in range(size.bit_length() - 1)]


def across_middle(size: int, half: int) -> jax.Array:
    """The pairs i > j that lie in different halves of one block of `2 * half` tokens.

    Over all `halves`, each pair below the diagonal comes up once.
    """
    i, j = grid(size)
    return (i > j) & ((i ^ j) & -half == half)


def _gaps_to_middle(size: int, half: int) -> jax.Array:
    """Takes running sums to the sum between each token and the middle of its block."""
    i, j = grid(size)
    from_middle = jnp.where(i == j, 1, 0) - jnp.where(j == (i & -2 * half) + half - 1, 1, 0)
    return jnp.where(i & half == 0, -from_middle, from_middle)


def _survival(log: jax.Array, breaks: jax.Array) -> jax.Array:
    """exp(log), or 0 after any break. A `where` would keep a CPU's loop from being vectorised."""
    return jnp.exp(log - 1e30 * breaks)


class Decay(Record):
    """Running sums from the start of a chunk of C tokens."""

    log: jax.Array
    """G, the sum of log-decays: [C, 1], or [C, K] for a decay of each key channel."""
    resets: jax.Array
    """[C, 1], the number of segments that began."""

    def from_start(self) -> jax.Array:
        """F: what is left of the incoming state at each token."""
        return _survival(self.log, self.resets)

    def to_end(self, ops: Backend) -> jax.Array:
        """Z: what is left of each token's write at the chunk's end."""
        resets = ops.last_row(self.resets) - self.resets
        return _survival(ops.last_row(self.log) - self.log, resets)

    def between(self, ops: Backend) -> jax.Array:
        """D[i, j]: what is left at token i of token j's write, for a scalar decay."""
        return _survival(self.log - ops.flip(self.log), self._breaks(ops))

    def factors(self, ops: Backend) -> Iterator[tuple[jax.Array, jax.Array | float]]:
        """Terms (M, E) such that D[i, j, d] is the sum of M[i, j] E[i, d] E[j, d].

        A decay for each channel is factored about a token between j and i. About any other, such
        as the chunk's first, one factor could overflow.
        """
        if self.log.shape[1] == 1:
            yield self.between(ops), 1.0
            return
        size, dtype, visible = len(self.log), self.log.dtype, self._breaks(ops) == 0
        yield jnp.equal(*grid(size)).astype(dtype), 1.0
        for half in halves(size):
            scale = jnp.exp(ops.exact_dot(_gaps_to_middle(size, half).astype(dtype), self.log))
            yield (visible & across_middle(size, half)).astype(dtype), scale

    def _breaks(self, ops: Backend) -> jax.Array:
        """0 where token i sees token j, and at least 1 if j is later or in another segment."""
        i, j = grid(len(self.log))
        ahead = jnp.maximum(j - i, 0).astype(self.resets.dtype)
        return ahead + jnp.abs(self.resets - ops.flip(self.resets))
