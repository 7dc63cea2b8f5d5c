"""Small heads on a CPU: token by token, with one head of one sequence in each vector lane.

A product of tiny matrices costs a CPU more in its call than in its arithmetic. Here every array
has the layout [token, channel, B × H] and a state is [K, V, B × H], so that all loops vectorise.
The backward pass keeps no state of a token: it makes them again from the errors.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.kernels.delta.preconditioner import Squash
from jaxrl.kernels.delta.sequences import Outcome, Sequences


def run(inputs: Sequences) -> Outcome:
    """The decays' gradient is a running sum over all the tokens, so they should not be many."""
    batch, length, heads, key_size = inputs.k.shape

    def gates(g: jax.Array | None, like: jax.Array) -> tuple[jax.Array, jax.Array]:
        starts = jnp.broadcast_to(False if inputs.starts is None else inputs.starts, like.shape)
        g = jnp.zeros_like(like) if g is None else inputs.summable(g)
        return _to_lanes(g), _to_lanes(1 - starts.astype(g.dtype))

    q, k = inputs.normalized(_to_lanes(inputs.q), _to_lanes(inputs.k), axis=1)
    w, curvature = k, None
    if given := inputs.preconditioning:
        g, continues = gates(given.g, given.gain)
        gain, first = _to_lanes(given.gain), given.curvature.reshape(-1, key_size).T
        squash = given.squash.replace(center=jnp.tile(given.squash.center[:, 0], batch))
        w, curvature = _write_keys(squash, first, k, gain, jnp.exp(g) * continues)
        curvature = curvature.T.reshape(batch, heads, key_size)

    q, k, w = (inputs.to_value_heads(x, axis=2) for x in (q, k, w))
    v, beta = _to_lanes(inputs.v.astype(q.dtype)), _to_lanes(inputs.beta)
    state = inputs.state.reshape(-1, *inputs.state.shape[2:]).transpose(1, 2, 0)
    o, state = _rule(state, q, k, w, v, beta, *gates(inputs.g, inputs.beta))
    o = o.reshape(length, o.shape[1], batch, -1).transpose(2, 0, 3, 1).astype(inputs.v.dtype)
    return o, state.transpose(2, 0, 1).reshape(inputs.state.shape), curvature


def _to_lanes(x: jax.Array) -> jax.Array:
    """[B, T, H, D] to [T, D, B × H]."""
    return x.transpose(1, 3, 0, 2).reshape(x.shape[1], x.shape[3], -1)


def _accumulate(
    first: jax.Array, kept: jax.Array, added: jax.Array, reverse: bool = False
) -> tuple[jax.Array, jax.Array]:
    """x ← kept x + added: the last x, and that of each token."""

    def step(x: jax.Array, token: Any) -> tuple[jax.Array, jax.Array]:
        x = token[0] * x + token[1]
        return x, x

    return jax.lax.scan(step, first, (kept, added), reverse=reverse)


def _sum(x: jax.Array, axis: int) -> jax.Array:
    """Rounding to all the bits changes nothing, but keeps the sum from YNNPACK's slower code."""
    bits = jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant
    total: jax.Array = jax.lax.reduce(
        x, np.zeros((), x.dtype), lambda a, b: jax.lax.reduce_precision(a + b, *bits), (axis,)
    )
    return total


@jax.custom_vjp
def _write_keys(squash: Squash, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    """w and the last A, from the arguments of `_precondition`."""
    return _precondition(squash, *arrays)[0]


def _precondition(squash: Squash, *arrays: jax.Array) -> tuple[tuple[jax.Array, jax.Array], Any]:
    first, k, gain, kept = arrays
    last, curvatures = _accumulate(first, kept, gain * k * k)
    offsets = squash.offset(curvatures)
    multipliers = squash.multiplier(offsets)
    return (multipliers * k, last), (squash, first, k, gain, kept, curvatures, offsets, multipliers)


def _through_preconditioner(saved: Any, cotangents: tuple[jax.Array, jax.Array]) -> tuple[Any, ...]:
    squash, first, k, gain, kept, curvatures, offsets, multipliers = saved
    by_w, by_last = cotangents

    def retreat(later: Any, token: Any) -> tuple[Any, Any]:
        by_curvature, by_center = later
        k, gain, kept, before, curvature, offset, multiplier, by_w = token
        by_offset = squash.slope(offset) * multiplier * k * by_w
        by_curvature += by_offset / (curvature + squash.eps)
        by_k = multiplier * by_w + 2 * gain * k * by_curvature
        by_gates = (_sum(by_curvature * x, 0)[None] for x in (k * k, before))
        return (kept * by_curvature, by_center - by_offset), (by_k, *by_gates)

    before = jnp.concatenate([first[None], curvatures[:-1]])
    tokens = k, gain, kept, before, curvatures, offsets, multipliers, by_w
    end = by_last, jnp.zeros_like(by_last)
    (by_first, by_center), by_tokens = jax.lax.scan(retreat, end, tokens, reverse=True)
    return squash.replace(center=_sum(by_center, 0)), by_first, *by_tokens


_write_keys.defvjp(_precondition, _through_preconditioner)


@jax.custom_vjp
def _rule(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The outputs and the final state, from the arguments of `_forward`."""
    return _forward(*arrays)[0]


def _forward(*arrays: jax.Array) -> tuple[tuple[jax.Array, jax.Array], Any]:
    first, q, k, w, v, beta, g, continues = arrays
    kept = jnp.exp(g) * continues

    def step(state: jax.Array, token: Any) -> tuple[jax.Array, Any]:
        q, faded_k, w, v, beta, kept = token
        error = v - _sum(state * faded_k[:, None], 0)
        state = kept[:, None] * state + w[:, None] * (beta * error)
        return state, (_sum(state * q[:, None], 0), error)

    last, (o, errors) = jax.lax.scan(step, first, (q, kept * k, w, v, beta, kept))
    return (o, last), (first, last, q, k, w, errors, beta, kept, continues)


def _backward(saved: Any, cotangents: tuple[jax.Array, jax.Array]) -> tuple[Any, ...]:
    """`by_x` is the loss's derivative by x. A token writes w ⊗ (β × its error)."""
    (first, last, q, k, w, errors, beta, kept, continues), (by_o, by_last) = saved, cotangents
    writes = beta * errors

    def before_token(by_state: jax.Array, k: jax.Array, by_v: jax.Array, kept: jax.Array) -> Any:
        return kept[:, None] * (by_state - k[:, None] * by_v)

    def retreat(later: Any, token: Any) -> tuple[Any, Any]:
        """It finishes the later token first, which makes one pass over the state out of two."""
        q, k, w, write, beta, kept, by_o = token
        by_state = before_token(*later) + q[:, None] * by_o
        by_write, by_w = _sum(by_state * w[:, None], 0), _sum(by_state * write, 1)
        return (by_state, k, beta * by_write, kept), (by_write, by_w)

    def replay(state: jax.Array, token: Any) -> tuple[jax.Array, Any]:
        w, write, kept, by_o, by_v = token
        state = kept[:, None] * state + w[:, None] * write
        return state, (_sum(state * by_o, 1), _sum(state * by_v, 1))

    tokens = q, k, w, writes, beta, kept, by_o
    end = by_last, jnp.zeros_like(k[0]), jnp.zeros_like(by_o[0]), jnp.ones_like(kept[0])
    start, (by_writes, by_w) = jax.lax.scan(retreat, end, tokens, reverse=True)
    by_v = beta * by_writes
    _, (by_q, read) = jax.lax.scan(replay, first, (w, writes, kept, by_o, by_v))
    by_beta = _sum(by_writes * errors, 1)[:, None]
    by_k = w * (beta * beta * by_beta) - read  # A key reads the state without its own write.

    by_log, by_last_log = q * by_q + k * by_k - w * by_w, _sum(last * by_last, 1)
    if kept.shape[1] == 1:
        by_log, by_last_log = _sum(by_log, 1)[:, None], _sum(by_last_log, 0)[None]
    goes_on = jnp.concatenate([continues[1:], jnp.ones_like(continues[:1])])
    _, by_g = _accumulate(by_last_log, goes_on, by_log, reverse=True)
    return before_token(*start), by_q, by_k, by_w, by_v, by_beta, by_g, None


_rule.defvjp(_forward, _backward)
