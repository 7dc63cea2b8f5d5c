"""The bytes that a model's weights and passes take on each device, worked out from their shapes.

The coefficients are counts of arrays, rounded up to cover what XLA's compilers for a CPU and for a
GPU allocate. `.ci/check-gpu-compile --language` holds them to the latter.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import hardware
from jaxrl.kernels.attention import dispatch
from jaxrl.llm.generation import layout, token_scores, unmasking
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Mixer, is_in_delta_layer
from jaxrl.llm.models.decoder import Decoder

# The float32 arrays as large as its queries that a delta rule holds, without and with a gradient.
_DELTA_ARRAYS = layout.DELTA_ARRAYS, 80
_BYTES_OF_A_DRAWN_LOGIT = 14


def on_a_device(model: Decoder, tree: Any) -> int:
    """Of arrays or shapes that are split over the model's mesh as its weights are."""
    arrays = jax.tree.leaves(tree)
    shapes = [x.shape for x in arrays]
    if model.mesh:
        places = jax.tree.leaves(sharding.of_weights(model.mesh, model.architecture, tree))
        shapes = [place.shard_shape(shape) for place, shape in zip(places, shapes, strict=True)]
    return sum(math.prod(shape) * x.dtype.itemsize for shape, x in zip(shapes, arrays, strict=True))


def batch_bytes(rows: int, length: int) -> int:
    """Of a batch's tokens and scores, with the loss's temporaries. Every device has them all."""
    return 48 * rows * length


def pass_bytes(model: Decoder, rows: int, length: int, with_gradient: bool) -> int:
    """The activations of so many rows on one device."""
    a, tokens, parts = model.architecture, rows * length, _model_size(model)
    mlp, size = _share(a.mlp_size, parts), tokens * _item_size(model)
    mixers = {name: _mixer(model, name, rows, length, with_gradient) for name in a.pattern}
    mixer = max(call for call, _ in mixers.values())
    ends = token_scores.working_bytes(tokens, a, with_gradient) + 2 * size * a.hidden_size
    if parts > 1:  # XLA then gathers every shard's embeddings, to split them another way.
        ends = max(ends, 8 * sharding.data_size(model.mesh) * tokens * a.hidden_size)
    if not with_gradient:
        return max(ends, mixer + size * (3 * mlp + 4 * a.hidden_size))
    kept = sum(a.hidden_size + (0 if model.remat else 2 * mlp + mixers[x][1]) for x in a.mixers)
    return size * kept + max(ends, mixer + size * (5 * mlp + 6 * a.hidden_size))


def weight_copies(model: Decoder, with_gradient: bool) -> int:
    """What a pass holds whatever its length, beside the weights and the sum of their gradients."""
    stored = model.params["embedding"].dtype.itemsize
    period = len(model.architecture.pattern)
    pattern = _as_computed(model, {"layers": model.params["layers"][:period]})
    fetched = pattern * sharding.data_size(model.mesh)
    table = _table_bytes(model)
    if hardware.platform() == "cpu" and stored < 4:
        fetched += 2 * table
    if model.adapters is not None:
        return fetched + (1 + 2 * with_gradient) * on_a_device(model, model.adapters)
    return fetched + with_gradient * (
        fetched + model.architecture.num_layers // period * pattern + table
    )


def step_bytes(model: Decoder, trained: int, is_adam: bool) -> int:
    """The optimiser's temporaries. On packs, Adam moves one block or table at a time."""
    if is_adam:
        return _table_bytes(model) if model.adapters is None else trained
    return trained * (2 if hardware.platform() == "cpu" else 1)


def unmasking_bytes(model: Decoder, rows: int, prompt_length: int, gap: int) -> int:
    """What a diffusion model's sampler holds, for so many rows on one device."""
    of_a_position = rows * model.architecture.vocab_size
    logits = min(max(unmasking.MOST_LOGITS, of_a_position), of_a_position * gap)
    drawing = _BYTES_OF_A_DRAWN_LOGIT * logits + 8 * rows * gap * model.architecture.hidden_size
    reading = pass_bytes(model, rows, prompt_length + gap, False)
    return weight_copies(model, False) + max(reading, drawing)


def _as_computed(model: Decoder, weights: Any) -> int:
    """The bytes of blocks' weights on a device, once a pass has cast them."""

    def cast(path: Any, x: Any) -> jax.ShapeDtypeStruct:
        size = 4 if is_in_delta_layer(path) else _item_size(model)
        return jax.ShapeDtypeStruct(x.shape, f"float{8 * size}")

    return on_a_device(model, jax.tree.map_with_path(cast, weights))


def _mixer(
    model: Decoder, mixer: Mixer, rows: int, length: int, with_gradient: bool
) -> tuple[int, int]:
    """The bytes of one call, and the channels that a gradient keeps of each token."""
    a, parts = model.architecture, _model_size(model)
    if mixer != "attention":
        arrays = _DELTA_ARRAYS[with_gradient] * (1 if a.causal else 2)
        return 4 * arrays * rows * length * _share(a.num_heads, parts) * a.head_width, 0
    is_split = a.num_heads % parts == 0 and 0 in (a.key_heads % parts, parts % a.key_heads)
    heads, key_heads = (-(-x // parts) if is_split else x for x in (a.num_heads, a.key_heads))
    sizes: Any = {"heads": heads, "key_heads": key_heads, "width": a.head_width}
    call = dispatch.working_bytes(
        rows, length, length, **sizes, dtype=model.dtype, backward=with_gradient
    )
    # The queries, keys and values, the output before and after its matrix, and a log-sum-exp.
    return call, 2 * (heads + key_heads) * a.head_width + a.hidden_size + 2 * heads


def _table_bytes(model: Decoder) -> int:
    return on_a_device(model, {"embedding": model.params["embedding"]})


def _item_size(model: Decoder) -> int:
    """A CPU widens bfloat16 to compute with it."""
    return 4 if hardware.platform() == "cpu" else jnp.dtype(model.dtype).itemsize


def _model_size(model: Decoder) -> int:
    return model.mesh.shape.get("model", 1) if model.mesh else 1


def _share(size: int, parts: int) -> int:
    """An axis that the mesh does not divide stays whole."""
    return size if size % parts else size // parts
