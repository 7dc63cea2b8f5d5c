"""Attention a tile of scores at a time, in plain XLA.

The forward pass keeps a running maximum and sum for each query. The backward pass computes each
tile again from the log-sum-exp, as in FlashAttention (Dao et al., 2022). Both visit only the tiles
in which some query sees some key.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxrl.kernels.attention.mask import KeySpans, is_visible
from jaxrl.kernels.attention.tiling import Tiling

# Finite, so that a query that has seen nothing yet gives no NaN.
_LOWEST = -1e30
_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def attend(q: jax.Array, k: jax.Array, v: jax.Array, spans: KeySpans, tiling: Tiling) -> jax.Array:
    """See `dispatch.attention`."""
    return _forward(q, k, v, spans, tiling)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: KeySpans, tiling: Tiling
) -> tuple[jax.Array, Any]:
    qs, ks, vs = tiling.split_queries(q, k.shape[1]), tiling.split_keys(k), tiling.split_keys(v)

    def visit(carry: Any, i: jax.Array, j: jax.Array, bias: jax.Array) -> Any:
        highest, total, mixed = (_get(x, i) for x in carry)
        scores = _scores(_get(qs, i), _get(ks, j), bias)
        peak = jnp.maximum(highest, scores.max(-1))
        weights, kept = jnp.exp(scores - peak[..., None]), jnp.exp(highest - peak)
        added = _product("bhts,bhsd->bhtd", weights.astype(v.dtype), _get(vs, j))
        new = peak, kept * total + weights.sum(-1), kept[..., None] * mixed + added
        return tuple(_put(x, i, block) for x, block in zip(carry, new, strict=True))

    zeros = jnp.zeros(qs.shape[:-1], jnp.float32)
    start = zeros + _LOWEST, zeros, jnp.zeros(qs.shape, jnp.float32)
    highest, total, mixed = _over_tiles(visit, start, spans, tiling)
    total = jnp.where(total == 0, 1, total)
    out = tiling.join_queries((mixed / total[..., None]).astype(q.dtype))
    out, log_total = (checkpoint_name(x, "attention") for x in (out, highest + jnp.log(total)))
    return out, (q, k, v, spans, out, log_total)


def _backward(tiling: Tiling, residuals: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, spans, out, log_total = residuals
    expected = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
    qs, d_outs, expected = (tiling.split_queries(x, k.shape[1]) for x in (q, d_out, expected))
    ks, vs = tiling.split_keys(k), tiling.split_keys(v)

    def visit(carry: Any, i: jax.Array, j: jax.Array, bias: jax.Array) -> Any:
        q, k, d_out = _get(qs, i), _get(ks, j), _get(d_outs, i)
        weights = jnp.exp(_scores(q, k, bias) - _get(log_total, i)[..., None])
        d_weights = _product("bhtd,bhsd->bhts", d_out, _get(vs, j))
        d_scores = (weights * (d_weights - _get(expected, i))).astype(q.dtype)
        added = (
            _product("bhts,bhsd->bhtd", d_scores, k),
            _product("bhts,bhtd->bhsd", d_scores, q),
            _product("bhts,bhtd->bhsd", weights.astype(v.dtype), d_out),
        )
        sums = zip(carry, (i, j, j), added, strict=True)
        return tuple(_put(x, at, _get(x, at) + block) for x, at, block in sums)

    start = tuple(jnp.zeros(x.shape, jnp.float32) for x in (qs, ks, vs))
    dq, dk, dv = _over_tiles(visit, start, spans, tiling)
    scale = q.shape[-1] ** -0.5
    return (
        tiling.join_queries((dq * scale).astype(q.dtype)),
        tiling.join_keys((dk * scale).astype(k.dtype)),
        tiling.join_keys(dv.astype(v.dtype)),
        None,
    )


attend.defvjp(_forward, _backward)


def _scores(q: jax.Array, k: jax.Array, bias: jax.Array) -> jax.Array:
    scores = _product("bhtd,bhsd->bhts", q, k) * q.shape[-1] ** -0.5
    grouped = scores.reshape(*scores.shape[:2], -1, *bias.shape[1:])
    return (grouped + bias[:, None, None]).reshape(scores.shape)


def _over_tiles(visit: Callable[..., Any], carry: Any, spans: KeySpans, tiling: Tiling) -> Any:
    """Calls `visit(carry, block of queries, block of keys, bias)` for the tiles that matter."""
    first, end = tiling.split_spans(spans)
    query_blocks, key_blocks, count = tiling.schedule(first, end)

    def step(at: jax.Array, carry: Any) -> Any:
        i, j = _get(query_blocks, at), _get(key_blocks, at)
        queries = jax.lax.rem(i, jnp.int32(tiling.query_blocks)) * tiling.queries
        queries += jnp.arange(tiling.queries, dtype=jnp.int32)
        visible = is_visible(_get(first, j), _get(end, j), queries) & (at < count)
        return visit(carry, i, j, jnp.where(visible, jnp.float32(0), -jnp.inf))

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
