"""The equations of PPO, as functions of arrays that work with any model."""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from jaxrl.core import extrema


def generalized_advantages(
    *,
    rewards: jax.Array,
    values: jax.Array,
    next_values: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: Any,
    gae_lambda: Any,
    valid: jax.Array | None = None,
) -> jax.Array:
    """Generalised advantage estimates (Schulman et al., 2016). Time is the first axis.

        δ_t = r_t + γ (1 - terminated_t) V(s'_t) - V(s_t)
        A_t = δ_t + γ λ (1 - terminated_t) (1 - truncated_t) A_{t+1}

    `next_values` are those of the true successors, so a truncated step still bootstraps. A step
    that is not `valid` gets advantage 0 and passes nothing back. No gradient flows through.
    """
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated])
    errors = rewards + gamma * jnp.where(terminated, 0.0, next_values) - values
    stops = jnp.logical_or(terminated, truncated)
    if valid is not None:
        errors, stops = jnp.where(valid, errors, 0.0), stops | ~valid

    def step_back(later: jax.Array, now: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        error, stop = now
        advantage = error + jnp.where(stop, 0.0, gamma * gae_lambda * later)
        return advantage, advantage

    _, advantages = jax.lax.scan(
        step_back, jnp.zeros_like(errors[0]), (errors, stops), reverse=True
    )
    return jax.lax.stop_gradient(advantages)


def clipped_surrogate_loss(
    *, log_ratios: jax.Array, advantages: jax.Array, clip_epsilon: Any
) -> jax.Array:
    """PPO's loss for each sample (Schulman et al., 2017), with ρ = exp(log_ratios):

        -min(ρ A, clip(ρ, 1 - ε, 1 + ε) A)

    No gradient flows into the advantages.
    """
    chex.assert_equal_shape([log_ratios, advantages])
    advantages = jax.lax.stop_gradient(advantages)
    # Clipping before the exponential keeps a huge ratio on the clipped side from giving 0 * inf.
    upper = extrema.lower(log_ratios, jnp.log1p(clip_epsilon))
    lower = extrema.higher(log_ratios, jnp.log1p(-jnp.minimum(clip_epsilon, 1.0)))
    return -jnp.exp(jnp.where(advantages >= 0, upper, lower)) * advantages


def masked_mean(x: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean of the entries where `mask` holds, or 0 if it holds nowhere."""
    return jnp.where(mask, x, 0.0).sum() / jnp.maximum(mask.sum(), 1)


def standardize(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Gives the entries where `mask` holds mean 0 and variance 1, and the others 0."""
    centered = jnp.where(mask, x - masked_mean(x, mask), 0.0)
    return centered / (jnp.sqrt(masked_mean(centered**2, mask)) + 1e-8)
