"""Cuts sequences into the tiles that a backend loops over, and joins the results."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxrl.kernels.delta.backend import Backend
from jaxrl.kernels.delta.chunk import Chunk
from jaxrl.kernels.delta.decay import Decay
from jaxrl.kernels.delta.passes import run_chunks
from jaxrl.kernels.delta.preconditioner import Keys, write_keys
from jaxrl.kernels.delta.sequences import Outcome, Sequences


def run(inputs: Sequences, backend: Backend, chunk_size: int) -> Outcome:
    """Padded tokens and channels are zero, so they neither write nor decay."""
    batch, length, heads, key_size = inputs.k.shape
    value_heads, value_size = inputs.v.shape[2:]
    key_width, value_width = backend.padded(key_size), backend.padded(value_size)
    tiling = _Tiling(batch, length, chunk_size)

    q, k = (tiling.cut(_pad(x, -1, key_width)) for x in (inputs.q, inputs.k))
    q, k = map(backend.operand, inputs.normalized(q, k))
    w, curvature = k, None
    if given := inputs.preconditioning:
        keys = Keys(k=k, gain=tiling.cut(given.gain), decay=tiling.decay(inputs, given.g, heads))
        centers = jnp.tile(given.squash.center[:, None], (len(k), batch, 1, key_width))
        curvature = _pad(given.curvature, -1, key_width).reshape(batch * heads, 1, key_width)
        w, curvature = write_keys(backend, keys, given.squash.replace(center=centers), curvature)
        curvature = curvature.reshape(batch, heads, key_width)[..., :key_size]

    g = inputs.g
    if g is not None and inputs.decays_by_channel:
        g = _pad(g, -1, key_width)
    # Large terms cancel in the decay's gradient, if products and sums see the same q, k and w.
    q, k, w = (inputs.to_value_heads(backend.rounded(x), axis=1) for x in (q, k, w))
    chunks = Chunk(
        q=q, k=k, w=w, beta=tiling.cut(inputs.beta), decay=tiling.decay(inputs, g, value_heads)
    )
    v = tiling.cut(_pad(inputs.v, -1, value_width))
    state = _pad(_pad(inputs.state, -1, value_width), -2, key_width)
    o, final = run_chunks(backend, chunks, v, state.reshape(batch * value_heads, *state.shape[2:]))
    final = final.reshape(state.shape)[..., :key_size, :value_size]
    return tiling.join(o)[..., :value_size], final, curvature


@dataclasses.dataclass(frozen=True)
class _Tiling:
    batch: int
    length: int
    chunk_size: int

    def cut(self, x: jax.Array) -> jax.Array:
        """[B, T, H, D] to [chunk, B × H, C, D]."""
        count, width = -(-self.length // self.chunk_size), x.shape[-1]
        x = _pad(x, 1, count * self.chunk_size)
        x = x.reshape(self.batch, count, self.chunk_size, -1, width).transpose(1, 0, 3, 2, 4)
        return x.reshape(count, -1, self.chunk_size, width)

    def join(self, tiles: jax.Array) -> jax.Array:
        """Undoes `cut`."""
        count, _, size, width = tiles.shape
        x = tiles.reshape(count, self.batch, -1, size, width).transpose(1, 0, 3, 2, 4)
        return x.reshape(self.batch, count * size, -1, width)[:, : self.length]

    def decay(self, inputs: Sequences, g: jax.Array | None, heads: int) -> Decay:
        """The running sums of each chunk. Those that are absent are zeros, which XLA folds away."""
        shape, dtype = (self.batch, self.length, heads, 1), inputs.beta.dtype
        log = resets = self.cut(jnp.zeros(shape, dtype))
        if g is not None:
            log = self.cut(inputs.summable(g)).cumsum(2)
        if inputs.starts is not None:
            resets = self.cut(jnp.broadcast_to(inputs.starts.astype(dtype), shape)).cumsum(2)
        return Decay(log=log, resets=resets)


def _pad(x: jax.Array, axis: int, size: int) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, size - x.shape[axis]
    return x if size == x.shape[axis] else jnp.pad(x, widths)
