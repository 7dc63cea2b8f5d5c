"""Moving moments of each training prompt's rewards."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import trees
from jaxrl.core.record import Record


class PromptHistory(Record):
    """For each training prompt: its rewards' moving moments, and how often it was chosen."""

    mean: jax.Array
    variance: jax.Array
    choices: jax.Array
    is_visited: jax.Array

    @classmethod
    def create(cls, size: int) -> Self:
        """Of no visit."""
        mean, variance, choices = jnp.zeros((3, size), jnp.float32)
        return cls(mean=mean, variance=variance, choices=choices, is_visited=jnp.zeros(size, bool))

    @jax.jit
    def observe(self, ids: jax.Array, rewards: jax.Array, rate: Any) -> Self:
        """Takes in some rewards, one after another. NaN is passed over."""

        def add(history: Self, seen: tuple[jax.Array, jax.Array]) -> tuple[Self, None]:
            index, reward = seen
            old = jax.tree.map(lambda x: x[index], history)
            share, surprise = jnp.where(old.is_visited, rate, 1), reward - old.mean
            new = old.replace(
                mean=old.mean + share * surprise,
                variance=(1 - share) * (old.variance + share * surprise**2),
                is_visited=jnp.array(True),
            )
            new = trees.select(jnp.isfinite(reward), new, old)
            return jax.tree.map(lambda x, y: x.at[index].set(y), history, new), None

        return jax.lax.scan(add, self, (ids, rewards))[0]
