"""PPO's state, and a rollout made ready for its loss."""

from typing import Any

import jax

from jaxrl.core import Record
from jaxrl.core.trees import merge_leading_axes
from jaxrl.rl.actors import Actor
from jaxrl.rl.collector import EnvSlot, Transition
from jaxrl.rl.critics import Critic
from jaxrl.rl.policy_gradient import standardize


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
