"""The replay buffer: a ring of rows of any pytree, which a compiled loop updates in place."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Record
from jaxrl.core.hardware import computed_once

# Half the range of an index, so that adding a rollout to the cursor cannot overflow.
MAX_REPLAY_SIZE = 2**30


class Replay(Record):
    """The newest rows that were added. The first `size` of `rows` are in use."""

    rows: Any
    size: jax.Array
    cursor: jax.Array
    """Where the next row goes."""

    @classmethod
    def create(cls, example: Any, capacity: int) -> Self:
        """An empty buffer for rows with the shapes and dtypes of `example`."""
        rows = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), example)
        return cls(rows=rows, size=jnp.zeros((), jnp.int32), cursor=jnp.zeros((), jnp.int32))

    @property
    def capacity(self) -> int:
        """The most rows that it holds."""
        return len(jax.tree.leaves(self.rows)[0])

    def places_for(self, valid: jax.Array) -> jax.Array:
        """Where `add` will put each valid row."""
        return (self.cursor + jnp.cumsum(valid, dtype=jnp.int32) - 1) % self.capacity

    def add(self, rows: Any, valid: jax.Array) -> Self:
        """Stores the valid rows of a batch, which must not be longer than the buffer."""
        capacity, added = self.capacity, valid.sum(dtype=jnp.int32)
        places = jnp.where(valid, self.places_for(valid), capacity)

        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            # Otherwise sampling may repeat the write, and so need a copy of the old buffer.
            return computed_once(old.at[places].set(new, mode="drop"))

        return self.replace(
            rows=jax.tree.map(write, self.rows, rows),
            size=jnp.minimum(self.size + added, capacity),
            cursor=(self.cursor + added) % capacity,
        )

    def emptied(self) -> Self:
        """The same buffer with no rows in use."""
        return self.replace(size=jnp.zeros_like(self.size), cursor=jnp.zeros_like(self.cursor))

    def sample(self, key: jax.Array, count: int) -> Any:
        """Draws rows uniformly, with replacement. An empty buffer gives its first row."""
        return self.take(jax.random.randint(key, (count,), 0, jnp.maximum(self.size, 1)))

    def take(self, places: jax.Array) -> Any:
        """The rows at these places."""
        return jax.tree.map(lambda x: x.at[places].get(mode="promise_in_bounds"), self.rows)
