"""A short causal convolution of each channel, which does not see earlier segments."""

import jax
import jax.numpy as jnp


def convolve(
    kernel: jax.Array, x: jax.Array, history: jax.Array, starts: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The outputs, summed in float32, and the history for the next call.

    Args:
      kernel: [W, D]. Its last row weighs the present token.
      x: [B, T, D].
      history: The W - 1 inputs before `x`, [B, W - 1, D].
      starts: [B, T], true at the first token of a new segment.
    """
    reach, length = len(kernel) - 1, x.shape[1]
    inputs = jnp.concatenate([history.astype(x.dtype), x], axis=1)
    starts = jnp.zeros(x.shape[:2], bool) if starts is None else starts
    segments = jnp.pad(starts.cumsum(1), ((0, 0), (reach, 0)))[..., None]
    outputs = jnp.zeros(x.shape, jnp.float32)
    for offset in range(reach + 1):
        window = slice(offset, offset + length)
        seen = jnp.where(segments[:, window] == segments[:, reach:], inputs[:, window], 0)
        outputs += kernel[offset] * seen.astype(jnp.float32)
    recent = jnp.where(segments[:, length:] == segments[:, -1:], inputs[:, length:], 0)
    return outputs, recent.astype(history.dtype)
