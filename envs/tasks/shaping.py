"""The reward shapes of the DeepMind Control Suite (Tassa et al., 2018). All lie in [0, 1]."""

import jax
import jax.numpy as jnp


def bell(distance: jax.Array, margin: float) -> jax.Array:
    """A Gaussian curve that is 1 at distance 0 and 0.1 at `margin`."""
    return jnp.exp(jnp.log(0.1) * jnp.square(distance / margin))


def shortfall(value: jax.Array, goal: float) -> jax.Array:
    """How far `value` lies below `goal`, or 0."""
    return jnp.maximum(goal - value, 0.0)


def excess(value: jax.Array, limit: float) -> jax.Array:
    """How far `value` lies above `limit`, or 0."""
    return jnp.maximum(value - limit, 0.0)


def ramp(value: jax.Array, zero_at: float, one_at: float) -> jax.Array:
    """Rises linearly from 0 to 1."""
    return jnp.clip((value - zero_at) / (one_at - zero_at), 0.0, 1.0)


def lift(score: jax.Array, floor: float) -> jax.Array:
    """Maps [0, 1] onto [floor, 1], so that a factor can reduce a product without zeroing it."""
    return floor + (1 - floor) * score


def gentleness(action: jax.Array) -> jax.Array:
    """1 for no control, falling quadratically to 0.8 for full control."""
    return lift(jnp.maximum(1 - action**2, 0.0).mean(), 0.8)
