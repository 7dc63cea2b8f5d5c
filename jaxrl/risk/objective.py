"""Static CVaR, and the equations that turn it into a discounted sum. Write x⁻ for max(-x, 0)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, checked
from jaxrl.core.extrema import is_largest


def checked_alpha(alpha: Any) -> Any:
    """The share of the worst outcomes that count, or a `ConfigError`."""
    return checked("alpha", alpha, float, above=0, maximum=1)


def cvar(returns: Any, alpha: Any, weights: Any = None) -> jax.Array:
    """The mean of the lowest share `alpha` of a distribution, along the last axis.

    The outcome at the quantile counts in part, so that exactly that share is averaged. `weights`
    are the outcomes' probabilities, up to a factor; by default all are equal.
    """
    alpha, returns = checked_alpha(alpha), _as_array("returns", returns)
    if not returns.ndim or not returns.shape[-1]:
        raise ConfigError(f"cvar needs at least one return, but got the shape {returns.shape}.")
    weights = jnp.ones(returns.shape) if weights is None else _checked_weights(weights, returns)
    ordered, weights = jax.lax.sort((returns, jnp.broadcast_to(weights, returns.shape)))
    tail = alpha * weights.sum(-1, keepdims=True)
    counted = jnp.clip(tail - (weights.cumsum(-1) - weights), 0, weights)
    # An infinity outside the tail does not count, but a NaN could belong anywhere.
    terms = jnp.where((counted > 0) | jnp.isnan(ordered), counted * ordered, 0)
    return terms.sum(-1) / counted.sum(-1)


def _as_array(name: str, values: Any) -> jax.Array:
    try:
        return jnp.asarray(values, float)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must be a rectangular array of numbers: {error}") from error


def _checked_weights(weights: Any, returns: jax.Array) -> jax.Array:
    array = _as_array("weights", weights)
    if array.shape not in (returns.shape, returns.shape[-1:]):
        raise ConfigError(f"weights has the shape {array.shape}, and returns {returns.shape}.")
    is_sound = ((array >= 0) & jnp.isfinite(array)).all() & (array.sum(-1) > 0).all()
    if not isinstance(is_sound, jax.core.Tracer) and not is_sound:
        raise ConfigError("weights must be finite, not negative, and not all 0.")
    return array


def negative_part(x: Any) -> Any:
    """x⁻, for NumPy's arrays in their own precision and for JAX's."""
    return (abs(x) - x) / 2


def redistributed_reward(reward: Any, budget: Any) -> jax.Array:
    """z⁻ - (r + z)⁻. With z' = (r + z) / γ, its discounted sum is z₀⁻ - (R + z₀)⁻."""
    # In this form a large budget does not round a small reward away.
    return jnp.minimum(reward + jnp.maximum(budget, 0), -jnp.minimum(budget, 0))


def cvar_by_budget(start_values: Any, budgets: Any, alpha: Any) -> Any:
    """J(z) = -z + (V(z) - z⁻) / α, whose maximum over z is the best CVaR."""
    return -budgets + (start_values - negative_part(budgets)) / alpha


def greedy_action(values: jax.Array, neutral_values: jax.Array) -> jax.Array:
    """The best action. Among equals, as when the budget is safe, the one with the best mean."""
    return jnp.argmax(jnp.where(is_largest(values), neutral_values, -np.inf))
