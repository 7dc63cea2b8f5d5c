"""The rules as they are defined, one token at a time."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.kernels.delta.preconditioner import Squash
from jaxrl.kernels.delta.sequences import Outcome, Sequences


def run(inputs: Sequences) -> Outcome:
    """Gradients are JAX's own, so they keep the state of every token."""
    q, k = inputs.normalized(inputs.q, inputs.k)
    w, curvature = k, None
    if given := inputs.preconditioning:
        kept = _kept(given.g, inputs.starts)
        curvature, w = _along_time(
            lambda a, token: _precondition(given.squash, a, *token),
            given.curvature,
            (k, given.gain, kept),
        )
    q, k, w = map(inputs.to_value_heads, (q, k, w))
    g = jnp.zeros_like(inputs.beta) if inputs.g is None else inputs.g
    tokens = q, k, w, inputs.v, inputs.beta, _kept(g, inputs.starts)
    state, o = _along_time(_write_and_read, inputs.state, tokens)
    return o, state, curvature


def _kept(g: jax.Array, starts: jax.Array | None) -> jax.Array:
    return jnp.exp(g) if starts is None else jnp.where(starts, 0, jnp.exp(g))


def _along_time(step: Any, state: jax.Array, tokens: Any) -> tuple[jax.Array, jax.Array]:
    tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), tokens)
    state, outputs = jax.lax.scan(step, state, tokens, unroll=len(tokens[0]) == 1)
    return state, outputs.swapaxes(0, 1)


def _precondition(
    squash: Squash, curvature: jax.Array, k: jax.Array, gain: jax.Array, kept: jax.Array
) -> tuple[jax.Array, jax.Array]:
    curvature = kept * curvature + gain * k * k
    return curvature, squash.multiplier(squash.offset(curvature)) * k


def _write_and_read(state: jax.Array, token: Any) -> tuple[jax.Array, jax.Array]:
    q, k, w, v, beta, kept = token
    state = kept[..., None] * state
    error = v.astype(state.dtype) - _read(state, k)
    state += w[..., None] * (beta * error)[..., None, :]
    return state, _read(state, q).astype(v.dtype)


def _read(state: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.einsum("bhkv,bhk->bhv", state, key, precision="highest")
