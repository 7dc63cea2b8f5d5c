"""The `xla` form on a CPU: one loop over spans of tokens, each finished while it is in cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.kernels.delta import cpu_chunk, lanes
from jaxrl.kernels.delta.sequences import Outcome, Sequences

_FEWEST_LANES = 8
_LARGEST_LANE_HEAD = 32
_LONGEST_LANE_SPAN = 256


@functools.partial(jax.jit, static_argnums=1)
def run(inputs: Sequences, chunk_size: int | None) -> Outcome:
    """Without a chunk size, it takes whatever is fastest for the shape."""
    batch, length, heads, value_size = inputs.v.shape
    key_size = inputs.k.shape[3]
    fills_lanes = max(key_size, value_size) <= _LARGEST_LANE_HEAD and batch * heads >= _FEWEST_LANES
    if fills_lanes and not chunk_size:
        count = -(-length // _LONGEST_LANE_SPAN)
        return _in_spans(lanes.run, inputs, -(-length // count))
    size = chunk_size or (16 if inputs.decays_by_channel or min(key_size, length) <= 16 else 32)
    return _in_spans(cpu_chunk.run, inputs, size)


def _in_spans(run: Callable[[Sequences], Outcome], inputs: Sequences, size: int) -> Outcome:
    """Padded tokens are zero, so they neither write nor decay."""
    (batch, length), given = inputs.q.shape[:2], inputs.preconditioning
    count = -(-length // size)
    if length == size:
        return run(inputs)

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, 0), (0, count * size - length), (0, 0), (0, 0)))
        return x.reshape(batch, count, size, *x.shape[2:]).swapaxes(0, 1)

    def step(states: Any, span: Any) -> tuple[Any, jax.Array]:
        more = given and given.replace(curvature=states[1], **span[1])
        o, *states = run(inputs.replace(state=states[0], preconditioning=more, **span[0]))
        return states, o

    tokens = {name: getattr(inputs, name) for name in ("q", "k", "v", "beta", "g", "starts")}
    spans = jax.tree.map(cut, (tokens, given and {"g": given.g, "gain": given.gain}))
    first: list[Any] = [inputs.state, given and given.curvature]
    (state, curvature), o = jax.lax.scan(step, first, spans)
    return o.swapaxes(0, 1).reshape(batch, -1, *o.shape[3:])[:, :length], state, curvature
