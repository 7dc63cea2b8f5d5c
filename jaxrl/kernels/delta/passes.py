"""The delta rule over all chunks: two loops forward, and two backward."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.kernels.delta.backend import Backend, Tiles
from jaxrl.kernels.delta.chunk import Chunk, advance, gradients, mix, retreat


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_chunks(
    backend: Backend, chunks: Chunk, v: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The outputs, and the final state."""
    return _forward(backend, chunks, v, state, keep=False)[0]


def _forward(
    backend: Backend, chunks: Chunk, v: jax.Array, state: jax.Array, keep: bool = True
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    def step(state: jax.Array, tiles: Tiles, v: jax.Array) -> tuple[jax.Array, Tiles]:
        state, o, trace = advance(backend, state, tiles[0], tiles[1], v)
        return state, (o, trace if keep else None)

    mixings = backend.map(functools.partial(mix, backend), chunks)
    state, (o, traces) = backend.scan(step, state, (chunks, mixings), v)
    return (o, state), (chunks, v, mixings, traces)


def _backward(
    backend: Backend, kept: Any, cotangents: tuple[jax.Array, jax.Array]
) -> tuple[Chunk, jax.Array, jax.Array]:
    def step(by_state: jax.Array, tiles: Tiles, by_o: jax.Array) -> tuple[jax.Array, Tiles]:
        return retreat(backend, by_state, tiles[0], tiles[1], by_o)

    (chunks, v, mixings, traces), (by_o, by_state) = kept, cotangents
    by_state, retraces = backend.scan(step, by_state, (chunks, mixings), by_o, reverse=True)
    by = backend.map(lambda tiles: gradients(backend, *tiles), (chunks, v, by_o, traces, retraces))
    decay = chunks.decay.replace(log=by["log"], resets=jnp.zeros_like(chunks.decay.resets))
    return Chunk(q=by["q"], k=by["k"], w=by["w"], beta=by["beta"], decay=decay), by["v"], by_state


run_chunks.defvjp(_forward, _backward)
