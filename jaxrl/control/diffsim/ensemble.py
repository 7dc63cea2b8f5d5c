"""Several state-value critics as one `Critic`, whose weights have a leading axis."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.nn.networks import Network, Params
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.nn.optimizer import Optimizer
from jaxrl.rl.critics import Critic
from jaxrl.rl.policy_gradient import masked_mean
from jaxrl.rl.updates import UpdateReport


def create(
    key: jax.Array, network: Network, normalizer: ObservationNormalizer, example: Any, count: int
) -> Critic:
    """`count` untrained critics, which share their statistics."""

    def one(key: jax.Array) -> Critic:
        return Critic.create(key, network, normalizer, normalizer(example))

    params = jax.vmap(lambda key: one(key).params)(jax.random.split(key, count))
    return one(key).replace(params=params)


def mean_values(critics: Critic, observations: Any) -> jax.Array:
    """Their average value of [time, slot] observations."""

    def values_by(params: Params) -> jax.Array:
        return jax.vmap(jax.vmap(critics.replace(params=params).value))(observations)

    return jax.vmap(values_by)(critics.params).mean(axis=0)


def regress(
    optimizer: Optimizer, learner: tuple[Critic, Any], batch: tuple[Any, jax.Array, jax.Array]
) -> tuple[tuple[Critic, Any], UpdateReport]:
    """One step of each critic on its squared error. Inputs and targets are standardised."""
    (critics, optimizer_state), (inputs, targets, valid) = learner, batch

    def error(params: Params) -> jax.Array:
        values = jax.vmap(critics.replace(params=params).standardized_value)(inputs)
        return masked_mean(jnp.square(values - targets), valid)

    errors, gradients = jax.vmap(jax.value_and_grad(error))(critics.params)
    params, optimizer_state, skipped = optimizer.update(critics.params, gradients, optimizer_state)
    report = UpdateReport(values={"loss/value": errors}, skipped=skipped)
    return (critics.replace(params=params), optimizer_state), report
