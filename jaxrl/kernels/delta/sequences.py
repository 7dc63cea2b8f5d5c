"""The checked inputs that every implementation takes, and its results."""

import jax

from jaxrl.core import Record, static
from jaxrl.kernels.delta.preconditioner import Squash


class Preconditioning(Record):
    """The inputs of the pass that makes the write keys, with one entry for each key head."""

    g: jax.Array
    """[B, T, H, 1]"""
    gain: jax.Array
    """[B, T, H, 1]"""
    squash: Squash
    """Its centre is [H, 1]."""
    curvature: jax.Array
    """The initial A, [B, H, K]."""


class Sequences(Record):
    """All in the state's dtype, but for `v` and `starts`. q and k are already normalised."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    beta: jax.Array
    """[B, T, HV, 1]"""
    g: jax.Array
    """[B, T, HV, 1 or K]"""
    starts: jax.Array
    """[B, T], true where the states are cleared before a token."""
    state: jax.Array
    half_precision: bool = static()
    """Whether the caller gave q, k and v in 16 bits."""
    preconditioning: Preconditioning | None = None

    def to_value_heads(self, x: jax.Array, axis: int = 2) -> jax.Array:
        """Gives each value head the array of its key head."""
        return x.repeat(self.v.shape[2] // self.k.shape[2], axis)


Outcome = tuple[jax.Array, jax.Array, jax.Array | None]
"""The outputs, the final S, and the final A if there is one."""
