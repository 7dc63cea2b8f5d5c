"""The blocks of a decoder, one after another: unrolled, or as a loop that compiles a few."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture, Mixer
from jaxrl.llm.models.attention import View, attend
from jaxrl.llm.models.delta import DeltaView, apply_rule
from jaxrl.llm.models.layers import Block, rms_norm

Views = dict[Mixer, View | DeltaView]

# All else is quick to compute again.
_PRODUCTS = jax.checkpoint_policies.save_only_these_names("linear", "attention")


def apply_block(
    architecture: Architecture, block: Block, x: jax.Array, view: View | DeltaView, cache: Any
) -> tuple[jax.Array, Any]:
    """The next residual stream, [B, T, D], and the block's cache."""
    normed = rms_norm(x, block.weights["mixer_norm"], architecture.norm_eps)
    if isinstance(view, DeltaView):
        mixed, cache = apply_rule(architecture, block, normed, view, cache)
    else:
        mixed, cache = attend(architecture, block, normed, view, cache)
    x += mixed
    normed = rms_norm(x, block.weights["mlp_norm"], architecture.norm_eps)
    hidden = jax.nn.silu(block.linear("gate", normed)) * block.linear("up", normed)
    return x + block.linear("down", hidden), cache


# With `jit`, all blocks of one mixer share one trace.
_traced_block = jax.jit(apply_block, static_argnums=0)
_recomputed_block = jax.checkpoint(_traced_block, static_argnums=(0,))


def unrolled(
    architecture: Architecture,
    mesh: Mesh | None,
    remat: bool,
    blocks: list[Block],
    x: jax.Array,
    views: Views,
    memories: list[Any],
) -> tuple[jax.Array, list[Any]]:
    """It copies no weights, which is what counts when there are few tokens."""
    apply, remembered = _recomputed_block if remat else _traced_block, []
    for block, memory in zip(blocks, memories, strict=True):
        x, memory = sharding.split_rows(mesh, (x, memory))
        x, memory = apply(architecture, block, x, views[block.mixer], memory)
        remembered.append(memory)
    return x, remembered


def are_alike(blocks: list[Block]) -> bool:
    """Whether one loop can serve those of a mixer. A PEFT adapter may differ between blocks."""
    flat = map(jax.tree.flatten, blocks)
    kinds = {(tree, *((x.shape, x.dtype) for x in arrays)) for arrays, tree in flat}
    return len(kinds) == len({block.mixer for block in blocks})


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def looped(
    architecture: Architecture,
    mesh: Mesh | None,
    remat: bool,
    blocks: list[Block],
    x: jax.Array,
    views: Views,
    memories: list[Any],
) -> tuple[jax.Array, list[Any]]:
    """Its gradient keeps each block's input, and without `remat` its matrix products too.

    Unrolled, XLA would be free to hold every block's temporaries at once, and on a CPU it does.
    The loop is over the pattern's repeats, and neighbours with one mixer have a loop within it.
    """
    weights = [block.weights for block in blocks]
    places = mesh and sharding.of_weights(mesh, architecture, {"layers": weights})["layers"]

    def loop_over(run: np.ndarray) -> tuple[Callable[..., Any], Any]:
        """What applies a row of these blocks, and its inputs for all rows."""
        numbers = run.ravel().tolist()
        mixer, place = blocks[numbers[0]].mixer, places and places[numbers[0]]
        fixed = jax.lax.stop_gradient([weights[k] for k in numbers])

        def apply(x: jax.Array, layer: Any) -> tuple[jax.Array, Any]:
            index, stand_in, adapters, memory = layer
            # Stacking the weights would double their memory, so it fetches one block's at a time.
            own = jax.lax.switch(index, [functools.partial(_in_dtype, x.dtype, w) for w in fixed])
            own = _placed(jax.tree.map(_with_tangent_of, stand_in, own), place)
            x, memory = sharding.split_rows(mesh, (x, memory))
            block = Block(weights=own, adapters=adapters, mixer=mixer)
            x, memory = apply_block(architecture, block, x, views[mixer], memory)
            return sharding.split_rows(mesh, x), memory

        # Only the tangent of the weights' stack is used, so that stack is never made.
        layers = [
            (_in_dtype(x.dtype, weights[k]), blocks[k].adapters, memories[k]) for k in numbers
        ]
        stand_ins, *others = _stacked(layers, run.shape)
        indices = jnp.arange(run.size).reshape(run.shape)
        inputs = indices, _placed(stand_ins, place, *[None] * run.ndim), *others
        # XLA unrolls a loop of one turn, and would then keep what is to be computed again.
        step = jax.checkpoint(apply, prevent_cse=run.size == 1, policy=None if remat else _PRODUCTS)
        return step if run.ndim == 1 else functools.partial(jax.lax.scan, step), inputs

    runs = _runs(architecture)
    steps, inputs = zip(*map(loop_over, runs), strict=True)

    def apply_pattern(x: jax.Array, layers: Any) -> tuple[jax.Array, list[Any]]:
        remembered = []
        for step, own in zip(steps, layers, strict=True):
            x, memory = step(x, own)
            remembered.append(memory)
        return x, remembered

    x, stacks = jax.lax.scan(apply_pattern, x, inputs)
    found = {
        number: jax.tree.map(operator.itemgetter(index), stacked)
        for run, stacked in zip(runs, stacks, strict=True)
        for index, number in np.ndenumerate(run)
    }
    return x, [found[number] for number in sorted(found)]


def _runs(architecture: Architecture) -> list[np.ndarray]:
    """The numbers of the blocks in each stretch of one mixer: [repeats], or [repeats, length]."""
    pattern = architecture.pattern
    numbers = np.arange(architecture.num_layers).reshape(-1, len(pattern))
    stretches = (list(x) for _, x in itertools.groupby(range(len(pattern)), pattern.__getitem__))
    return [numbers[:, columns if columns[1:] else columns[0]] for columns in stretches]


def _in_dtype(dtype: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """A delta layer casts its own."""
    return {name: x if name == "mixer" else x.astype(dtype) for name, x in weights.items()}


def _stacked(trees: list[Any], shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda *x: jnp.stack(x).reshape(*shape, *x[0].shape), *trees)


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
