"""The plain formula, with every score at once."""

import jax
import jax.numpy as jnp

from jaxrl.kernels.attention.mask import KeySpans, is_visible

# Finite, so that a row of padding, which sees nothing, gives no NaN.
_HIDDEN = -1e30


def attend(q: jax.Array, k: jax.Array, v: jax.Array, spans: KeySpans) -> jax.Array:
    """See `dispatch.attention`."""
    batch, length, _, width = q.shape
    visible = is_visible(spans.first, spans.end, jnp.arange(length))
    grouped = q.reshape(batch, length, k.shape[1], -1, width)
    scores = jnp.einsum("bthgd,bhsd->bhtgs", grouped, k, preferred_element_type=jnp.float32)
    scores = jnp.where(visible[:, None, :, None], scores * width**-0.5, _HIDDEN)
    mixed = jnp.einsum("bhtgs,bhsd->bthgd", jax.nn.softmax(scores).astype(q.dtype), v)
    return mixed.reshape(q.shape)
