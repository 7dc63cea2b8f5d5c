"""How much an episode's actions chatter."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError

# Beyond this, the square of a step's index overflows.
MAX_SCORED_STEPS = 2**16


def smoothness_score(actions: Any, length: Any = None) -> jax.Array:
    """The score of Mysore et al. (2021) for `actions[time, coordinate]`; lower is smoother.

    With X the discrete Fourier transform of the first n = `length` actions:

        mean over coordinates of  (2/n) Σ_{k < ⌊n/2⌋} (k/n) |X_k|

    `length` may be traced. The sum omits the Nyquist bin, so for even n a_t = (-1)^t scores 0.
    """
    actions = jnp.asarray(actions, float)
    if actions.ndim != 2 or not 0 < len(actions) <= MAX_SCORED_STEPS:
        raise ConfigError(
            f"Actions must have the shape (steps, coordinates), with 1 to {MAX_SCORED_STEPS:,} "
            f"steps, not {actions.shape}."
        )
    length = jnp.clip(len(actions) if length is None else length, 1, len(actions))
    index = jnp.arange(len(actions))
    valid = (index < length)[:, None]
    # The mean falls in the bin of weight 0, but its rounding error would not.
    centered = jnp.where(valid, actions - jnp.mean(actions, axis=0, where=valid), 0)
    weights = jnp.where(index < length // 2, 2 * index / jnp.square(length.astype(float)), 0)
    return jnp.sum(weights * _amplitudes(centered.T, length), axis=1).mean()


def action_change(actions: jax.Array, length: jax.Array) -> jax.Array:
    """The mean of |a_{t+1} - a_t| over the first `length` actions and their coordinates."""
    changes = jnp.abs(jnp.diff(actions, axis=0)).mean(axis=1)
    return changes.sum(where=jnp.arange(1, len(actions)) < length) / jnp.maximum(length - 1, 1)


def _amplitudes(signals: jax.Array, length: jax.Array) -> jax.Array:
    """|DFT| over a traced `length`, as a convolution of fixed size (Bluestein, 1970)."""
    size = signals.shape[1]
    padded = 1 << (2 * size - 1).bit_length()
    distance = jnp.minimum(jnp.arange(padded), padded - jnp.arange(padded)).astype(jnp.uint32)
    chirp = jnp.exp(1j * jnp.pi * (distance**2 % (2 * length).astype(jnp.uint32)) / length)
    spectrum = jnp.fft.fft(signals * chirp[:size].conj(), padded) * jnp.fft.fft(chirp)
    return jnp.abs(jnp.fft.ifft(spectrum)[:, :size])
