"""One block of a decoder: a mixer and a SwiGLU, each after an RMSNorm and with a residual."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.kernels import DeltaCache
from jaxrl.llm.models.architecture import Architecture, delta_layer
from jaxrl.llm.models.attention import KeyValues, View, attend
from jaxrl.llm.models.layers import Block, rms_norm


def empty_cache(
    architecture: Architecture, batch_size: int, capacity: int, dtype: Any
) -> KeyValues | DeltaCache:
    """What a block remembers before the first token."""
    if architecture.mixer != "attention":
        return delta_layer(architecture).empty_cache(batch_size)
    shape = batch_size, architecture.key_heads, capacity, architecture.head_width
    return KeyValues(keys=jnp.zeros(shape, dtype), values=jnp.zeros(shape, dtype))


def apply_block(
    architecture: Architecture,
    block: Block,
    x: jax.Array,
    mask: jax.Array,
    view: View | None,
    cache: Any,
) -> tuple[jax.Array, Any]:
    """The next residual stream, [B, T, D], and the block's cache. Only attention has a view."""
    normed = rms_norm(x, block.weights["mixer_norm"], architecture.norm_eps)
    if view is None:
        mixed, cache = _delta_mix(architecture, block, normed, mask, cache)
    else:
        mixed, cache = attend(architecture, block, normed, view, cache)
    x += mixed
    normed = rms_norm(x, block.weights["mlp_norm"], architecture.norm_eps)
    hidden = jax.nn.silu(block.linear("gate", normed)) * block.linear("up", normed)
    return x + block.linear("down", hidden), cache


def _delta_mix(
    architecture: Architecture, block: Block, x: jax.Array, mask: jax.Array, cache: Any
) -> tuple[jax.Array, Any]:
    layer: Any = delta_layer(architecture, x.dtype)
    params = {"params": block.merged()["mixer"]}
    # Zeros write nothing, so padding before the first token leaves the cache empty.
    x = jnp.where(mask[..., None], x, 0)
    mixed, next_cache = layer.apply(params, x, cache)
    if not architecture.causal:
        mixed = (mixed + layer.apply(params, x[:, ::-1])[0][:, ::-1]) / 2
    return mixed, None if cache is None else next_cache
