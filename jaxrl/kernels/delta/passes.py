"""The delta rule over all chunks: three loops forward, and three backward."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxrl.kernels.delta import chunk as maths
from jaxrl.kernels.delta.backend import Backend, Strip, Tiles, columns
from jaxrl.kernels.delta.chunk import Chunk, Mixing, Retrace, Trace

PAIRS = "delta_rule_pairs"
"""The name of P and X for `jax.checkpoint`: they are small, and dear to compute again."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_chunks(
    backend: Backend, chunks: Chunk, v: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The outputs, and the final state."""
    return _forward(backend, chunks, v, state, keep=False)[0]


def _pair(ops: Backend, chunk: Chunk, keys: Strip) -> tuple[Tiles, Tiles]:
    chunk = columns(chunk, keys)
    faded = maths.fade(ops, chunk)
    return maths.pair(ops, chunk), faded


def _invert(ops: Backend, tiles: Tiles) -> tuple[jax.Array, jax.Array]:
    beta, scores, overlaps = tiles
    return ops.operand(scores), ops.operand(maths.invert_unit_lower(ops, beta * overlaps))


def _advance(
    ops: Backend, keep: bool, state: jax.Array, mixing: Mixing, v: jax.Array
) -> tuple[jax.Array, Tiles]:
    state, o, trace = maths.advance(ops, state, mixing, v)
    return state, (o, trace if keep else None)


def _forward(
    backend: Backend, chunks: Chunk, v: jax.Array, state: jax.Array, keep: bool = True
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    pairs, faded = backend.map_strips(_pair, chunks, chunks.k.shape[-1])
    scores, inverse = backend.map(functools.partial(_invert, backend), (chunks.beta, *pairs))
    scores, inverse = (checkpoint_name(x, PAIRS) for x in (scores, inverse))
    mixings = Mixing(faded=faded, beta=chunks.beta, scores=scores, inverse=inverse)
    state, (o, traces) = backend.scan(functools.partial(_advance, backend, keep), state, mixings, v)
    return (o, state), (chunks, v, mixings, traces)


def _value_gradients(ops: Backend, tiles: Tiles, values: Strip) -> tuple[Tiles, Tiles]:
    return maths.through_writes(ops, *columns(tiles, values))


def _key_gradients(ops: Backend, tiles: Tiles, keys: Strip) -> tuple[Tiles, Tiles]:
    chunk, by_o, trace, retrace, by_pairs = tiles

    def through_states(values: Strip) -> Tiles:
        return maths.through_states(
            ops,
            by_o[:, values],
            Trace(state=trace.state[keys, values], writes=trace.writes[:, values]),
            Retrace(
                by_next_state=retrace.by_next_state[keys, values],
                by_errors=retrace.by_errors[:, values],
            ),
        )

    by_faded = ops.total(through_states, by_o.shape[1])
    by = maths.through_keys(ops, columns(chunk, keys), by_faded, *(x[...] for x in by_pairs))
    summed = ("beta", "log") if chunk.decay.log.shape[1] == 1 else ("beta",)
    return {name: by.pop(name) for name in summed}, by


def _backward(
    backend: Backend, kept: Any, cotangents: tuple[jax.Array, jax.Array]
) -> tuple[Chunk, jax.Array, jax.Array]:
    (chunks, v, mixings, traces), (by_o, by_state) = kept, cotangents
    by_state, retraces = backend.scan(
        functools.partial(maths.retreat, backend), by_state, mixings, by_o, reverse=True
    )
    (*by_pairs, by_beta), by_v = backend.map_strips(
        _value_gradients, (chunks.beta, v, by_o, traces.writes, retraces.by_errors), v.shape[-1]
    )
    sums, strips = backend.map_strips(
        _key_gradients, (chunks, by_o, traces, retraces, by_pairs), chunks.k.shape[-1]
    )
    by = sums | strips
    decay = chunks.decay.replace(log=by["log"], resets=jnp.zeros_like(chunks.decay.resets))
    by_chunks = Chunk(q=by["q"], k=by["k"], w=by["w"], beta=by_beta + by["beta"], decay=decay)
    return by_chunks, by_v, by_state


run_chunks.defvjp(_forward, _backward)
