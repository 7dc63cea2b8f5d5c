"""Grouped-query attention with rotary positions."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl.core import Record, static
from jaxrl.kernels.attention.dispatch import attention, choose
from jaxrl.kernels.attention.mask import KeySpans
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.layers import Block, rms_norm


class KeyValues(Record):
    """One block's cache. Each is [B, key heads, capacity, head size]."""

    keys: jax.Array
    values: jax.Array


class View(Record, abc.ABC):
    """Where some new tokens stand and what they see, which is the same in every block."""

    cos: jax.Array
    sin: jax.Array

    @classmethod
    def at(cls, architecture: Architecture, positions: jax.Array, **fields: Any) -> Self:
        """Of tokens at these positions, [B, T]."""
        angles = positions[:, :, None, None] * frequencies(architecture)
        return cls(cos=jnp.cos(angles), sin=jnp.sin(angles), **fields)

    @abc.abstractmethod
    def mix(self, q: jax.Array, k: jax.Array, v: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        """Attention's output and the next cache. The arrays are [B, T, heads, head size]."""

    def rotate(self, x: jax.Array) -> jax.Array:
        """Turns the pairs of channels (i, i + half) of [B, T, heads, head size]."""
        first, second = jnp.split(x, 2, axis=-1)
        turned = first * self.cos - second * self.sin, second * self.cos + first * self.sin
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class SequenceView(View):
    """Rows that advance together, with or without a cache."""

    spans: KeySpans
    start: jax.Array | int
    """The slot of the first new token."""
    mesh: Mesh | None = static()

    @classmethod
    def create(
        cls,
        architecture: Architecture,
        filled: jax.Array,
        start: jax.Array | int,
        length: int,
        mesh: Mesh | None,
    ) -> Self:
        """`filled` marks the slots, [B, slots], that hold a token, the new ones included."""
        positions = jax.lax.dynamic_slice_in_dim(filled.cumsum(1) - 1, start, length, axis=1)
        spans = KeySpans.of_rows(filled, start, length, architecture.causal)
        return cls.at(architecture, positions, spans=spans, start=start, mesh=mesh)

    @classmethod
    def of_trees(
        cls,
        architecture: Architecture,
        depths: jax.Array,
        ends: jax.Array,
        branches: bool,
        mesh: Mesh | None,
    ) -> Self:
        """Rows whose tokens see only their ancestors. See `Decoder.hidden_of_trees`."""
        spans = KeySpans.of_trees(ends, branches)
        return cls.at(architecture, depths, spans=spans, start=0, mesh=mesh)

    def mix(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: KeyValues | None
    ) -> tuple[jax.Array, KeyValues | None]:
        """With a cache, the new keys and values join it first."""
        seen = KeyValues(keys=k.swapaxes(1, 2), values=v.swapaxes(1, 2))
        if cache is not None:
            seen = cache = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, self.start, axis=2),
                cache,
                seen,
            )
        return attention(q, seen.keys, seen.values, self.spans, self.mesh), cache


def prefers_sequences(architecture: Architecture, length: int, dtype: str) -> bool:
    """Whether trees of so many nodes are read much faster if they do not branch."""
    return choose(length, length, architecture.head_width, dtype, "sequences") == "splash"


def frequencies(architecture: Architecture) -> np.ndarray:
    """The angle by which each pair of channels turns from one position to the next."""
    width, scaling = architecture.head_width, architecture.rotary_scaling
    plain = architecture.rotary_base ** -(np.arange(0, width, 2) / width)
    if scaling is None:
        return plain.astype(np.float32)
    turns = plain * (scaling.original_length or 0) / (2 * np.pi)
    kept = np.interp(turns, (scaling.slow_turns, scaling.fast_turns), (0, 1))
    return np.asarray(plain * (kept + (1 - kept) / scaling.factor), np.float32)


def attend(
    architecture: Architecture, block: Block, x: jax.Array, view: View, cache: Any
) -> tuple[jax.Array, Any]:
    """Mixes [B, T, D], and gives the next cache."""
    shape = *x.shape[:2], -1, architecture.head_width
    q, k, v = (block.linear(name, x).reshape(shape) for name in "qkv")
    if architecture.qk_norm:
        q = rms_norm(q, block.weights["q_norm"], architecture.norm_eps)
        k = rms_norm(k, block.weights["k_norm"], architecture.norm_eps)
    mixed, cache = view.mix(view.rotate(q), view.rotate(k), v, cache)
    return block.linear("output", mixed.reshape(*x.shape[:2], -1)), cache
