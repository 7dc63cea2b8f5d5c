"""Continuous batching: Python drives a few small programs, and refills the slots between tokens.

One program holds a few blocks and serves all of them, so it compiles in a time that does not grow
with the model's depth, and no weight is copied.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.llm.generation.lanes import Lane, deal
from jaxrl.llm.generation.layout import Layout, decoding_weights, empty_cache, needs_copy
from jaxrl.llm.generation.pages import PagedView, Pass
from jaxrl.llm.generation.states import apply_to_states
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture, Mixer
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.models.layers import Block, rms_norm
from jaxrl.llm.models.stack import apply_block


def sample_in_slots(
    key: jax.Array,
    model: Decoder,
    prompts: Sequence[list[int]],
    row_ids: np.ndarray,
    layout: Layout,
    limit: int,
    end_tokens: tuple[int, ...],
    sampling: Sampling,
    progress: Callable[[int], None] | None,
) -> dict[str, np.ndarray]:
    """The fields of `Completions`. Each prompt has an equal number of `row_ids`."""
    lanes = deal(layout, prompts, row_ids >= 0)
    ends, groups = _parts(_for_decoding(model), layout)
    caches = [_empty_caches(ends, layout, _mixers(blocks)) for blocks in groups]
    kinds = {"tokens": np.int32, "log_probs": np.float32, "entropies": np.float32, "mask": bool}
    found = {name: np.zeros((len(row_ids), limit), kind) for name, kind in kinds.items()}

    def read(rows: Pass) -> jax.Array:
        x, view = _embed(ends, rows, layout.page)
        for index, blocks in enumerate(groups):
            how = model.architecture, model.mesh, layout
            x, caches[index] = _apply_blocks(*how, blocks, x, view, caches[index])
        return jnp.asarray(x)

    while True:
        while due := max([lane.pages_due() for lane in lanes]):
            count = layout.reads[due >= layout.reads[1]]
            # Passes that are launched ahead would each hold their memory.
            read(_joined([lane.read(count) for lane in lanes])).block_until_ready()
        if not (live := max([lane.fill_slots() for lane in lanes])):
            return found
        batch, rows, steps = _joined([lane.decode(layout.batch_for(live)) for lane in lanes])
        drawn = jax.device_get(_draw(key, ends, read(batch), sampling, row_ids[rows], steps))
        is_live = rows >= 0
        for whole, new in zip(found.values(), (*drawn, is_live), strict=True):
            whole[rows[is_live], steps[is_live]] = new[is_live]
        has_ended = is_live & (np.isin(drawn[0], end_tokens) | (steps == limit - 1))
        shares = (x.reshape(len(lanes), -1) for x in (drawn[0], has_ended))
        for lane, *share in zip(lanes, *shares, strict=True):
            lane.advance(*share)
        if progress and has_ended.any():
            progress(int(has_ended.sum()))


def lower_programs(model: Decoder, layout: Layout, sampling: Sampling) -> dict[str, Any]:
    """The largest of each kind, to measure memory. `model` has shapes with shardings as weights."""
    mesh = model.mesh
    place = jax.tree.leaves(model.params)[0].sharding
    place = NamedSharding(mesh, PartitionSpec()) if mesh else place

    def placed(tree: Any, *axes: str) -> Any:
        def of(x: Any) -> jax.ShapeDtypeStruct:
            own = sharding.sharding(mesh, x.shape, axes) if mesh else place
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=own)

        return jax.tree.map(of, tree)

    weights = decoding_weights(model)
    ends, groups = _parts(model.replace(params=weights if mesh else placed(weights)), layout)
    lane, how = Lane(layout, []), (model.architecture, mesh, layout)
    passes = {"read": lane.read(layout.reads[1]), "decode": lane.decode(layout.slots)[0]}
    programs = {}
    for name, own in passes.items():
        rows = placed(_joined([own] * layout.lanes))
        x, view = placed(_embed.eval_shape(ends, rows, layout.page), "batch")
        for mixers, blocks in {_mixers(x): x for x in groups}.items():
            shapes = zip(mixers, _empty_caches.eval_shape(ends, layout, mixers), strict=True)
            caches = [placed(x, "batch", *["kv_heads"] * (k == "attention")) for k, x in shapes]
            lowered = _apply_blocks.lower(*how, blocks, x, view, caches)
            programs[f"{name} {','.join(mixers)}"] = lowered
    key = placed(jax.eval_shape(jax.random.key, 0))
    return programs | {"draw": _draw.lower(key, ends, x, sampling, rows.places, rows.places)}


def _mixers(blocks: list[Block]) -> tuple[Mixer, ...]:
    return tuple(block.mixer for block in blocks)


def _joined(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *x: np.concatenate(x), *parts) if parts[1:] else parts[0]


def _for_decoding(model: Decoder) -> Decoder:
    def prepared(x: Any, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        return _copy(x, wanted.dtype, wanted.sharding) if needs_copy(x, wanted) else jnp.asarray(x)

    return model.replace(params=jax.tree.map(prepared, model.params, decoding_weights(model)))


def _parts(model: Decoder, layout: Layout) -> tuple[Decoder, list[list[Block]]]:
    """The model without its blocks, and those of each launch."""
    blocks, size = model.blocks(), layout.blocks
    ends = model.replace(params=model.params | {"layers": []}, adapters=None)
    return ends, [blocks[start : start + size] for start in range(0, len(blocks), size)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _copy(x: jax.Array, dtype: Any, place: NamedSharding | None) -> jax.Array:
    x = x.astype(dtype)
    return x if place is None else jnp.asarray(jax.lax.with_sharding_constraint(x, place))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _empty_caches(model: Decoder, layout: Layout, mixers: tuple[Mixer, ...]) -> list[Any]:
    return [empty_cache(model, layout, mixer) for mixer in mixers]


@functools.partial(jax.jit, static_argnums=2)
def _embed(model: Decoder, rows: Pass, page: int) -> Any:
    a, mesh = model.architecture, model.mesh
    x = jnp.take(model.params["embedding"], rows.tokens, 0, mode="clip").astype(model.dtype)
    view = PagedView.create(a, rows, page, mesh) if a.has_attention else rows
    return sharding.split_rows(mesh, (x, view))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="caches")
def _apply_blocks(
    architecture: Architecture,
    mesh: Mesh | None,
    layout: Layout,
    blocks: list[Block],
    x: jax.Array,
    view: PagedView | Pass,
    caches: list[Any],
) -> tuple[jax.Array, list[Any]]:
    rows, written = view.rows if isinstance(view, PagedView) else view, []
    for block, cache in zip(blocks, caches, strict=True):
        if block.mixer == "attention":
            assert isinstance(view, PagedView)
            x, cache = apply_block(architecture, block, x, view, cache)
        else:
            x, cache = apply_to_states(architecture, mesh, layout, block, x, rows, cache)
        x = sharding.split_rows(mesh, x)
        written.append(cache)
    return x, written


@jax.jit
def _draw(
    key: jax.Array,
    model: Decoder,
    x: jax.Array,
    sampling: Sampling,
    row_ids: jax.Array,
    steps: jax.Array,
) -> Any:
    hidden = rms_norm(x[:, 0], model.params["final_norm"], model.architecture.norm_eps)
    logits = model.logits(hidden)
    if model.mesh:  # Or XLA would gather the table, and not the logits.
        own = sharding.sharding(model.mesh, logits.shape, ("batch", "vocab"))
        logits = sharding.split_rows(model.mesh, jax.lax.with_sharding_constraint(logits, own))
    return sharding.replicated(model.mesh, sampling.next_tokens(key, logits, row_ids, steps))
