"""Attention a tile of scores at a time, in plain XLA.

The forward pass keeps a running maximum and sum for each query. The backward pass computes each
tile again from the log-sum-exp, as in FlashAttention (Dao et al., 2022). Both visit only the tiles
in which some query sees some key.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxrl.kernels.attention.mask import KeySpans, is_visible
from jaxrl.kernels.attention.tiling import Tiling

# Finite, so that a query that has seen nothing yet gives no NaN.
_LOWEST = -1e30
_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, spans: KeySpans) -> jax.Array:
    """See `dispatch.attention`."""
    return in_tiles(q, k, v, spans, Tiling.choose(len(q), q.shape[1], k.shape[2], spans.pattern))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def in_tiles(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: KeySpans, tiling: Tiling
) -> jax.Array:
    """The same, in tiles of any size."""
    return _forward(q, k, v, spans, tiling)[0]


class _Tile(NamedTuple):
    """The numbers of its blocks, and its mask."""

    i: jax.Array
    j: jax.Array
    visible: jax.Array
    """[rows, queries, keys]."""


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: KeySpans, tiling: Tiling
) -> tuple[jax.Array, Any]:
    qs, ks, vs = tiling.split_queries(q, k.shape[1]), tiling.split_keys(k), tiling.split_keys(v)
    scale = q.shape[-1] ** -0.5

    def visit(carry: Any, tile: _Tile) -> Any:
        last, running, (outs, log_totals) = carry
        # The tiles of a block of queries follow each other.
        highest, total, mixed = jax.tree.map(
            functools.partial(jnp.where, tile.i == last), running, (_LOWEST, 0, 0)
        )
        scores = scale * _product("bhtd,bhsd->bhts", _get(qs, tile.i), _get(ks, tile.j))
        scores = _masked(scores, tile.visible, axis=2)
        peak = jnp.maximum(highest, scores.max(-1))
        weights, kept = jnp.exp(scores - peak[..., None]), jnp.exp(highest - peak)
        added = _product("bhts,bhsd->bhtd", weights.astype(vs.dtype), _get(vs, tile.j))
        total, mixed = kept * total + weights.sum(-1), kept[..., None] * mixed + added
        divisor = jnp.where(total == 0, 1, total)
        outs = _put(outs, tile.i, (mixed / divisor[..., None]).astype(q.dtype))
        log_totals = _put(log_totals, tile.i, peak + jnp.log(divisor))
        return tile.i, (peak, total, mixed), (outs, log_totals)

    zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
    running = zeros(qs.shape[1:-1]), zeros(qs.shape[1:-1]), zeros(qs.shape[1:])
    results = jnp.zeros(qs.shape, q.dtype), zeros(qs.shape[:-1])
    *_, (outs, log_totals) = _over_tiles(visit, (jnp.int32(-1), running, results), spans, tiling)
    out = checkpoint_name(tiling.join_queries(outs), "attention")
    return out, (q, k, v, spans, out, checkpoint_name(log_totals, "attention"))


def _backward(tiling: Tiling, residuals: Any, d_out: jax.Array) -> tuple[Any, ...]:
    """Scores are [keys, queries] here, so that no product has to transpose them."""
    q, k, v, spans, out, log_totals = residuals
    expected = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
    qs, d_outs, expected = (tiling.split_queries(x, k.shape[1]) for x in (q, d_out, expected))
    ks, vs = tiling.split_keys(k), tiling.split_keys(v)
    turned_ks, scale = ks.mT, q.shape[-1] ** -0.5

    def visit(carry: Any, tile: _Tile) -> Any:
        i, j, visible = tile
        scores = scale * _product("bhsd,bhtd->bhst", _get(ks, j), _get(qs, i))
        weights = jnp.exp(_masked(scores, visible.mT, axis=3) - _get(log_totals, i)[:, :, None])
        d_weights = _product("bhsd,bhtd->bhst", _get(vs, j), _get(d_outs, i))
        d_scores = (weights * (d_weights - _get(expected, i).mT)).astype(qs.dtype)
        added = (
            _product("bhds,bhst->bhdt", _get(turned_ks, j), d_scores),
            _product("bhst,bhtd->bhsd", d_scores, _get(qs, i)),
            _product("bhst,bhtd->bhsd", weights.astype(vs.dtype), _get(d_outs, i)),
        )
        sums = zip(carry, (i, j, j), added, strict=True)
        return tuple(_put(x, at, _get(x, at) + block) for x, at, block in sums)

    start = tuple(jnp.zeros(x.shape, jnp.float32) for x in (qs.mT, ks, vs))
    dq, dk, dv = _over_tiles(visit, start, spans, tiling)
    return (
        tiling.join_queries((dq.mT * scale).astype(q.dtype)),
        tiling.join_keys((dk * scale).astype(k.dtype)),
        tiling.join_keys(dv.astype(v.dtype)),
        None,
    )


in_tiles.defvjp(_forward, _backward)


def _masked(scores: jax.Array, visible: jax.Array, axis: int) -> jax.Array:
    """Along `axis`, the queries come once for each head of a group."""
    shape = *scores.shape[:axis], -1, visible.shape[axis - 1], *scores.shape[axis + 1 :]
    visible = jnp.expand_dims(visible, (1, axis))
    return jnp.where(visible, scores.reshape(shape), -jnp.inf).reshape(scores.shape)


def _over_tiles(
    visit: Callable[[Any, _Tile], Any], carry: Any, spans: KeySpans, tiling: Tiling
) -> Any:
    """Calls `carry = visit(carry, tile)` for the tiles that matter."""
    first, end = tiling.split_spans(spans)
    numbers, count = tiling.schedule(first, end)

    def step(turn: jax.Array, carry: Any) -> Any:
        # The spare turns of a burst repeat the last tile, with nothing visible.
        i, j, queries = tiling.locate(_get(numbers, jnp.clip(count - 1, 0, turn)))
        visible = is_visible(_get(first, j), _get(end, j) * (turn < count), queries)
        return visit(carry, _Tile(i, j, visible))

    def burst(number: jax.Array | int, carry: Any) -> Any:
        return jax.lax.fori_loop(0, size, lambda at, x: step(number * size + at, x), carry)

    size = tiling.burst
    if size == 1:
        return jax.lax.fori_loop(0, count, step, carry)
    if size >= tiling.most_tiles:
        return burst(0, carry)
    return jax.lax.fori_loop(0, (count + size - 1) // size, burst, carry)


def _get(blocks: jax.Array, at: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(blocks, at, keepdims=False, allow_negative_indices=False)


def _put(blocks: jax.Array, at: jax.Array, block: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, block, at, 0, allow_negative_indices=False)
