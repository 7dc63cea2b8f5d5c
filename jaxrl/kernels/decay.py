"""How much of a state survives between two tokens of a chunk. No exponent here is positive."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxrl.kernels.backend import Backend, grid
from jaxrl.record import Record


def halves(size: int) -> list[int]:
    """1, 2, 4, ..., size / 2."""
    return [1 << level for level in range(size.bit_length() - 1)]


def across_middle(size: int, half: int) -> jax.Array:
    """The pairs i > j that lie in different halves of one block of `2 * half` tokens.

    Over all `halves`, each pair below the diagonal comes up once.
    """
    i, j = grid(size)
    return (i > j) & ((i ^ j) & -half == half)


class Decay(Record):
    """Running sums from the start of a chunk of C tokens."""

    log: jax.Array
    """G, the sum of log-decays: [C, 1], or [C, K] for a decay of each key channel."""
    resets: jax.Array
    """[C, 1], the number of segments that began."""

    def from_start(self) -> jax.Array:
        """F: what is left of the incoming state at each token."""
        return jnp.where(self.resets == 0, jnp.exp(self.log), 0)

    def to_end(self, ops: Backend) -> jax.Array:
        """Z: what is left of each token's write at the chunk's end."""
        in_last_segment = self.resets == ops.last_row(self.resets)
        return jnp.where(in_last_segment, jnp.exp(ops.last_row(self.log) - self.log), 0)

    def between(self, ops: Backend) -> jax.Array:
        """D[i, j]: what is left at token i of token j's write, for a scalar decay."""
        # Masked before exp. Afterwards, an overflow would make the gradient NaN.
        return jnp.exp(jnp.where(self._visible(ops), self.log - ops.flip(self.log), -jnp.inf))

    def factors(self, ops: Backend) -> Iterator[tuple[jax.Array, jax.Array | float]]:
        """Terms (M, E) such that D[i, j, d] is the sum of M[i, j] E[i, d] E[j, d].

        A decay for each channel is factored about a token between j and i. About any other, such
        as the chunk's first, one factor could overflow.
        """
        if self.log.shape[1] == 1:
            yield self.between(ops), 1.0
            return
        size, dtype, visible = len(self.log), self.log.dtype, self._visible(ops)
        yield jnp.equal(*grid(size)).astype(dtype), 1.0
        token = grid(*self.log.shape)[0]
        for half in halves(size):
            gap = self.log - ops.middle_rows(self.log, half)
            scale = jnp.exp(jnp.where(token & half == 0, -gap, gap))
            yield (visible & across_middle(size, half)).astype(dtype), scale

    def _visible(self, ops: Backend) -> jax.Array:
        i, j = grid(len(self.log))
        return (i >= j) & (self.resets == ops.flip(self.resets))
