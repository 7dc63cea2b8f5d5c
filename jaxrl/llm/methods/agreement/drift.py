"""How far optimising a reward under a KL penalty moves agreement, and what undoes that."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Record
from jaxrl.rl.policy_gradient import masked_mean

_BISECTIONS = 50


class Drift(Record):
    """Of one prompt, or with a leading axis of several."""

    agreement: jax.Array
    """The starting model's."""
    penalty: jax.Array
    """τ log(m₁ / m₀). Where it is positive, it is the least that keeps the agreement as it is."""
    mean_gap: jax.Array
    """By how much agreeing completions earn more on average."""
    effective_samples: jax.Array
    """Behind the less certain of m₁ and m₀."""
    is_mixed: jax.Array
    """Whether both kinds of completion were seen. If not, the three above are 0."""

    def predicted(self, kl_weight: Any, applied: Any = 0.0) -> jax.Array:
        """The agreement of the best policy, when agreeing costs `applied`."""
        logit = jax.scipy.special.logit(self.agreement) + (self.penalty - applied) / kl_weight
        return jnp.where(self.is_mixed, jax.nn.sigmoid(logit), self.agreement)

    def shared_penalty(self, kl_weight: Any) -> jax.Array:
        """The least that keeps the mean agreement of several prompts from rising."""

        def rises(applied: jax.Array) -> jax.Array:
            excess = self.predicted(kl_weight, applied) - self.agreement
            return masked_mean(excess, self.is_mixed) > 0

        def bisect(_: Any, bounds: jax.Array) -> jax.Array:
            return bounds.at[1 - rises(bounds.mean())].set(bounds.mean())

        start = jnp.stack([jnp.zeros((), self.penalty.dtype), self.penalty.max().clip(0)])
        return jnp.where(rises(start[0]), jax.lax.fori_loop(0, _BISECTIONS, bisect, start)[1], 0)


def diagnose_drift(rewards: Any, agrees: Any, kl_weight: Any, weights: Any = None) -> Drift:
    """From the starting model's completions of one prompt: samples, or all with their chances.

    A completion whose reward or label is NaN is left out.
    """
    rewards, agrees, weights = _usable(rewards, agrees, weights)
    masses = jnp.stack([weights * (1 - agrees), weights * agrees])
    is_mixed, within = (masses.sum(1) > 0).all(), masses / masses.sum(1, keepdims=True)
    tilts = jnp.log(within) + (rewards - rewards.max()) / kl_weight
    means, samples = jax.nn.logsumexp(tilts, axis=1), 1 / (jax.nn.softmax(tilts) ** 2).sum(1)
    return Drift(
        agreement=masses[1].sum(),
        penalty=jnp.where(is_mixed, kl_weight * (means[1] - means[0]), 0),
        mean_gap=jnp.where(is_mixed, ((within[1] - within[0]) * rewards).sum(), 0),
        effective_samples=jnp.where(is_mixed, samples.min(), 0),
        is_mixed=is_mixed,
    )


def best_of_n_agreement(rewards: Any, agrees: Any, n: int, weights: Any = None) -> jax.Array:
    """That of the best of n such completions. Ties are broken at random."""
    rewards, agrees, weights = _usable(rewards, agrees, weights)
    below = (weights * (rewards < rewards[:, None])).sum(1)
    tied = (weights * (rewards == rewards[:, None])).sum(1)
    is_best = ((below + tied) ** n - below**n) * weights / jnp.where(tied > 0, tied, 1)
    return jnp.asarray((is_best * agrees).sum())


def _usable(rewards: Any, agrees: Any, weights: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    rewards, agrees = jnp.asarray(rewards, jnp.float32), jnp.asarray(agrees, jnp.float32)
    is_known = jnp.isfinite(rewards) & jnp.isfinite(agrees)
    weights = jnp.where(is_known, 1.0 if weights is None else jnp.asarray(weights), 0)
    weights = (weights / jnp.where(weights.sum() > 0, weights.sum(), 1)).astype(jnp.float32)
    lowest = jnp.nan_to_num(rewards.min(where=is_known, initial=jnp.inf))
    return jnp.where(is_known, rewards, lowest), jnp.where(is_known, agrees, 0), weights
