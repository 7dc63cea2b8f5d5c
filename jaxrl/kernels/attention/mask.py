"""Which queries see which keys, in two numbers for each key."""

from typing import Literal, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Record, static

Pattern = Literal["causal", "bidirectional", "sequences", "trees", "cached"]


class KeySpans(Record):
    """Key j of a row is visible to the queries in [first[j], end[j]). Both are [B, keys]."""

    first: jax.Array
    end: jax.Array
    pattern: Pattern = static()
    """What is known of them before they have values, and so which kernels can serve."""

    @classmethod
    def of_rows(cls, filled: jax.Array, start: jax.Array | int, length: int, causal: bool) -> Self:
        """The keys that are `filled`, for `length` queries that stand from slot `start` on."""
        slots = jnp.arange(filled.shape[1], dtype=jnp.int32)
        first = jnp.maximum(slots - start, 0) if causal else 0
        pattern: Pattern = "causal" if len(slots) == length else "cached"
        return cls(
            first=jnp.where(filled, first, length).astype(jnp.int32),
            end=filled.astype(jnp.int32) * length,
            pattern=pattern if causal else "bidirectional",
        )

    @classmethod
    def of_trees(cls, ends: jax.Array, branches: bool) -> Self:
        """Nodes in depth-first order. `ends` is one past each one's last descendant."""
        return cls(
            first=jax.lax.broadcasted_iota(jnp.int32, ends.shape, 1),
            end=jnp.asarray(ends, jnp.int32),
            pattern="trees" if branches else "sequences",
        )


def is_visible(first: jax.Array, end: jax.Array, queries: jax.Array) -> jax.Array:
    """[B, queries, keys], for the queries of these numbers."""
    return (first[:, None] <= queries[:, None]) & (queries[:, None] < end[:, None])
