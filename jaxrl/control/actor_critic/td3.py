"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl.control.actor_critic.double_q import DoubleQ, lower_value, update_actor, update_critics
from jaxrl.core import Box, option
from jaxrl.core.random_streams import normal
from jaxrl.nn.networks import Params
from jaxrl.rl.actor_critic import ActorCritic
from jaxrl.rl.actors import DeterministicActor
from jaxrl.rl.experience import Minibatch
from jaxrl.rl.updates import Loss, UpdateReport, update_if


class TD3Learner(ActorCritic):
    """TD3's networks and optimisers."""

    target_actor_params: Params
    actor_skipped: jax.Array
    """Stands for the updates until the actor's next, so that a stuck actor counts as divergence."""


class TD3(DoubleQ):
    """A deterministic policy, updated less often than its critics. Noise is in units of [-1, 1]."""

    name: ClassVar[str] = "td3"

    exploration_std: float = option(0.1, "Noise on the actions that it plays.", minimum=0)
    target_noise_std: float = option(0.2, "Noise on the actions in its targets.", minimum=0)
    target_noise_clip: float = option(0.5, "Limit on the noise in its targets.", minimum=0)
    policy_delay: int = option(2, "Critic updates for each of the actor and targets.", minimum=1)

    @property
    def update_period(self) -> int:
        return self.policy_delay

    def init_learner(self, key: jax.Array, observation: Any, action_space: Box) -> TD3Learner:
        actor_key, critic_key = jax.random.split(key)
        normalizer = self.normalizer(observation, self.actor_keys)
        actor = DeterministicActor.create(
            actor_key,
            self.actor,
            normalizer,
            observation,
            action_space,
            noise_std=self.exploration_std,
        )
        return TD3Learner(
            actor=actor,
            actor_optimizer_state=self.make_optimizer().init(actor.params),
            critics=self.init_critics(critic_key, observation, action_space.size),
            target_actor_params=actor.params,
            actor_skipped=jnp.array(False),
        )

    def update(
        self, key: jax.Array, learner: TD3Learner, batch: Minibatch, count: jax.Array
    ) -> tuple[TD3Learner, UpdateReport]:
        next_key, critic_key, actor_key = jax.random.split(key, 3)
        next_values = smoothed_next_values(self, next_key, learner, batch)
        learner, critic_report = update_critics(self, critic_key, learner, batch, next_values, 1.0)
        learner, actor_report = update_if(
            self.ends_period(batch, count),
            lambda learner: update_actor_and_targets(self, actor_key, learner, batch),
            learner,
        )
        return learner, critic_report | actor_report.replace(skipped=learner.actor_skipped)


def smoothed_next_values(
    td3: TD3, key: jax.Array, learner: TD3Learner, batch: Minibatch
) -> jax.Array:
    """min_k Q̄_k(s', a'), with a' the target actor's action plus clipped noise."""
    target_actor = learner.actor.replace(params=learner.target_actor_params)
    actions = jax.vmap(target_actor.unit_action)(batch.next_actor_inputs)
    noise = td3.target_noise_std * normal(key, actions.shape, actions.dtype)
    actions += noise.clip(-td3.target_noise_clip, td3.target_noise_clip)
    return lower_value(learner.critics.target, batch.next_critic_inputs, actions.clip(-1, 1))


def update_actor_and_targets(
    td3: TD3, key: jax.Array, learner: TD3Learner, batch: Minibatch
) -> tuple[TD3Learner, UpdateReport]:
    """The actor climbs the first critic, and then every target moves."""
    first_critic = jax.vmap(learner.critics.online.scalar(0))

    def own_loss(actor: DeterministicActor) -> Loss:
        actions = jax.vmap(actor.unit_action)(batch.actor_inputs)
        return -first_critic(batch.critic_inputs, actions).mean(), {}

    learner, report = update_actor(td3, key, learner, batch, own_loss)
    target_params = optax.incremental_update(
        learner.actor.params, learner.target_actor_params, td3.polyak_rate
    )
    learner = learner.replace(target_actor_params=target_params, actor_skipped=report.skipped)
    return learner.track_critics(td3.polyak_rate), report
