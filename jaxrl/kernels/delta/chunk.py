"""The delta rule on one chunk of C tokens, forward and backward, for any backend.

With F, Z and D from `Decay`, the incoming state S, and * for an elementwise product:

    P[i,j] = Σ_d Q[i,d] W[j,d] D[i,j,d]  (i ≥ j)      X = (I + diag(β) R)⁻¹
    R[i,j] = Σ_d K[i,d] W[j,d] D[i,j,d]  (i > j)      N = X diag(β) (V - (K*F) S)
    O = (Q*F) S + P N                                 S' = diag(F[-1]) S + (W*Z)ᵀ N
"""

import jax
import jax.numpy as jnp

from jaxrl.core import Record
from jaxrl.kernels.delta.backend import Backend, add_to_last_row, grid
from jaxrl.kernels.delta.decay import Decay, across_middle, halves


class Chunk(Record):
    """All inputs but the values. It reads with the keys `k`, and writes with `w`."""

    q: jax.Array
    k: jax.Array
    w: jax.Array
    beta: jax.Array
    decay: Decay


class Mixing(Record):
    """P and X. They need no state, so all chunks can have theirs at once."""

    scores: jax.Array
    inverse: jax.Array


class Trace(Record):
    """What the forward pass keeps of a chunk: S and N."""

    state: jax.Array
    writes: jax.Array


class Retrace(Record):
    """What the backward pass keeps: the cotangents of S' and of diag(β) (V - (K*F) S)."""

    by_next_state: jax.Array
    by_errors: jax.Array


def invert_unit_lower(ops: Backend, lower: jax.Array) -> jax.Array:
    """(I + L)⁻¹ for the part L of `lower` below its diagonal, by doubling the diagonal blocks.

    Series in the powers of L would be shorter, but lose every digit on near-parallel keys.
    """
    size = len(lower)
    inverse = jnp.equal(*grid(size)).astype(lower.dtype)
    for half in halves(size):
        link = jnp.where(across_middle(size, half), lower, 0)
        inverse -= link if half == 1 else ops.exact_dot(ops.exact_dot(inverse, link), inverse)
    return inverse


def mix(ops: Backend, chunk: Chunk) -> Mixing:
    """How the chunk's tokens see and correct one another's writes."""
    scores = overlaps = jnp.zeros((len(chunk.q),) * 2, chunk.q.dtype)
    for mask, scale in chunk.decay.factors(ops):
        written = (chunk.w * scale).T
        scores += mask * ops.dot(chunk.q * scale, written)
        overlaps += mask * ops.dot(chunk.k * scale, written)
    return Mixing(scores=scores, inverse=invert_unit_lower(ops, chunk.beta * overlaps))


def advance(
    ops: Backend, state: jax.Array, chunk: Chunk, mixing: Mixing, v: jax.Array
) -> tuple[jax.Array, jax.Array, Trace]:
    """The next state, and the outputs."""
    kept = chunk.decay.from_start()
    errors = v.astype(state.dtype) - ops.dot(chunk.k * kept, state)
    writes = ops.dot(mixing.inverse, chunk.beta * errors)
    o = ops.dot(chunk.q * kept, state) + ops.dot(mixing.scores, writes)
    added = ops.dot((chunk.w * chunk.decay.to_end(ops)).T, writes)
    next_state = ops.flip(ops.last_row(kept)) * state + added
    return next_state, o.astype(v.dtype), Trace(state=state, writes=writes)


def retreat(
    ops: Backend, by_next_state: jax.Array, chunk: Chunk, mixing: Mixing, by_o: jax.Array
) -> tuple[jax.Array, Retrace]:
    """The cotangent of the incoming state. `by_x` is the loss's derivative by x."""
    kept, by_o = chunk.decay.from_start(), by_o.astype(by_next_state.dtype)
    by_writes = ops.dot(mixing.scores.T, by_o)
    by_writes += ops.dot(chunk.w * chunk.decay.to_end(ops), by_next_state)
    by_errors = ops.dot(mixing.inverse.T, by_writes)
    by_state = ops.flip(ops.last_row(kept)) * by_next_state + ops.dot((chunk.q * kept).T, by_o)
    by_state -= ops.dot((chunk.k * kept).T, chunk.beta * by_errors)
    return by_state, Retrace(by_next_state=by_next_state, by_errors=by_errors)


def gradients(
    ops: Backend, chunk: Chunk, v: jax.Array, by_o: jax.Array, trace: Trace, retrace: Retrace
) -> dict[str, jax.Array]:
    """The cotangents of a chunk's inputs, once those of its states are known."""
    q, k, w, beta, decay = chunk.q, chunk.k, chunk.w, chunk.beta, chunk.decay
    by_o, by_errors = by_o.astype(q.dtype), retrace.by_errors
    i, j = grid(len(q))
    kept = decay.from_start()

    # Through the states. `by_k` lacks its factor β until the end, and so gives β's cotangent too.
    by_q = kept * ops.dot(by_o, trace.state.T)
    by_k = -kept * ops.dot(by_errors, trace.state.T)
    by_w = decay.to_end(ops) * ops.dot(trace.writes, retrace.by_next_state.T)
    by_kept = ops.flip((trace.state * retrace.by_next_state).sum(1, keepdims=True))
    by_last_log = ops.last_row(kept) * by_kept + (w * by_w).sum(0, keepdims=True)

    # Through P and R.
    by_scores = ops.dot(by_o, trace.writes.T)
    by_overlaps = jnp.where(i > j, -ops.dot(by_errors, trace.writes.T), 0)
    for mask, scale in decay.factors(ops):
        by_q += scale * ops.dot(mask * by_scores, w * scale)
        by_k += scale * ops.dot(mask * by_overlaps, w * scale)
        by_w += scale * ops.dot((mask * by_scores).T, q * scale)
        by_w += scale * ops.dot((mask * by_overlaps * beta).T, k * scale)

    by_beta = (by_errors * v).sum(1, keepdims=True) + (k * by_k).sum(1, keepdims=True)
    by_k *= beta
    by_log = add_to_last_row(q * by_q + k * by_k - w * by_w, by_last_log)
    if decay.log.shape[1] == 1:
        by_log = by_log.sum(1, keepdims=True)
    by_v = (beta * by_errors).astype(v.dtype)
    return {"q": by_q, "k": by_k, "w": by_w, "v": by_v, "beta": by_beta, "log": by_log}
