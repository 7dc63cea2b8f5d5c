"""One chunk of every sequence on a CPU.

Its tiles are [B × H, C, D]. A further leading axis of one chunk would slow YNNPACK's sums tenfold.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.kernels.delta import passes
from jaxrl.kernels.delta.backend import Step, Tiles, add_to_last_row
from jaxrl.kernels.delta.chunk import Chunk
from jaxrl.kernels.delta.decay import Decay
from jaxrl.kernels.delta.preconditioner import Keys, Squash
from jaxrl.kernels.delta.sequences import Outcome, Sequences
from jaxrl.kernels.delta.xla import Xla


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OneChunk(Xla):
    def map(self, function: Callable[[Tiles], Tiles], tiles: Tiles) -> Tiles:
        return jax.vmap(function)(tiles)

    def scan(
        self, step: Step, state: jax.Array, tiles: Tiles, columns: Tiles, *, reverse: bool = False
    ) -> tuple[jax.Array, Tiles]:
        return jax.vmap(step)(state, tiles, columns)

    def to_middle(self, sums: jax.Array, half: Any) -> jax.Array:
        blocks = sums.reshape(-1, 2 * half, sums.shape[1])
        signs = np.repeat(np.array([[-1], [1]], sums.dtype), half, 0)
        return (signs * (blocks - blocks[:, half - 1 : half])).reshape(sums.shape)


_OPS = _OneChunk(half_precision=False)


@functools.partial(
    jax.checkpoint,
    prevent_cse=False,
    policy=jax.checkpoint_policies.save_only_these_names(passes.PAIRS),
)
def run(inputs: Sequences) -> Outcome:
    """The backward pass computes most of it again, which is faster than reading it from memory."""
    batch, _, _, key_size = inputs.k.shape
    q, k = inputs.normalized(_to_tiles(inputs.q), _to_tiles(inputs.k))
    w, curvature = k, None
    if given := inputs.preconditioning:
        keys = Keys(k=k, gain=_to_tiles(given.gain), decay=_decay(inputs, given.g, given.gain))
        squash = given.squash.replace(center=jnp.tile(given.squash.center, (batch, 1)))
        w, curvature = jax.vmap(_write_keys)(keys, squash, given.curvature.reshape(-1, key_size))
        curvature = curvature.reshape(given.curvature.shape)

    q, k, w = (inputs.to_value_heads(x, axis=0) for x in (q, k, w))
    decay = _decay(inputs, inputs.g, inputs.beta)
    chunks = Chunk(q=q, k=k, w=w, beta=_to_tiles(inputs.beta), decay=decay)
    state = inputs.state.reshape(-1, *inputs.state.shape[2:])
    o, state = passes.run_chunks(_OPS, chunks, _to_tiles(inputs.v), state)
    o = o.reshape(batch, -1, *o.shape[1:]).swapaxes(1, 2)
    return o, state.reshape(inputs.state.shape), curvature


def _to_tiles(x: jax.Array) -> jax.Array:
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3])


def _decay(inputs: Sequences, g: jax.Array | None, like: jax.Array) -> Decay:
    """Sums that are absent are zeros, which XLA folds away."""
    log = resets = _to_tiles(jnp.zeros_like(like))
    if g is not None:
        log = _running_sums(_to_tiles(inputs.summable(g)))
    if inputs.starts is not None:
        starts = jnp.broadcast_to(inputs.starts.astype(like.dtype), like.shape)
        resets = _running_sums(_to_tiles(starts))
    return Decay(log=log, resets=resets)


def _running_sums(tiles: jax.Array) -> jax.Array:
    """By a product, since XLA cannot vectorise the loops that read a `cumsum`."""
    ones = np.tri(tiles.shape[1], dtype=tiles.dtype)
    if tiles.shape[2] == 1:
        return _OPS.exact_dot(tiles[..., 0], jnp.asarray(ones.T))[..., None]
    return jnp.matmul(jnp.broadcast_to(ones, (len(tiles), *ones.shape)), tiles, precision="highest")


@jax.custom_vjp
def _write_keys(keys: Keys, squash: Squash, incoming: jax.Array) -> tuple[jax.Array, jax.Array]:
    """w and the last A of one head. Unlike a kernel, it has room to keep all that it computes."""
    return _forward(keys, squash, incoming)[0]


def _forward(
    keys: Keys, squash: Squash, incoming: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    between, kept = keys.decay.between(_OPS), keys.decay.from_start()
    curvatures = kept * incoming + _OPS.exact_dot(between, keys.gain * keys.k * keys.k)
    offsets = squash.offset(curvatures)
    multipliers = squash.multiplier(offsets)
    saved = keys, squash, between, kept[0], curvatures, offsets, multipliers
    return (multipliers * keys.k, curvatures[-1]), saved


def _backward(
    saved: Any, cotangents: tuple[jax.Array, jax.Array]
) -> tuple[Keys, Squash, jax.Array]:
    keys, squash, between, first_kept, curvatures, offsets, multipliers = saved
    by_w, by_last = cotangents
    by_k = multipliers * by_w
    by_offsets = squash.slope(offsets) * keys.k * by_k
    by_curvatures = add_to_last_row(by_offsets / (curvatures + squash.eps), by_last)
    by_added = _OPS.exact_dot(between.T, by_curvatures)
    by_gain = (by_added * keys.k * keys.k).sum(1, keepdims=True)
    by_log = (by_curvatures * curvatures).sum(1, keepdims=True) - keys.gain * by_gain
    by_keys = Keys(
        k=by_k + 2 * keys.gain * keys.k * by_added,
        gain=by_gain,
        decay=Decay(log=by_log, resets=jnp.zeros_like(by_log)),
    )
    return by_keys, squash.replace(center=-by_offsets.sum()[None]), first_kept * by_added[0]


_write_keys.defvjp(_forward, _backward)
