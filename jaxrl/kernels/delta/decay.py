"""How much of a state survives between two tokens of a chunk. No exponent here is positive."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Record
from jaxrl.kernels.delta.backend import Backend, Tiles, grid


def across_middle(size: int, half: Any) -> jax.Array:
    """The pairs i > j that lie in different halves of one block of `2 * half` tokens.

    Over all `halves`, each pair below the diagonal comes up once.
    """
    i, j = grid(size)
    # One side is of the row and one of the column, so a loop has no whole matrix to hold on to.
    return j & -half == jnp.where(i & half == 0, -1, (i & -half) - half)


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
        """B[i, j]: what is left at token i of token j's write, but for the channels' own decays."""
        if self.log.shape[1] > 1:
            return (self._breaks(ops) == 0).astype(self.log.dtype)
        return _survival(self.log - ops.flip(self.log), self._breaks(ops))

    def over_factors(
        self, ops: Backend, body: Callable[[Tiles, Any, Any], Tiles], carry: Tiles
    ) -> Tiles:
        """Runs `carry = body(carry, M, E)`, where D[i,j,d] = B[i,j] Σ M[i,j] E[i,d] E[j,d].

        A decay for each channel is factored about a token between j and i. About any other, such
        as the chunk's first, one factor could overflow.
        """
        if self.log.shape[1] == 1:
            return body(carry, 1.0, 1.0)
        size, dtype = len(self.log), self.log.dtype

        def level(carry: Tiles, half: Any) -> Tiles:
            mask = ops.operand(across_middle(size, half).astype(dtype))
            return body(carry, mask, jnp.exp(ops.to_middle(self.log, half)))

        diagonal = ops.operand(jnp.equal(*grid(size)).astype(dtype))
        return ops.over_halves(level, body(carry, diagonal, 1.0), size)

    def _breaks(self, ops: Backend) -> jax.Array:
        """0 where token i sees token j, and at least 1 if j is later or in another segment."""
        i, j = grid(len(self.log))
        ahead = jnp.maximum(j - i, 0).astype(self.resets.dtype)
        return ahead + jnp.abs(self.resets - ops.flip(self.resets))
