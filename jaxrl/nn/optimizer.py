"""Adam, whose rates may be traced and which skips non-finite steps."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxrl.core import hardware, trees
from jaxrl.nn.networks import Params

# All weights are updated as one vector: a few large kernels run and compile faster than many small.
_ADAM = optax.scale_by_adam()
_EPSILON_WITH_CLIPPING = 1e-5

Model = TypeVar("Model", bound=Any)


def init(params: Params) -> Any:
    """The optimiser's state."""
    return _ADAM.init(ravel_pytree(params)[0])


def clip_norm(gradient: jax.Array, max_norm: Any) -> jax.Array:
    """Shortens a vector to at most `max_norm`, keeping its direction."""
    return gradient * jnp.minimum(1.0, max_norm / jnp.linalg.norm(gradient))


def remaining_share(algorithm: Any, iteration: jax.Array) -> jax.Array:
    """The share of the first rate that is left, by `decay_steps` and `final_rate_fraction`."""
    steps = jnp.asarray(iteration, jnp.float32) * algorithm.steps_per_iteration
    return linear_decay(steps, algorithm.decay_steps, algorithm.final_rate_fraction)


def linear_decay(count: jax.Array, span: Any, final: Any) -> jax.Array:
    """Falls from 1 to `final` as `count` goes from 0 to `span`. With a span of 0 it stays 1."""
    progress = jnp.where(span > 0, count / jnp.maximum(span, 1.0), 0.0)
    return jnp.asarray(1 - (1 - final) * jnp.minimum(progress, 1.0))


def falling_share(count: jax.Array, span: Any, final: Any) -> jax.Array:
    """As `linear_decay`, but with a span of 0 it is `final` from the start."""
    return jnp.where(span > 0, linear_decay(count, span, final), final)


def update(
    params: Params,
    gradients: Params,
    state: Any,
    learning_rate: Any,
    max_grad_norm: Any,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = _EPSILON_WITH_CLIPPING,
) -> tuple[Params, Any, jax.Array]:
    """One step with clipping. Returns the weights, the state and whether the step was skipped."""
    gradient = ravel_pytree(gradients)[0]
    adam = optax.scale_by_adam(*betas, eps=epsilon)
    step = adam.update(clip_norm(gradient, max_grad_norm), state)
    finite = jnp.isfinite(jnp.linalg.norm(gradient))
    return *_apply_if(finite, params, state, step, learning_rate), ~finite


def descend(
    loss: Callable[[Model], tuple[jax.Array, Any]], model: Model, state: Any, learning_rate: Any
) -> tuple[Model, Any, Any, jax.Array]:
    """One step, without clipping, on the `params` of a record.

    Returns the record, the state, the loss's second output and whether the step was skipped.
    """
    gradients, parts = jax.grad(lambda p: loss(model.replace(params=p)), has_aux=True)(model.params)
    gradient = ravel_pytree(gradients)[0]
    finite = jnp.isfinite(gradient @ gradient)
    step = _ADAM.update(gradient, state)
    params, state = _apply_if(finite, model.params, state, step, learning_rate)
    return model.replace(params=params), state, parts, ~finite


def _apply_if(
    finite: jax.Array, params: Params, state: Any, step: tuple[jax.Array, Any], learning_rate: Any
) -> tuple[Params, Any]:
    (weights, unravel), (direction, new_state) = ravel_pytree(params), step
    new_weights = weights - (learning_rate * direction).astype(weights.dtype)
    weights, state = trees.select(finite, (new_weights, new_state), (weights, state))
    # Otherwise each kernel that reads a weight would update it again, and round in its own way.
    return unravel(hardware.computed_once(weights)), state
