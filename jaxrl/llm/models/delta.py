"""A delta rule as a block's mixer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jaxrl.core import Record, static
from jaxrl.kernels import DeltaCache, DeltaLayer
from jaxrl.kernels.delta.dispatch import Implementation
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture, delta_axes, delta_layer
from jaxrl.llm.models.layers import Block


class DeltaView(Record):
    """What a delta rule must know of some new tokens, which is the same in every block."""

    mask: jax.Array
    """[B, T], false on padding, which may stand only at a row's ends."""
    segment_ids: jax.Array | None = None
    """[B, T]. All is forgotten wherever they change."""
    implementation: Implementation | None = static(default=None)
    mesh: Mesh | None = static(default=None)


def apply_rule(
    architecture: Architecture, block: Block, x: jax.Array, view: DeltaView, cache: Any
) -> tuple[jax.Array, Any]:
    """Mixes [B, T, D], and gives the next cache."""
    layer = delta_layer(architecture, block.mixer)
    layer = layer.clone(dtype=x.dtype, implementation=view.implementation)
    params = block.merged()["mixer"]

    def mix(x: jax.Array, cache: Any) -> Any:
        if view.mesh:
            return _on_each_device(view.mesh, layer, params, x, cache, view.segment_ids)
        return layer.apply({"params": params}, x, cache, segment_ids=view.segment_ids)

    # Zeros write nothing, so padding before the first token leaves the cache empty.
    x = jnp.where(view.mask[..., None], x, 0)
    mixed, next_cache = mix(x, cache)
    if not architecture.causal:
        mixed = (mixed + mix(x[:, ::-1], None)[0][:, ::-1]) / 2
    return mixed, None if cache is None else next_cache


def _on_each_device(
    mesh: Mesh, layer: DeltaLayer, params: Any, x: jax.Array, cache: Any, segment_ids: Any
) -> tuple[jax.Array, DeltaCache]:
    """Each runs a layer of fewer heads on its own rows, since XLA cannot split a kernel."""
    rows, heads = sharding.sharding(mesh, (len(x), layer.num_heads), ("batch", "heads")).spec
    parts = mesh.shape[heads] if heads else 1
    own: Any = layer.clone(num_heads=layer.num_heads // parts)
    cache = layer.empty_cache(len(x)) if cache is None else cache

    def spec(path: Any, weight: jax.Array) -> PartitionSpec:
        return PartitionSpec(*(heads if axis == "heads" else None for axis in delta_axes(path)))

    def apply(params: Any, x: jax.Array, cache: DeltaCache, segment_ids: Any) -> Any:
        mixed, cache = own.apply({"params": params}, x, cache, segment_ids=segment_ids)
        return mixed[None], cache

    # The channels are all of q, then k, then v. A device needs its heads of each side by side.
    params = params | {
        name: jax.tree.map(lambda x: _regrouped(x, 3, parts), params[name])
        for name in ("qkv", "convolution")
    }
    cache = cache.replace(history=_regrouped(cache.history, 3, parts))
    by_row, by_head = PartitionSpec(rows), PartitionSpec(rows, heads)
    of_cache = jax.tree.map(lambda _: by_head, cache)
    of_cache = of_cache.replace(history=PartitionSpec(rows, None, heads))
    mixed, cache = jax.shard_map(
        apply,
        mesh=mesh,
        in_specs=(jax.tree.map_with_path(spec, params), by_row, of_cache, by_row),
        out_specs=(PartitionSpec(heads, rows), of_cache),
        check_vma=False,
    )(params, x, cache, segment_ids)
    return mixed.sum(0), cache.replace(history=_regrouped(cache.history, parts, 3))


def _regrouped(x: jax.Array, outer: int, inner: int) -> jax.Array:
    """Turns a last axis of [outer, inner, rest] into [inner, outer, rest]."""
    return x.reshape(*x.shape[:-1], outer, inner, -1).swapaxes(-3, -2).reshape(x.shape)
