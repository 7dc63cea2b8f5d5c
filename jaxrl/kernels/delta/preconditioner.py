"""The write keys w = m * k, where m falls as a running sum A of squared keys grows."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Record, static
from jaxrl.kernels.delta.backend import Backend, Strip, Tiles, add_to_last_row, columns
from jaxrl.kernels.delta.decay import Decay


class Squash(Record):
    """m = x^(-r / (1 + |r|)) with r = log(A + eps) - μ, which lies in (1/x, x)."""

    center: jax.Array
    x: float = static()
    eps: float = static()

    def offset(self, curvature: jax.Array) -> jax.Array:
        """r."""
        return jnp.log(curvature + self.eps) - self.center

    def multiplier(self, offset: jax.Array) -> jax.Array:
        """m."""
        return jnp.exp(-math.log(self.x) * offset / (1 + jnp.abs(offset)))

    def slope(self, offset: jax.Array) -> jax.Array:
        """The derivative of log m by r."""
        return -math.log(self.x) / jnp.square(1 + jnp.abs(offset))


class Keys(Record):
    """A chunk's keys, and the gates of A."""

    k: jax.Array
    gain: jax.Array
    decay: Decay


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def write_keys(
    backend: Backend, keys: Keys, squash: Squash, curvature: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The write keys of all chunks, and the final A. A is a row, [sequence, 1, K]."""
    return _forward(backend, keys, squash, curvature)[0]


def _carry(
    ops: Backend, incoming: jax.Array, gates: Tiles, k: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A after a chunk, and before it. With no product of matrices, the sequential part is short."""
    gain, decay = gates
    added = (decay.to_end(ops) * gain * k * k).sum(0, keepdims=True)
    return ops.last_row(decay.from_start()) * incoming + added, incoming


def _curvatures(ops: Backend, keys: Keys, incoming: jax.Array) -> jax.Array:
    """A at every token of a chunk."""
    added = ops.exact_dot(keys.decay.between(ops), keys.gain * keys.k * keys.k)
    return keys.decay.from_start() * incoming + added


def _precondition(ops: Backend, tiles: Tiles, strip: Strip) -> tuple[None, jax.Array]:
    keys, squash, incoming = columns(tiles, strip)
    w = squash.multiplier(squash.offset(_curvatures(ops, keys, incoming))) * keys.k
    return None, w.astype(keys.k.dtype)


def _forward(
    backend: Backend, keys: Keys, squash: Squash, curvature: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    final, incoming = backend.scan(
        functools.partial(_carry, backend), curvature, (keys.gain, keys.decay), keys.k
    )
    _, w = backend.map_strips(_precondition, (keys, squash, incoming), keys.k.shape[-1])
    return (w, final), (keys, squash, incoming)


def _through_squash(ops: Backend, tiles: Tiles, strip: Strip) -> tuple[None, Tiles]:
    """A and the cotangent that w gives it; the part of that which reaches the incoming A; μ's."""
    keys, squash, incoming, by_w = columns(tiles, strip)
    curvatures = _curvatures(ops, keys, incoming)
    offsets = squash.offset(curvatures)
    by_offsets = squash.slope(offsets) * squash.multiplier(offsets) * keys.k * by_w
    by_curvatures = by_offsets / (curvatures + squash.eps)
    by_incoming = (keys.decay.from_start() * by_curvatures).sum(0, keepdims=True)
    by_center = -by_offsets.sum(0, keepdims=True)
    return None, ((curvatures, by_curvatures), by_incoming, by_center)


def _carry_back(
    ops: Backend, by_outgoing: jax.Array, decay: Decay, by_incoming: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return ops.last_row(decay.from_start()) * by_outgoing + by_incoming, by_outgoing


def _through_curvatures(ops: Backend, tiles: Tiles, strip: Strip) -> tuple[Tiles, jax.Array]:
    """The cotangents of the gain and the running log-decay, and that of k."""
    keys, squash, by_w, (curvatures, by_curvatures), by_outgoing = columns(tiles, strip)
    by_curvatures = add_to_last_row(by_curvatures, by_outgoing)
    by_added = ops.exact_dot(keys.decay.between(ops).T, by_curvatures)
    by_k = squash.multiplier(squash.offset(curvatures)) * by_w + 2 * keys.gain * keys.k * by_added
    by_gain = (by_added * keys.k * keys.k).sum(1, keepdims=True)
    by_log = (by_curvatures * curvatures).sum(1, keepdims=True) - keys.gain * by_gain
    return (by_gain, by_log), by_k.astype(keys.k.dtype)


def _backward(
    backend: Backend, kept: Any, cotangents: tuple[jax.Array, jax.Array]
) -> tuple[Keys, Squash, jax.Array]:
    (keys, squash, incoming), (by_w, by_final) = kept, cotangents
    width = keys.k.shape[-1]
    _, (within, by_incoming, by_center) = backend.map_strips(
        _through_squash, (keys, squash, incoming, by_w), width
    )
    by_first, by_outgoing = backend.scan(
        functools.partial(_carry_back, backend), by_final, keys.decay, by_incoming, reverse=True
    )
    (by_gain, by_log), by_k = backend.map_strips(
        _through_curvatures, (keys, squash, by_w, within, by_outgoing), width
    )
    decay = Decay(log=by_log, resets=jnp.zeros_like(keys.decay.resets))
    return Keys(k=by_k, gain=by_gain, decay=decay), squash.replace(center=by_center), by_first


write_keys.defvjp(_forward, _backward)
