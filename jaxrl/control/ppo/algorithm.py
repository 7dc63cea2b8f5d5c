"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.control.ppo.samples import PPOState, Samples, prepare_samples
from jaxrl.core import Box, Discrete, Environment, Metrics, option
from jaxrl.nn.networks import Params
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.rl.actors import Actor
from jaxrl.rl.algorithm import blank_observation
from jaxrl.rl.collector import Transition
from jaxrl.rl.critics import Critic
from jaxrl.rl.on_policy import OnPolicy, estimate_advantages, run_epochs
from jaxrl.rl.policy_gradient import clipped_surrogate_loss, masked_mean
from jaxrl.rl.updates import Loss, UpdateReport

DistributionPenalty = Callable[[Any], jax.Array]
"""A further loss for each sample, from a batch of the actor's distributions."""


class PPO(OnPolicy):
    """PPO with a clipped objective, for continuous and discrete actions."""

    name: ClassVar[str] = "ppo"
    optimizer_settings: ClassVar[dict[str, Any]] = {"epsilon": 1e-5}

    clip_epsilon: float = option(0.2, "Half-width of the ratio's clipping range.", above=0)
    entropy_weight: float = option(0.0, "Weight of the entropy bonus.", minimum=0)
    value_weight: float = option(0.5, "Weight of the squared value error.", minimum=0)
    initial_std: float = option(
        1.0, "Standard deviation of the first Gaussian policy.", minimum=1e-3, maximum=7
    )
    state_dependent_std: bool = option(False, "Whether the actor also predicts the deviation.")

    def init(self, key: jax.Array, problem: Environment) -> PPOState:
        actor_key, critic_key, env_key = jax.random.split(key, 3)
        actor, critic = self.init_networks(
            actor_key, critic_key, blank_observation(problem), problem.action_space
        )
        slots = self.init_slots(env_key, problem, actor)
        optimizer_state = self.make_optimizer().init((actor.params, critic.params))
        return PPOState(actor=actor, critic=critic, optimizer_state=optimizer_state, slots=slots)

    def init_networks(
        self, actor_key: jax.Array, critic_key: jax.Array, observation: Any, space: Box | Discrete
    ) -> tuple[Actor, Critic]:
        """The untrained actor and critic."""
        for_actor = self.normalizer(observation, self.actor_keys)
        for_critic = self.normalizer(observation, self.critic_keys)
        actor = self.init_actor(actor_key, for_actor, observation, space)
        return actor, Critic.create(critic_key, self.critic, for_critic, for_critic(observation))

    def init_actor(
        self, key: jax.Array, normalizer: ObservationNormalizer, example: Any, space: Box | Discrete
    ) -> Actor:
        """An untrained actor, for inputs like `example`."""
        return Actor.create(
            key,
            self.actor,
            normalizer,
            example,
            space,
            initial_std=self.initial_std,
            state_dependent_std=self.state_dependent_std,
        )

    def learn(
        self,
        key: jax.Array,
        state: PPOState,
        rollout: Transition,
        penalty: DistributionPenalty | None = None,
    ) -> tuple[PPOState, Metrics]:
        values, next_values = self.evaluate_states(state, rollout)
        advantages, targets = estimate_advantages(
            rollout, values, next_values, self.gamma, self.gae_lambda
        )
        state, samples = prepare_samples(state, rollout, advantages, targets)
        optimizer = self.make_optimizer()

        def with_params(params: Params) -> tuple[Actor, Critic]:
            return state.actor.replace(params=params[0]), state.critic.replace(params=params[1])

        def update(learner: tuple[Params, Any], batch: Any) -> tuple[Any, UpdateReport]:
            params, optimizer_state = learner
            gradient = jax.grad(lambda x: self.loss(*with_params(x), batch, penalty), has_aux=True)
            gradients, parts = gradient(params)
            params, optimizer_state, skipped = optimizer.update(params, gradients, optimizer_state)
            return (params, optimizer_state), UpdateReport(values=parts, skipped=skipped)

        rows, rows_in_a_batch = self.as_rows(state, rollout, samples)
        start = (state.actor.params, state.critic.params), state.optimizer_state
        (params, optimizer_state), reports = run_epochs(
            key, update, start, rows, self.num_epochs, rows_in_a_batch
        )
        actor, critic = with_params(params)
        state = state.replace(actor=actor.within_bounds(), critic=critic)
        return state.replace(optimizer_state=optimizer_state), reports.metrics()

    def evaluate_states(self, state: PPOState, rollout: Transition) -> tuple[jax.Array, jax.Array]:
        """The values of a [time, slot] rollout's observations, and of their true successors."""
        value_of = jax.vmap(jax.vmap(state.critic.value))
        return value_of(rollout.observation), value_of(rollout.next_observation)

    def as_rows(self, state: PPOState, rollout: Transition, samples: Samples) -> tuple[Any, int]:
        """The rows that are shuffled, and how many of them make a minibatch."""
        return samples, self.batch_size

    def loss(
        self, actor: Any, critic: Critic, batch: Any, penalty: DistributionPenalty | None = None
    ) -> Loss:
        """The loss on a minibatch of those rows, and its parts."""
        distribution = jax.vmap(actor.distribution)(batch.actor_inputs)
        log_ratios = jnp.where(
            batch.valid, distribution.log_prob(batch.sample) - batch.log_prob, 0.0
        )
        values = jax.vmap(critic.standardized_value)(batch.critic_inputs)
        per_sample = {
            "loss/policy": clipped_surrogate_loss(
                log_ratios=log_ratios, advantages=batch.advantage, clip_epsilon=self.clip_epsilon
            ),
            "loss/value": jnp.square(values - batch.value_target),
            "policy/entropy": distribution.entropy(),
            "policy/approx_kl": jnp.expm1(log_ratios) - log_ratios,
            "policy/clip_fraction": jnp.abs(jnp.expm1(log_ratios)) > self.clip_epsilon,
        }
        parts = {name: masked_mean(x, batch.valid) for name, x in per_sample.items()}
        total = (
            parts["loss/policy"]
            + self.value_weight * parts["loss/value"]
            - self.entropy_weight * parts["policy/entropy"]
        )
        if penalty is not None:
            parts["loss/penalty"] = masked_mean(penalty(distribution), batch.valid)
            total += parts["loss/penalty"]
        return total, parts

    def policy(self, state: PPOState) -> Actor:
        return state.actor
