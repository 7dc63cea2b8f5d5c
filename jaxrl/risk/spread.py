"""How far apart the episodes' returns lie, which a grid of budgets must resolve."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core.record import Record
from jaxrl.rl.collector import Transition


class ReturnSpread(Record):
    """The lowest and the highest discounted return of the training episodes."""

    lowest: jax.Array
    highest: jax.Array
    totals: jax.Array
    """Of each slot's episode under way."""
    weights: jax.Array
    is_first: jax.Array
    """A slot's first episode is staggered, so its time limit is not the task's."""

    @classmethod
    def create(cls, num_envs: int) -> Self:
        """The spread of no episodes."""
        zeros, largest = jnp.zeros(num_envs, jnp.float32), jnp.finfo(jnp.float32).max / 4
        return cls(
            lowest=jnp.asarray(largest),
            highest=jnp.asarray(-largest),
            totals=zeros,
            weights=zeros + 1,
            is_first=jnp.ones(num_envs, bool),
        )

    @property
    def width(self) -> jax.Array:
        """0 until two episodes have differed."""
        return jnp.maximum(self.highest - self.lowest, 0)

    def update(self, rollout: Transition, gamma: Any) -> Self:
        """Adds a [time, slot] rollout. Values pass a time limit, so a cut episode repeats."""

        def add(old: Self, row: Any) -> tuple[Self, None]:
            reward, terminated, ended, valid = row
            totals, weights = old.totals + old.weights * reward, gamma * old.weights
            returns = totals / jnp.where(terminated | (weights == 1), 1, 1 - weights)
            counts = valid & (terminated | (ended & ~old.is_first))
            return old.replace(
                lowest=jnp.minimum(old.lowest, returns.min(where=counts, initial=jnp.inf)),
                highest=jnp.maximum(old.highest, returns.max(where=counts, initial=-jnp.inf)),
                totals=jnp.where(ended, 0, totals),
                weights=jnp.where(ended, 1, weights),
                is_first=old.is_first & ~ended,
            ), None

        rows = rollout.reward, rollout.terminated, rollout.ended, rollout.valid
        return jax.lax.scan(add, self, rows)[0]
