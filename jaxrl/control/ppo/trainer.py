"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import option
from jaxrl.core.environment import Environment, check_environment
from jaxrl.core.metrics import Faults, Mean, Metrics, finite_mean
from jaxrl.core.record import Record
from jaxrl.core.trees import merge_leading_axes, zeros_like
from jaxrl.nn.networks import MLP, Network, Params
from jaxrl.nn.normalizer import ObservationNormalizer, select_keys
from jaxrl.nn.optimizer import Optimizer
from jaxrl.nn.optimizer_options import ScheduleOptions
from jaxrl.rl import collector
from jaxrl.rl.collector import EnvSlot, Transition
from jaxrl.rl.evaluation import episode_metrics
from jaxrl.rl.policy_gradient import (
    clipped_surrogate_loss,
    generalized_advantages,
    masked_mean,
    standardize,
)
from jaxrl.rl.shuffling import check_minibatches, permutations
from jaxrl.rl.stochastic_actor import Actor, Critic

DistributionPenalty = Callable[[Any], jax.Array]
"""A further loss for each sample, from a batch of the actor's distributions."""


class PPOState(Record):
    """Everything that PPO needs to continue."""

    actor: Actor
    critic: Critic
    optimizer_state: Any
    slots: EnvSlot


class Samples(Record):
    """A rollout ready for the loss, one row per transition."""

    actor_inputs: Any
    critic_inputs: Any
    sample: jax.Array
    log_prob: jax.Array
    advantage: jax.Array
    value_target: jax.Array
    valid: jax.Array


class PPO(Algorithm, ScheduleOptions):
    """PPO with a clipped objective, for continuous and discrete actions."""

    name: ClassVar[str] = "ppo"
    optimizer_settings: ClassVar[dict[str, Any]] = {"epsilon": 1e-5}

    num_envs: int = option(128, "Parallel environments in each run.", minimum=1)
    unroll_length: int = option(32, "Steps of each environment in a rollout.", minimum=1)
    num_epochs: int = option(4, "Passes over each rollout.", minimum=1)
    batch_size: int = option(512, "Transitions in a minibatch; must divide the rollout.", minimum=1)
    learning_rate: float = option(1e-3, "The step size at the start.", minimum=0)
    decay_steps: float = option(
        0.0, "Environment steps over which the rate falls; 0 keeps it.", minimum=0
    )
    final_rate_fraction: float = option(
        0.1, "Share of the rate that remains after `decay_steps`.", minimum=0, maximum=1
    )
    gamma: float = option(0.99, "Discount factor.", minimum=0, maximum=1)
    gae_lambda: float = option(0.95, "Decay of the advantage trace.", minimum=0, maximum=1)
    clip_epsilon: float = option(0.2, "Half-width of the ratio's clipping range.", above=0)
    entropy_weight: float = option(0.0, "Weight of the entropy bonus.", minimum=0)
    value_weight: float = option(0.5, "Weight of the squared value error.", minimum=0)
    max_grad_norm: float = option(1.0, "Limit on the norm of the whole gradient.", above=0)
    initial_std: float = option(
        1.0, "Standard deviation of the first Gaussian policy.", minimum=1e-3, maximum=7
    )
    state_dependent_std: bool = option(False, "Whether the actor also predicts the deviation.")
    normalize_observations: bool = option(True, "Standardise inputs by running statistics.")
    stagger_resets: bool = option(True, "Cut the first episodes short, so that later ones overlap.")
    actor: Network = option(MLP(), "The policy's hidden layers.")
    critic: Network = option(MLP(), "The value function's hidden layers.")
    actor_keys: tuple[str, ...] | None = option(None, "Observation entries for the actor; or all.")
    critic_keys: tuple[str, ...] | None = option(
        None, "Observation entries for the critic; or all."
    )
    eval_episodes: int = option(16, "Episodes in each evaluation.", minimum=1)

    def validate(self) -> None:
        check_minibatches(self.num_envs, self.unroll_length, self.batch_size)

    def check(self, problem: Environment) -> None:
        observation = check_environment(problem)
        select_keys(observation, self.actor_keys)
        select_keys(observation, self.critic_keys)

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.unroll_length

    def init(self, key: jax.Array, problem: Environment) -> PPOState:
        actor_key, critic_key, env_key = jax.random.split(key, 3)
        observation = zeros_like(jax.eval_shape(problem.reset, key)[1])

        def normalizer(keys: tuple[str, ...] | None) -> ObservationNormalizer:
            return ObservationNormalizer.create(observation, keys, self.normalize_observations)

        actor = Actor.create(
            actor_key,
            self.actor,
            normalizer(self.actor_keys),
            observation,
            problem.action_space,
            initial_std=self.initial_std,
            state_dependent_std=self.state_dependent_std,
        )
        critic = Critic.create(critic_key, self.critic, normalizer(self.critic_keys), observation)
        slots = collector.init_slots(
            env_key, problem, actor, self.num_envs, stagger=self.stagger_resets
        )
        optimizer_state = self.make_optimizer().init((actor.params, critic.params))
        return PPOState(actor=actor, critic=critic, optimizer_state=optimizer_state, slots=slots)

    def step(
        self, key: jax.Array, problem: Environment, state: PPOState, iteration: jax.Array
    ) -> tuple[PPOState, Metrics]:
        rollout_key, shuffle_key = jax.random.split(key)
        slots, rollout, rollout_metrics = collector.collect(
            rollout_key, problem, state.actor, state.slots, self.unroll_length
        )
        state = state.replace(slots=slots)
        state, update_metrics = learn(self, shuffle_key, state, rollout, iteration)
        return state, {**rollout_metrics, **update_metrics}

    def evaluate(self, key: jax.Array, problem: Environment, state: PPOState) -> Metrics:
        return episode_metrics(key, problem, state.actor, self.eval_episodes)

    def policy(self, state: PPOState) -> Actor:
        return state.actor


def learn(
    ppo: PPO,
    key: jax.Array,
    state: PPOState,
    rollout: Transition,
    iteration: jax.Array,
    penalty: DistributionPenalty | None = None,
) -> tuple[PPOState, Metrics]:
    """All of an iteration that follows its rollout."""
    advantages, targets = estimate_advantages(ppo, state.critic, rollout)
    state, samples = prepare_samples(state, rollout, advantages, targets)
    return run_epochs(ppo, key, state, samples, ppo.scheduled(iteration).make_optimizer(), penalty)


def estimate_advantages(
    ppo: PPO, critic: Critic, rollout: Transition
) -> tuple[jax.Array, jax.Array]:
    """The advantages and value targets of a [time, slot] rollout."""
    value_of = jax.vmap(jax.vmap(critic.value))
    values, next_values = value_of(rollout.observation), value_of(rollout.next_observation)
    return advantages_from(ppo, rollout, values, next_values)


def advantages_from(
    ppo: PPO, rollout: Transition, values: jax.Array, next_values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The same, given the values of its observations and of their successors."""
    advantages = generalized_advantages(
        rewards=rollout.reward,
        values=values,
        next_values=next_values,
        terminated=rollout.terminated,
        truncated=rollout.truncated,
        valid=rollout.valid,
        gamma=ppo.gamma,
        gae_lambda=ppo.gae_lambda,
    )
    return advantages, values + advantages


def prepare_samples(
    state: PPOState, rollout: Transition, advantages: jax.Array, targets: jax.Array
) -> tuple[PPOState, Samples]:
    """Adds a rollout to the running statistics, then standardises it once for all epochs."""
    rollout, advantages, targets = merge_leading_axes((rollout, advantages, targets))
    observations, valid = rollout.observation, rollout.valid
    actor = state.actor.replace(normalizer=state.actor.normalizer.update(observations, valid))
    critic = state.critic.observe(observations, targets, valid)
    samples = Samples(
        actor_inputs=actor.normalizer(observations),
        critic_inputs=critic.normalizer(observations),
        sample=rollout.extras["sample"],
        log_prob=rollout.extras["log_prob"],
        advantage=standardize(advantages, valid),
        value_target=critic.target_moments.normalize(targets),
        valid=valid,
    )
    return state.replace(actor=actor, critic=critic), samples


def loss(
    ppo: PPO,
    actor: Actor,
    critic: Critic,
    batch: Samples,
    penalty: DistributionPenalty | None = None,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The loss on a minibatch, and its parts."""
    distribution = jax.vmap(actor.distribution)(batch.actor_inputs)
    log_ratios = jnp.where(batch.valid, distribution.log_prob(batch.sample) - batch.log_prob, 0.0)
    values = jax.vmap(critic.standardized_value)(batch.critic_inputs)
    per_sample = {
        "loss/policy": clipped_surrogate_loss(
            log_ratios=log_ratios, advantages=batch.advantage, clip_epsilon=ppo.clip_epsilon
        ),
        "loss/value": jnp.square(values - batch.value_target),
        "policy/entropy": distribution.entropy(),
        "policy/approx_kl": jnp.expm1(log_ratios) - log_ratios,
        "policy/clip_fraction": jnp.abs(jnp.expm1(log_ratios)) > ppo.clip_epsilon,
    }
    parts = {name: masked_mean(x, batch.valid) for name, x in per_sample.items()}
    total = (
        parts["loss/policy"]
        + ppo.value_weight * parts["loss/value"]
        - ppo.entropy_weight * parts["policy/entropy"]
    )
    if penalty is not None:
        parts["loss/penalty"] = masked_mean(penalty(distribution), batch.valid)
        total += parts["loss/penalty"]
    return total, parts


def run_epochs(
    ppo: PPO,
    key: jax.Array,
    state: PPOState,
    samples: Samples,
    optimizer: Optimizer,
    penalty: DistributionPenalty | None = None,
) -> tuple[PPOState, Metrics]:
    """Descends the loss over shuffled minibatches."""

    def loss_on(actor: Actor, critic: Critic, rows: jax.Array) -> tuple[jax.Array, Any]:
        return loss(ppo, actor, critic, jax.tree.map(lambda x: x[rows], samples), penalty)

    orders = permutations(key, ppo.num_epochs, ppo.steps_per_iteration)
    return descend(ppo, state, loss_on, orders.reshape(-1, ppo.batch_size), optimizer)


def descend(
    ppo: PPO,
    state: PPOState,
    loss_on: Callable[[Actor, Critic, jax.Array], tuple[jax.Array, Any]],
    minibatches: jax.Array,
    optimizer: Optimizer,
) -> tuple[PPOState, Metrics]:
    """One update for each row of indices in `minibatches`."""

    def with_params(params: Params) -> tuple[Actor, Critic]:
        return state.actor.replace(params=params[0]), state.critic.replace(params=params[1])

    def update(carry: tuple[Params, Any], rows: jax.Array) -> tuple[tuple[Params, Any], Any]:
        params, optimizer_state = carry
        gradients, parts = jax.grad(lambda p: loss_on(*with_params(p), rows), has_aux=True)(params)
        params, optimizer_state, skipped = optimizer.update(params, gradients, optimizer_state)
        return (params, optimizer_state), (parts, skipped)

    start = (state.actor.params, state.critic.params), state.optimizer_state
    (params, optimizer_state), (parts, skipped) = jax.lax.scan(update, start, minibatches)
    actor, critic = with_params(params)
    metrics: dict[str, Mean | Faults] = {name: finite_mean(x) for name, x in parts.items()}
    metrics["nonfinite/updates"] = Faults(count=skipped.sum(), attempts=skipped.size)
    actor = actor.within_bounds()
    return state.replace(actor=actor, critic=critic, optimizer_state=optimizer_state), metrics
