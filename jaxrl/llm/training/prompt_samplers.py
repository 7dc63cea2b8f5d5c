"""Which examples come next, and what is remembered of each."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Record, trees
from jaxrl.core.batching import any_in_batch
from jaxrl.llm.training.components import PromptSampler
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Prompts


class _Epoch(Record):
    order: jax.Array
    position: jax.Array


class Epochs(PromptSampler):
    """Goes through the examples in a random order, and shuffles when too few are left."""

    def init(self, key: jax.Array, dataset: TokenizedDataset) -> _Epoch:
        return first_epoch(key, dataset.train_size)

    def draw(
        self, key: jax.Array, state: _Epoch, dataset: TokenizedDataset, count: int
    ) -> tuple[_Epoch, Prompts]:
        state, ids = deal(key, state, count)
        return state, dataset.prompts(ids)


def first_epoch(key: jax.Array, size: int) -> _Epoch:
    """Over the ids below a size."""
    order = jax.random.permutation(key, jnp.arange(size, dtype=jnp.int32))
    return _Epoch(order=order, position=jnp.int32(0))


@functools.partial(jax.jit, static_argnums=2)
def deal(key: jax.Array, epoch: _Epoch, count: int) -> tuple[_Epoch, jax.Array]:
    """The next state, and so many ids."""
    is_over = epoch.position + count > len(epoch.order)
    order = jax.lax.cond(
        any_in_batch(is_over),
        lambda: jnp.where(is_over, jax.random.permutation(key, epoch.order), epoch.order),
        lambda: epoch.order,
    )
    start = jnp.where(is_over, 0, epoch.position)
    ids = order[(start + jnp.arange(count)) % len(order)]
    return _Epoch(order=order, position=start + count), ids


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
