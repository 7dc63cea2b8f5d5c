"""The generator's rewards, and how the two halves of a context share them."""

import jax
import jax.numpy as jnp

from jaxrl.llm.training.grpo import GroupAdvantage
from jaxrl.llm.training.rows import Rows


def regret(leaks: jax.Array) -> jax.Array:
    """The best reward of each context's completions, [contexts, completions], minus their mean.

    A reward is -1 for a leak and 1 otherwise, so this is 0 if all completions leak or none does.
    """
    rewards = 1 - 2 * leaks
    return jnp.nanmax(rewards, axis=1) - jnp.nanmean(rewards, axis=1)


def shares(influences: jax.Array, length: int, temperature: float) -> jax.Array:
    """Of the prefix and the suffix, [contexts, 2]. They add up to 2."""
    return 2 * jax.nn.softmax(influences / (length * temperature), axis=1)


@jax.jit
def with_credit(rows: Rows, rewards: jax.Array, halves: jax.Array) -> Rows:
    """A token's advantage is its context's among those of its question, times its half's share."""
    rows = rows.replace(rewards=rewards, mask=rows.mask & jnp.isfinite(rewards)[:, None])
    of_tokens = jnp.where(rows.notes["in_prefix"], halves[:, :1], halves[:, 1:])
    return rows.replace(advantages=GroupAdvantage()(rows)[:, None] * of_tokens, notes={})
