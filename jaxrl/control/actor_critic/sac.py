"""Soft actor-critic (Haarnoja et al., 2018)."""

import functools
from typing import Any, ClassVar

import jax

from jaxrl.control.actor_critic.double_q import DoubleQ, lower_value, update_actor, update_critics
from jaxrl.core import Box
from jaxrl.rl.actor_critic import ActorCritic
from jaxrl.rl.actors import Actor
from jaxrl.rl.experience import Minibatch
from jaxrl.rl.temperature import Temperature, TemperatureOptions
from jaxrl.rl.updates import Loss, UpdateReport


class SACLearner(ActorCritic):
    """SAC's networks and optimisers."""

    temperature: Temperature


class SAC(DoubleQ, TemperatureOptions):
    """Maximum-entropy control with a Gaussian policy that tanh squashes into the bounds."""

    name: ClassVar[str] = "sac"

    def init_learner(self, key: jax.Array, observation: Any, action_space: Box) -> SACLearner:
        actor_key, critic_key = jax.random.split(key)
        actor = self.init_actor(actor_key, observation, action_space)
        optimizer = self.make_optimizer()
        return SACLearner(
            actor=actor,
            actor_optimizer_state=optimizer.init(actor.params),
            critics=self.init_critics(critic_key, observation, action_space.size),
            temperature=Temperature.create(self.initial_temperature, optimizer),
        )

    def init_actor(self, key: jax.Array, observation: Any, action_space: Box) -> Actor:
        """An untrained actor."""
        normalizer = self.normalizer(observation, self.actor_keys)
        return Actor.create(
            key, self.actor, normalizer, observation, action_space, state_dependent_std=True
        )

    def update(
        self, key: jax.Array, learner: SACLearner, batch: Minibatch, count: jax.Array
    ) -> tuple[SACLearner, UpdateReport]:
        next_key, critic_key, sample_key, actor_key = jax.random.split(key, 4)
        next_values = soft_next_values(next_key, learner, batch)
        learner, critic_report = update_critics(self, critic_key, learner, batch, next_values, 0.5)
        learner, report = update_actor_and_temperature(self, sample_key, actor_key, learner, batch)
        return learner.track_critics(self.polyak_rate), critic_report | report


def update_actor_and_temperature(
    sac: SAC, sample_key: jax.Array, regularizer_key: jax.Array, learner: Any, batch: Minibatch
) -> tuple[Any, UpdateReport]:
    """The actor descends `soft_actor_loss`, and the temperature follows the entropy there."""
    own_loss = functools.partial(soft_actor_loss, sample_key, learner, batch)
    learner, actor_report = update_actor(sac, regularizer_key, learner, batch, own_loss)
    temperature, temperature_report = learner.temperature.update(
        sac, actor_report.values["policy/entropy"], batch.action.shape[1]
    )
    learner = learner.replace(actor=learner.actor.within_bounds(), temperature=temperature)
    return learner, actor_report | temperature_report


def soft_next_values(key: jax.Array, learner: SACLearner, batch: Minibatch) -> jax.Array:
    """min_k Q̄_k(s', a') - α log π(a'|s'), with a' drawn from the current policy."""
    distribution = jax.vmap(learner.actor.distribution)(batch.next_actor_inputs)
    actions, log_probs = distribution.sample_squashed(key)
    values = lower_value(learner.critics.target, batch.next_critic_inputs, actions)
    return values - learner.temperature.value * log_probs


def soft_actor_loss(key: jax.Array, learner: SACLearner, batch: Minibatch, actor: Any) -> Loss:
    """The mean of α log π(a|s) - min_k Q_k(s, a), with a reparameterised."""
    actions, log_probs = jax.vmap(actor.distribution)(batch.actor_inputs).sample_squashed(key)
    values = lower_value(learner.critics.online, batch.critic_inputs, actions)
    entropy = -log_probs.mean()
    return -learner.temperature.value * entropy - values.mean(), {"policy/entropy": entropy}
