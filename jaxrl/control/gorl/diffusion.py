"""Diffusion along x_k = √ᾱ_k sample + √(1 - ᾱ_k) noise, for the levels k = 0, ..., steps - 1.

A predictor of the noise is a `Field`, called with t = k / steps.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.control.flows.paths import Field


def signal_shares(steps: int) -> np.ndarray:
    """ᾱ of the cosine schedule (Nichol and Dhariwal, 2021). It falls from ᾱ_0 = 1."""
    curve = np.cos(np.pi / 2 * (np.arange(steps) / steps + 0.008) / 1.008) ** 2
    return np.asarray(curve / curve[0])


def denoising_loss(
    predictor: Field, *, sample: jax.Array, noise: jax.Array, t: jax.Array, steps: int
) -> jax.Array:
    """The mean of (predictor(x_k) - noise)², at the level k = ⌊t steps⌋ for t in [0, 1)."""
    level = jnp.minimum((t * steps).astype(jnp.int32), steps - 1)
    share = jnp.asarray(signal_shares(steps), noise.dtype)[level]
    x = jnp.sqrt(share) * sample + jnp.sqrt(1 - share) * noise
    return jnp.square(predictor(x, level.astype(t.dtype) / steps, 0 * t) - noise).mean()


def sample_ddim(predictor: Field, noise: jax.Array, *, steps: int) -> jax.Array:
    """Deterministic DDIM (Song et al., 2021). For k = steps - 1, ..., 1, with n = predictor(x):

    x ← √ᾱ_{k-1} (x - √(1 - ᾱ_k) n) / √ᾱ_k + √(1 - ᾱ_{k-1}) n
    """

    def denoise(x: jax.Array, level: jax.Array) -> tuple[jax.Array, None]:
        t, share, next_share = level
        predicted = predictor(x, t, 0 * t)
        sample = (x - jnp.sqrt(1 - share) * predicted) / jnp.sqrt(share)
        return jnp.sqrt(next_share) * sample + jnp.sqrt(1 - next_share) * predicted, None

    shares = signal_shares(steps)
    levels = np.column_stack([np.arange(1, steps) / steps, shares[1:], shares[:-1]])
    return jax.lax.scan(denoise, noise, jnp.asarray(levels, noise.dtype), reverse=True)[0]
