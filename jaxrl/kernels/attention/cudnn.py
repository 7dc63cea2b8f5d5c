"""cuDNN's fused attention, for causal rows on NVIDIA GPUs.

JAX's public call takes neither segments nor trees, short of a whole mask, so packs cannot use it.
"""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxrl.kernels.attention.mask import KeySpans, Pattern

_MULTIPLE = 128


def serves(width: int, pattern: Pattern) -> bool:
    """It needs an Ampere or later card that is present: it does not compile for an absent one."""
    return pattern == "causal" and width in (64, 128) and _compute_capability() >= 8


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spans: KeySpans,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """See `dispatch.attention`. Padding moves to the end of its row, where no token sees it."""
    length = q.shape[1]
    order = jnp.argsort(spans.end == 0, axis=1, stable=True)
    widths = (0, 0), (0, -length % _MULTIPLE), (0, 0), (0, 0)
    q, k, v = (
        jnp.pad(_permuted(x, order), widths) for x in (q, k.swapaxes(1, 2), v.swapaxes(1, 2))
    )
    out = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
    return _permuted(out[:, :length], jnp.argsort(order, axis=1))


def _permuted(x: jax.Array, order: jax.Array) -> jax.Array:
    return x.at[jnp.arange(len(x))[:, None], order].get(unique_indices=True)


def _compute_capability() -> float:
    """Zero for anything but a CUDA device."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else 0
