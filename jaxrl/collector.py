"""Runs a policy in a batch of environments. The only place where episodes end and restart."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import trees
from jaxrl.batching import any_in_batch
from jaxrl.environment import Environment
from jaxrl.metrics import Faults, Mean, Metrics
from jaxrl.policy import Policy
from jaxrl.random_streams import fast_keys
from jaxrl.record import Record


class Transition(Record):
    """One step of experience. `next_observation` is the true successor, never a reset."""

    observation: Any
    action: jax.Array
    extras: Any
    reward: jax.Array
    next_observation: Any
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array
    """False if the step held a NaN or an infinity. Its data is then zero, and its episode ends."""

    @property
    def ended(self) -> jax.Array:
        """Whether this is its episode's last step."""
        return self.terminated | self.truncated | ~self.valid


class Episode(Record):
    """An episode under way."""

    env_state: Any
    observation: Any
    carry: Any
    last_reward: jax.Array
    total_reward: jax.Array
    length: jax.Array
    time_limit: jax.Array


class Slot(Record):
    """One of the parallel environments, and the start of its next episode.

    A batched reset costs most engines as much for one slot as for all. So when any slot runs out,
    every slot without a next start draws one, and resets run about once an episode, not at every
    step. Each start is used once, and depends only on the slot's own key.
    """

    episode: Episode
    next_start: tuple[Any, Any]
    has_next_start: jax.Array
    reset_key: jax.Array


def begin_episode(env: Environment, policy: Policy, start: tuple[Any, Any]) -> Episode:
    """An episode at its first step, from what `env.reset` returned."""
    episode = Episode(
        env_state=start[0],
        observation=start[1],
        carry=policy.initial_carry(),
        last_reward=jnp.zeros((), jnp.float32),
        total_reward=jnp.zeros((), jnp.float32),
        length=jnp.zeros((), jnp.int32),
        time_limit=jnp.array(env.episode_length, jnp.int32),
    )
    return trees.strongly_typed(episode)


def interact(
    env_key: jax.Array,
    policy_key: jax.Array | None,
    env: Environment,
    policy: Policy,
    episode: Episode,
) -> tuple[Episode, Transition]:
    """Takes one step of one episode; without a `policy_key`, a deterministic one."""
    decision = policy.act(policy_key, episode.carry, episode.observation, episode.last_reward)
    env_state, outcome = env.step(env_key, episode.env_state, decision.action)
    data = {
        "observation": episode.observation,
        "action": decision.action,
        "extras": decision.extras,
        "reward": jnp.asarray(outcome.reward, jnp.float32),
        "next_observation": outcome.observation,
    }
    valid = trees.all_finite(data)
    length = episode.length + 1
    transition = Transition(
        # Selected away, not multiplied: 0 * NaN is NaN.
        **trees.select(valid, data, trees.zeros_like(data)),
        terminated=jnp.asarray(outcome.terminated, bool),
        truncated=jnp.asarray(outcome.truncated, bool) | (length >= episode.time_limit),
        valid=valid,
    )
    episode = episode.replace(
        env_state=env_state,
        observation=outcome.observation,
        carry=decision.carry,
        last_reward=transition.reward,
        total_reward=episode.total_reward + transition.reward,
        length=length,
    )
    return trees.strongly_typed(episode), transition


def init_slots(
    key: jax.Array, env: Environment, policy: Policy, num_envs: int, *, stagger: bool
) -> Slot:
    """A batch of slots, each at the start of an episode.

    With `stagger`, the first episodes are truncated at evenly spread times. Otherwise episodes of
    fixed length stay in step, and each short rollout shows only one phase of the task.
    """

    def init_slot(key: jax.Array, index: jax.Array) -> Slot:
        first_key, reset_key = jax.random.split(key)
        episode = begin_episode(env, policy, env.reset(first_key))
        if stagger:
            time_limit = jnp.ceil((index + 1) / num_envs * env.episode_length).astype(jnp.int32)
            episode = episode.replace(time_limit=time_limit.clip(max=env.episode_length))
        return Slot(
            episode=episode,
            next_start=trees.zeros_like((episode.env_state, episode.observation)),
            has_next_start=jnp.array(False),
            reset_key=reset_key,
        )

    return jax.vmap(init_slot)(jax.random.split(key, num_envs), jnp.arange(num_envs))


def collect(
    key: jax.Array, env: Environment, policy: Policy, slots: Slot, num_steps: int
) -> tuple[Slot, Transition, Metrics]:
    """Samples `num_steps` steps in every slot. Transitions have the axes [time, slot]."""

    def step(slot: Slot, keys: tuple[jax.Array, jax.Array]) -> tuple[Slot, Any]:
        episode, transition = interact(*keys, env, policy, slot.episode)
        # Staggered first episodes would bias the training return towards short ones.
        complete = transition.ended & transition.valid & (episode.time_limit == env.episode_length)
        totals = jnp.where(complete, jnp.array([1, episode.total_reward, episode.length]), 0)
        slot = _restart_if(transition.ended, env, policy, slot.replace(episode=episode))
        return slot, (transition, totals)

    keys = _step_keys(key, (num_steps, len(slots.has_next_start)))
    slots, (transitions, totals) = jax.lax.scan(jax.vmap(step), slots, keys)
    episodes, total_reward, total_length = totals.sum(axis=(0, 1))
    invalid = ~transitions.valid
    metrics: Metrics = {
        "train/return": Mean(total=total_reward, weight=episodes),
        "train/episode_length": Mean(total=total_length, weight=episodes),
        "nonfinite/transitions": Faults(count=invalid.sum(), attempts=invalid.size),
    }
    return slots, transitions, metrics


def _step_keys(key: jax.Array, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Keys for the environment and the policy, all drawn at once."""
    env_key, policy_key = jax.random.split(key)
    # Environments keep JAX's default generator, which alone serves every distribution.
    return jax.random.split(env_key, shape), fast_keys(policy_key, shape)


def _restart_if(ended: jax.Array, env: Environment, policy: Policy, slot: Slot) -> Slot:
    def draw_next_start(slot: Slot) -> Slot:
        key, reset_key = jax.random.split(slot.reset_key)
        start = trees.strongly_typed(env.reset_if(key, ~slot.has_next_start))
        start, reset_key = trees.select(
            slot.has_next_start, (slot.next_start, slot.reset_key), (start, reset_key)
        )
        return slot.replace(next_start=start, has_next_start=jnp.array(True), reset_key=reset_key)

    ran_out = any_in_batch(ended & ~slot.has_next_start)
    slot = jax.lax.cond(ran_out, draw_next_start, lambda slot: slot, slot)
    return slot.replace(
        episode=trees.select(ended, begin_episode(env, policy, slot.next_start), slot.episode),
        has_next_start=slot.has_next_start & ~ended,
    )
