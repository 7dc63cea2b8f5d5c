"""The velocity of the flow that generates π(a) ∝ exp(Q(a) / α) on [-1, 1]^d.

At x and t it is E[(x - a) / t] under the posterior ∝ exp(Q(a) / α) N(x; (1 - t) a, t² I), which
self-normalised importance sampling estimates. All functions take one x, and 0 < t < 1.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr, ndtri


def policy_log_weights(
    *, x: jax.Array, t: Any, actions: jax.Array, scaled_values: jax.Array, log_probs: jax.Array
) -> jax.Array:
    """The log-weights of `actions[k, d]` from any proposal, given Q / α and their log-densities."""
    return scaled_values - jnp.square(x - (1 - t) * actions).sum(axis=1) / (2 * t**2) - log_probs


def gaussian_proposal(key: jax.Array, *, x: jax.Array, t: Any, count: int) -> jax.Array:
    """Draws from N(x / (1 - t), (t / (1 - t))² I) truncated to the box, by its inverse CDF.

    That is the posterior's own Gaussian factor, so the log-weights of these actions are Q / α.
    """
    # By symmetry, the noise can be kept to the lower tail, where the CDF does not round to 1.
    sign, x = jnp.where(x > 0, -1, 1), -jnp.abs(x)
    lower, upper = ndtr((x - (1 - t)) / t), ndtr((x + (1 - t)) / t)
    uniform = jax.random.uniform(key, (count, len(x)), x.dtype, minval=2**-24)
    quantile = jnp.clip(lower + (upper - lower) * uniform, 0, 1)
    # Where even that underflows, all the mass is at the face of the box that is nearest to x.
    actions = jnp.where(quantile > 0, (x - t * ndtri(quantile)) / (1 - t), -1)
    return sign * actions.clip(-1, 1)


def blended_velocity(
    *, x: jax.Array, t: Any, actions: Sequence[jax.Array], log_weights: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Each proposal's estimate, weighted by its effective sample size 1 / Σ w².

    `actions` and `log_weights` have an entry for each proposal. Also returns those sizes.
    """
    weights = [jax.nn.softmax(one) for one in log_weights]
    sizes = jnp.stack([1 / jnp.square(w).sum() for w in weights])
    means = jnp.stack([(w[:, None] * a).sum(0) for w, a in zip(weights, actions, strict=True)])
    return (x - (sizes[:, None] * means).sum(0) / sizes.sum()) / t, sizes
