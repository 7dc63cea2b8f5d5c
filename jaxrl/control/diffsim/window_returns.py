"""The returns of a short window (Xu et al., 2022), as functions of arrays. Time is the first axis.

`next_values` are those of the true successors, before any reset. A step that is not `valid` earns
nothing and ends its episode.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxrl.rl.policy_gradient import generalized_advantages


def window_objective(
    *,
    rewards: jax.Array,
    next_values: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: Any,
    valid: jax.Array | None = None,
) -> jax.Array:
    """The mean over steps of γ^c [r + e γ (1 - terminated) V(s')].

    c counts the steps since the window or the episode began, and e is 1 where either ends.
    Gradients flow into the rewards and the values.
    """
    chex.assert_equal_shape([rewards, next_values, terminated, truncated])
    valid = jnp.ones(rewards.shape, bool) if valid is None else valid
    ends = (jnp.logical_or(terminated, truncated) | ~valid).at[-1].set(True)

    def count(discount: jax.Array, ended: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.where(ended, 1, gamma * discount).astype(discount.dtype), discount

    discounts = jax.lax.scan(count, jnp.ones_like(rewards[0]), ends)[1]
    bootstraps = jnp.where(ends & jnp.logical_not(terminated), gamma * next_values, 0.0)
    return jnp.where(valid, discounts * (rewards + bootstraps), 0.0).mean()


def lambda_returns(
    *,
    rewards: jax.Array,
    next_values: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: Any,
    gae_lambda: Any,
    valid: jax.Array | None = None,
) -> jax.Array:
    """TD(λ) targets, without gradient: G_t = r + γ [(1 - λ) V(s') + λ G_{t+1}].

    Where the window or the episode ends, G_t = r + γ (1 - terminated) V(s').
    """
    # Any baseline cancels, as long as it continues `next_values` within an episode.
    baselines = jax.lax.stop_gradient(jnp.roll(next_values, 1, axis=0))
    return baselines + generalized_advantages(
        rewards=rewards,
        values=baselines,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        valid=valid,
        gamma=gamma,
        gae_lambda=gae_lambda,
    )
