"""DDPG (Lillicrap et al., 2016), written from public names alone."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl import extend


class DDPGLearner(extend.ActorCritic):
    target_actor_params: Any


class DDPG(extend.OffPolicyActorCritic):
    name: ClassVar[str] = "ddpg"

    noise_std: float = extend.option(0.1, "Noise on the actions that it plays.", minimum=0)

    def init_learner(self, key, observation, action_space):
        actor_key, critic_key = jax.random.split(key)
        normalizer = self.normalizer(observation, self.actor_keys)
        actor = extend.DeterministicActor.create(
            actor_key, self.actor, normalizer, observation, action_space, noise_std=self.noise_std
        )
        return DDPGLearner(
            actor=actor,
            actor_optimizer_state=self.make_optimizer().init(actor.params),
            critics=self.init_critics(critic_key, observation, action_space.size, count=1),
            target_actor_params=actor.params,
        )

    def update(self, key, learner, batch, count):
        def value(critics, inputs, actions):
            return jax.vmap(critics.scalar(0))(inputs, actions)

        target_actor = learner.actor.replace(params=learner.target_actor_params)
        next_actions = jax.vmap(target_actor.unit_action)(batch.next_actor_inputs)
        next_values = value(learner.critics.target, batch.next_critic_inputs, next_actions)
        targets = batch.reward + batch.discount * next_values

        def critic_loss(critics):
            loss = jnp.mean((value(critics, batch.critic_inputs, batch.action) - targets) ** 2)
            return loss, {"loss/critic": loss}

        def actor_loss(actor):
            actions = jax.vmap(actor.unit_action)(batch.actor_inputs)
            loss = -value(learner.critics.online, batch.critic_inputs, actions).mean()
            return loss, {"loss/actor": loss}

        learner, critic_report = learner.descend_critics(critic_loss, self.make_optimizer())
        learner, actor_report = learner.descend_actor(actor_loss, self.make_optimizer())
        moved = optax.incremental_update(
            learner.actor.params, target_actor.params, self.polyak_rate
        )
        learner = learner.replace(target_actor_params=moved).track_critics(self.polyak_rate)
        return learner, critic_report | actor_report
