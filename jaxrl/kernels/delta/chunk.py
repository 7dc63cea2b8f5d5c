"""The delta rule on one chunk of C tokens, forward and backward, for any backend.

With F, Z and D from `Decay`, the incoming state S, and * for an elementwise product:

    P[i,j] = Σ_d Q[i,d] W[j,d] D[i,j,d]  (i ≥ j)      X = (I + diag(β) R)⁻¹
    R[i,j] = Σ_d K[i,d] W[j,d] D[i,j,d]  (i > j)      N = X diag(β) (V - (K*F) S)
    O = (Q*F) S + P N                                 S' = diag(F[-1]) S + (W*Z)ᵀ N

`by_x` is the loss's derivative by x. The functions are small, so that a kernel can run one on a
strip of the key or value channels.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Record
from jaxrl.kernels.delta.backend import Backend, add_to_last_row, grid
from jaxrl.kernels.delta.decay import Decay, across_middle


class Chunk(Record):
    """All inputs but the values. It reads with the keys `k`, and writes with `w`."""

    q: jax.Array
    k: jax.Array
    w: jax.Array
    beta: jax.Array
    decay: Decay


class Faded(Record):
    """Q*F, K*F, W*Z and the row F[-1]."""

    q: jax.Array
    k: jax.Array
    w: jax.Array
    kept: jax.Array


class Mixing(Record):
    """All that the sequential passes read. It needs no state, so all chunks make theirs at once."""

    faded: Faded
    beta: jax.Array
    scores: jax.Array
    """P."""
    inverse: jax.Array
    """X."""


class Trace(Record):
    """What the forward pass keeps of a chunk: S and N."""

    state: jax.Array
    writes: jax.Array


class Retrace(Record):
    """What the backward pass keeps: the cotangents of S' and of diag(β) (V - (K*F) S)."""

    by_next_state: jax.Array
    by_errors: jax.Array


def fade(ops: Backend, chunk: Chunk) -> Faded:
    """The queries and keys as the incoming and outgoing states meet them."""
    kept = chunk.decay.from_start()
    return Faded(
        q=ops.operand(chunk.q * kept),
        k=ops.operand(chunk.k * kept),
        w=ops.operand(chunk.w * chunk.decay.to_end(ops)),
        kept=jnp.broadcast_to(ops.last_row(kept), (1, chunk.k.shape[1])),
    )


def pair(ops: Backend, chunk: Chunk) -> tuple[jax.Array, jax.Array]:
    """P, and R with a diagonal that nothing reads. Both are sums over the key channels."""

    def add(sums: Any, mask: Any, scale: Any) -> Any:
        written = (chunk.w * scale).T
        scores = sums[0] + mask * ops.dot(chunk.q * scale, written)
        return scores, sums[1] + mask * ops.dot(chunk.k * scale, written)

    zeros = jnp.zeros((len(chunk.q),) * 2, chunk.beta.dtype)
    scores, overlaps = chunk.decay.over_factors(ops, add, (zeros, zeros))
    between = chunk.decay.between(ops)
    return between * scores, between * overlaps


def invert_unit_lower(ops: Backend, lower: jax.Array) -> jax.Array:
    """(I + L)⁻¹ for the part L of `lower` below its diagonal, by doubling the diagonal blocks.

    Series in the powers of L would be shorter, but lose every digit on near-parallel keys.
    """
    size = len(lower)

    def link(half: Any) -> jax.Array:
        return jnp.where(across_middle(size, half), lower, 0)

    def double(inverse: jax.Array, half: Any) -> jax.Array:
        return inverse - ops.exact_dot(ops.exact_dot(inverse, link(half)), inverse)

    of_pairs = jnp.equal(*grid(size)).astype(lower.dtype) - link(1)
    inverse: jax.Array = ops.over_halves(double, of_pairs, size, first=2)
    return inverse


def advance(
    ops: Backend, state: jax.Array, mixing: Mixing, v: jax.Array
) -> tuple[jax.Array, jax.Array, Trace]:
    """The next state, and the outputs."""
    faded = mixing.faded
    errors = v.astype(state.dtype) - ops.dot(faded.k, state)
    writes = ops.dot(mixing.inverse, mixing.beta * errors)
    o = ops.dot(faded.q, state) + ops.dot(mixing.scores, writes)
    next_state = ops.flip(faded.kept) * state + ops.dot(faded.w.T, writes)
    trace = Trace(state=ops.operand(state), writes=ops.operand(writes))
    return next_state, o.astype(v.dtype), trace


def retreat(
    ops: Backend, by_next_state: jax.Array, mixing: Mixing, by_o: jax.Array
) -> tuple[jax.Array, Retrace]:
    """The cotangent of the incoming state."""
    faded, by_o = mixing.faded, by_o.astype(by_next_state.dtype)
    by_writes = ops.dot(mixing.scores.T, by_o) + ops.dot(faded.w, by_next_state)
    by_errors = ops.dot(mixing.inverse.T, by_writes)
    by_state = ops.flip(faded.kept) * by_next_state + ops.dot(faded.q.T, by_o)
    by_state -= ops.dot(faded.k.T, mixing.beta * by_errors)
    retrace = Retrace(by_next_state=ops.operand(by_next_state), by_errors=ops.operand(by_errors))
    return by_state, retrace


def through_writes(
    ops: Backend,
    beta: jax.Array,
    v: jax.Array,
    by_o: jax.Array,
    writes: jax.Array,
    by_errors: jax.Array,
) -> tuple[tuple[jax.Array, jax.Array, jax.Array], jax.Array]:
    """The cotangents of P and diag(β) R, and part of β's, as sums over the values; then V's."""
    by_o, by_errors = by_o.astype(beta.dtype), by_errors.astype(beta.dtype)
    i, j = grid(len(v))
    by_overlaps = jnp.where(i > j, -ops.dot(by_errors, writes.T), 0)
    by_beta = (by_errors * v).sum(1, keepdims=True)
    return (ops.dot(by_o, writes.T), by_overlaps, by_beta), (beta * by_errors).astype(v.dtype)


def through_states(ops: Backend, by_o: jax.Array, trace: Trace, retrace: Retrace) -> Faded:
    """The cotangents of `fade`'s results, as sums over the values. That of k lacks its factor β."""
    by_q = ops.dot(by_o.astype(trace.state.dtype), trace.state.T)
    by_kept = trace.state.astype(by_q.dtype) * retrace.by_next_state
    return Faded(
        q=by_q,
        k=-ops.dot(retrace.by_errors, trace.state.T),
        w=ops.dot(trace.writes, retrace.by_next_state.T),
        kept=ops.flip(by_kept.sum(1, keepdims=True)),
    )


def through_keys(
    ops: Backend, chunk: Chunk, by_faded: Faded, by_scores: jax.Array, by_overlaps: jax.Array
) -> dict[str, jax.Array]:
    """The cotangents of q, k, w and G, and the rest of β's, which is a sum over the keys."""
    q, k, w, beta, decay = chunk.q, chunk.k, chunk.w, chunk.beta, chunk.decay
    kept = decay.from_start()
    by_w = decay.to_end(ops) * by_faded.w
    by_last_log = ops.last_row(kept) * by_faded.kept + (w * by_w).sum(0, keepdims=True)
    between = decay.between(ops)
    by_scores, by_overlaps = ops.operand(between * by_scores), ops.operand(between * by_overlaps)

    def to_reads(sums: Any, mask: Any, scale: Any) -> Any:
        by_q = sums[0] + scale * ops.dot(mask * by_scores, w * scale)
        return by_q, sums[1] + scale * ops.dot(mask * by_overlaps, w * scale)

    def to_writes(by_w: jax.Array, mask: Any, scale: Any) -> Any:
        by_w += scale * ops.dot((mask * by_scores).T, q * scale)
        return by_w + scale * ops.dot((mask * by_overlaps).T, beta * k * scale)

    # One loop for both would not fit in a GPU's registers.
    by_w = decay.over_factors(ops, to_writes, by_w)
    by_q, by_k = decay.over_factors(ops, to_reads, (kept * by_faded.q, kept * by_faded.k))
    by_beta = (k * by_k).sum(1, keepdims=True)
    by_k *= beta
    by_log = add_to_last_row(q * by_q + k * by_k - w * by_w, by_last_log)
    if decay.log.shape[1] == 1:
        by_log = by_log.sum(1, keepdims=True)
    by_q, by_k, by_w = (x.astype(k.dtype) for x in (by_q, by_k, by_w))
    return {"q": by_q, "k": by_k, "w": by_w, "beta": by_beta, "log": by_log}
