"""The checked inputs that every implementation takes, and its results."""

import jax
import jax.numpy as jnp

from jaxrl.core import Record, static
from jaxrl.kernels.delta.preconditioner import Squash

_NORM_EPSILON = 1e-6
# exp(-40) is below the rounding of any float. A larger step would cost a running sum its digits.
_STRONGEST_LOG_DECAY = -40.0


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
    """All in the state's dtype, but for `v` and `starts`. q and k are as they were given."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    beta: jax.Array
    """[B, T, HV, 1]"""
    g: jax.Array | None
    """[B, T, HV, 1 or K], or None for no decay."""
    starts: jax.Array | None
    """[B, T, 1, 1], true where the states are cleared before a token, or None for nowhere."""
    state: jax.Array
    scale: jax.Array
    normalize: bool = static()
    half_precision: bool = static()
    """Whether the caller gave q, k and v in 16 bits."""
    preconditioning: Preconditioning | None = None

    @property
    def decays_by_channel(self) -> bool:
        """Whether each key channel has a decay of its own."""
        return self.g is not None and self.g.shape[-1] > 1

    def normalized(self, q: jax.Array, k: jax.Array, axis: int = -1) -> tuple[jax.Array, jax.Array]:
        """The queries and keys that the rule uses, in any layout with the channels on `axis`."""
        if not self.normalize:
            return self.scale * q, k
        # With epsilon inside the root, a key of zeros has a finite gradient.
        by_q, by_k = (
            jax.lax.rsqrt(jnp.square(x).sum(axis, keepdims=True) + _NORM_EPSILON) for x in (q, k)
        )
        return q * (self.scale * by_q), k * by_k

    def summable(self, g: jax.Array) -> jax.Array:
        """Log-decays for running sums: bounded, and 0 where the state is cleared anyway."""
        g = jnp.maximum(g, _STRONGEST_LOG_DECAY)
        return g if self.starts is None else jnp.where(self.starts, 0, g)

    def to_value_heads(self, x: jax.Array, axis: int = 2) -> jax.Array:
        """Gives each value head the array of its key head."""
        return x.repeat(self.v.shape[2] // self.k.shape[2], axis)


Outcome = tuple[jax.Array, jax.Array, jax.Array | None]
"""The outputs, the final S, and the final A if there is one."""
