"""The blocks of a decoder, one after another: unrolled, or as a loop that compiles one of them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture, delta_layer
from jaxrl.llm.models.attention import View, attend
from jaxrl.llm.models.layers import Block, rms_norm

# All else is quick to compute again.
_PRODUCTS = jax.checkpoint_policies.save_only_these_names("linear", "attention")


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


# With `jit`, all blocks share one trace.
_traced_block = jax.jit(apply_block, static_argnums=0)
_recomputed_block = jax.checkpoint(_traced_block, static_argnums=(0,))


def unrolled(
    architecture: Architecture,
    mesh: Mesh | None,
    remat: bool,
    blocks: list[Block],
    x: jax.Array,
    mask: jax.Array,
    view: View | None,
    memories: list[Any] | None,
) -> tuple[jax.Array, list[Any]]:
    """It copies no weights, which is what counts when there are few tokens."""
    apply, remembered = _recomputed_block if remat else _traced_block, []
    for block, memory in zip(blocks, memories or [None] * len(blocks), strict=True):
        x, memory = sharding.split_rows(mesh, (x, memory))
        x, memory = apply(architecture, block, x, mask, view, memory)
        remembered.append(memory)
    return x, remembered


def are_alike(blocks: list[Block]) -> bool:
    """Whether one loop can serve them. A PEFT adapter may differ from block to block."""
    flat = map(jax.tree.flatten, blocks)
    return len({(tree, *((x.shape, x.dtype) for x in arrays)) for arrays, tree in flat}) == 1


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def looped(
    architecture: Architecture,
    mesh: Mesh | None,
    remat: bool,
    blocks: list[Block],
    x: jax.Array,
    mask: jax.Array,
    view: View | None,
    memories: Any,
) -> tuple[jax.Array, Any]:
    """Its gradient keeps each block's input, and without `remat` its matrix products too.

    Unrolled, XLA would be free to hold every block's temporaries at once, and on a CPU it does.
    `memories` is a list, or is stacked along a first axis. They come back in the same form.
    """
    weights = [block.weights for block in blocks]
    fixed = jax.lax.stop_gradient(weights)
    places = mesh and sharding.of_weights(mesh, architecture, {"layers": weights[:1]})["layers"][0]

    def apply(x: jax.Array, layer: Any) -> tuple[jax.Array, Any]:
        index, stand_in, adapters, memory = layer
        # Stacking the weights would double their memory, so the loop fetches one block's at a time.
        own = jax.lax.switch(index, [functools.partial(_in_dtype, x.dtype, one) for one in fixed])
        own = _placed(jax.tree.map(_with_tangent_of, stand_in, own), places)
        x, memory = sharding.split_rows(mesh, (x, memory))
        x, memory = apply_block(
            architecture, Block(weights=own, adapters=adapters), x, mask, view, memory
        )
        return sharding.split_rows(mesh, x), memory

    # Only the tangent of this stack is used, so it is never made.
    stand_ins = _placed(_stacked([_in_dtype(x.dtype, one) for one in weights]), places, None)
    adapters, is_list = _stacked([block.adapters for block in blocks]), isinstance(memories, list)
    x, memories = jax.lax.scan(
        jax.checkpoint(apply, prevent_cse=False, policy=None if remat else _PRODUCTS),
        x,
        (jnp.arange(len(blocks)), stand_ins, adapters, _stacked(memories) if is_list else memories),
    )
    if is_list:
        memories = [jax.tree.map(lambda x, k=k: x[k], memories) for k in range(len(blocks))]
    return x, memories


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


def _in_dtype(dtype: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """A delta layer casts its own."""
    return {name: x if name == "mixer" else x.astype(dtype) for name, x in weights.items()}


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def _placed(tree: Any, places: Any, *leading: None) -> Any:
    if places is None:
        return tree
    places = jax.tree.map(lambda x: NamedSharding(x.mesh, PartitionSpec(*leading, *x.spec)), places)
    return jax.lax.with_sharding_constraint(tree, places)


@jax.custom_jvp
def _with_tangent_of(stand_in: jax.Array, value: jax.Array) -> jax.Array:
    """Through `switch` itself, each step would have a gradient for every block's weights."""
    return value


@_with_tangent_of.defjvp
def _tangent_rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_tangent_of(*primals), tangents[0]
