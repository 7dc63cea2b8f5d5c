"""Runs a policy in a batch of environments. The only place where episodes end and restart."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import (
    Environment,
    Faults,
    Mean,
    Metrics,
    Policy,
    Record,
    host_waits,
    task_metrics,
    trees,
)
from jaxrl.core.batching import any_in_batch
from jaxrl.core.environment import abstract_key, no_action
from jaxrl.core.random_streams import fast_keys
from jaxrl.core.task_metrics import Totals

# A reset this short becomes a few kernels, which take a GPU no longer than a wait does.
_OPERATIONS_OF_A_CHEAP_RESET = 150
# A block waits twice and the loop of blocks once more, so shorter rollouts would gain nothing.
_FEWEST_STEPS_IN_A_BLOCK = 4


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

    def outcomes(self) -> dict[str, jax.Array]:
        """The rewards and the episodes' ends, by the keywords that functions of returns take."""
        ends = {"terminated": self.terminated, "truncated": self.truncated, "valid": self.valid}
        return {"rewards": self.reward, **ends}


class Episode(Record):
    """An episode under way."""

    env_state: Any
    observation: Any
    carry: Any
    last_reward: jax.Array
    total_reward: jax.Array
    length: jax.Array
    time_limit: jax.Array
    task_totals: Totals


class EnvSlot(Record):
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

    def totals(key: jax.Array, state: Any) -> Totals:
        outcome = env.step(key, trees.strongly_typed(state), no_action(env.action_space))[1]
        return task_metrics.of_step(outcome.reward_terms, outcome.metrics)

    return _begin_like(jax.eval_shape(totals, abstract_key(), start[0]), env, policy, start)


def _begin_like(
    totals: Totals, env: Environment, policy: Policy, start: tuple[Any, Any]
) -> Episode:
    episode = Episode(
        env_state=start[0],
        observation=start[1],
        carry=policy.initial_carry(),
        last_reward=jnp.zeros((), jnp.float32),
        total_reward=jnp.zeros((), jnp.float32),
        length=jnp.zeros((), jnp.int32),
        time_limit=jnp.array(env.episode_length, jnp.int32),
        task_totals=trees.zeros_like(totals),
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
    measured = task_metrics.of_step(outcome.reward_terms, outcome.metrics)
    episode = episode.replace(
        env_state=env_state,
        observation=outcome.observation,
        carry=decision.carry,
        last_reward=transition.reward,
        total_reward=episode.total_reward + transition.reward,
        length=length,
        task_totals=jax.tree.map(jnp.add, episode.task_totals, measured),
    )
    return trees.strongly_typed(episode), transition


def init_slots(
    key: jax.Array, env: Environment, policy: Policy, num_envs: int, *, stagger: bool
) -> EnvSlot:
    """A batch of slots, each at the start of an episode.

    With `stagger`, the first episodes are truncated at evenly spread times. Otherwise episodes of
    fixed length stay in step, and each short rollout shows only one phase of the task.
    """

    def init_slot(key: jax.Array, index: jax.Array) -> EnvSlot:
        first_key, reset_key = jax.random.split(key)
        episode = begin_episode(env, policy, env.reset(first_key))
        if stagger:
            time_limit = jnp.ceil((index + 1) / num_envs * env.episode_length).astype(jnp.int32)
            episode = episode.replace(time_limit=time_limit.clip(max=env.episode_length))
        return EnvSlot(
            episode=episode,
            next_start=trees.zeros_like((episode.env_state, episode.observation)),
            has_next_start=jnp.array(False),
            reset_key=reset_key,
        )

    return jax.vmap(init_slot)(jax.random.split(key, num_envs), jnp.arange(num_envs))


def collect(
    key: jax.Array, env: Environment, policy: Policy, slots: EnvSlot, num_steps: int
) -> tuple[EnvSlot, Transition, Metrics]:
    """Samples `num_steps` steps in every slot. Transitions have the axes [time, slot]."""
    keys = _step_keys(key, (num_steps, len(slots.has_next_start)))
    rollout = _choose_rollout(env, num_steps)
    slots, (transitions, (totals, of_task)) = rollout(policy, slots, keys)
    episodes, total_reward, total_length = totals.sum(axis=(0, 1))
    invalid = ~transitions.valid
    metrics: Metrics = {
        "train/return": Mean(total=total_reward, weight=episodes),
        "train/episode_length": Mean(total=total_length, weight=episodes),
        "nonfinite/transitions": Faults(count=invalid.sum(), attempts=invalid.size),
        **task_metrics.averaged("train", of_task),
    }
    return slots, transitions, metrics


def _step_keys(key: jax.Array, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Keys for the environment and the policy, all drawn at once."""
    env_key, policy_key = jax.random.split(key)
    # Environments keep JAX's default generator, which alone serves every distribution.
    return jax.random.split(env_key, shape), fast_keys(policy_key, shape)


def _choose_rollout(env: Environment, num_steps: int) -> Callable[..., tuple[EnvSlot, Any]]:
    """All give the same steps. They differ in when they draw the starts."""
    # A task on the host waits at every step anyway, and would pay for those that blocks discard.
    if not host_waits.branches_wait() or host_waits.calls_python(env.reset, abstract_key()):
        return functools.partial(_step_by_step, env, False)
    operations = host_waits.count_operations(env.reset, abstract_key())
    if operations <= _OPERATIONS_OF_A_CHEAP_RESET:
        return functools.partial(_step_by_step, env, True)
    if _block_length(env, num_steps) < _FEWEST_STEPS_IN_A_BLOCK:
        return functools.partial(_step_by_step, env, False)
    # JAX cannot reverse the loop of blocks. Beside a gradient, a reset without loops is cheap.
    reversible = functools.partial(_step_by_step, env, operations < math.inf)
    rollout = jax.custom_jvp(functools.partial(_in_blocks, env))
    rollout.defjvp(functools.partial(jax.jvp, reversible))
    return rollout


def _step_by_step(
    env: Environment, always_draws: bool, policy: Policy, slots: EnvSlot, keys: Any
) -> tuple[EnvSlot, Any]:
    def step(slot: EnvSlot, keys: tuple[jax.Array, jax.Array]) -> tuple[EnvSlot, Any]:
        episode, transition = interact(*keys, env, policy, slot.episode)
        totals, slot = _totals(env, episode, transition), slot.replace(episode=episode)
        if always_draws:
            slot = _with_next_start(env, slot)
        else:
            slot = _draw_if_any(transition.ended, env, slot)
        return _restart_if(transition.ended, env, policy, slot), (transition, totals)

    return jax.lax.scan(jax.vmap(step), slots, keys)


class _Lane(Record):
    """A slot that keeps its own place in the rollout."""

    slot: EnvSlot
    time: jax.Array
    is_stalled: jax.Array
    """Its episode has ended with no next start, so it sits out the rest of the block."""


def _in_blocks(env: Environment, policy: Policy, slots: EnvSlot, keys: Any) -> tuple[EnvSlot, Any]:
    """Draws starts only between blocks of steps, for the slots that may need them in the next.

    A slot that runs out all the same falls behind, and more blocks run until it has caught up. It
    uses the keys of its own time, so that changes nothing.
    """
    num_steps, num_envs = keys[0].shape
    length, own = _block_length(env, num_steps), jnp.arange(num_envs)

    @jax.jit  # So that finding the rows' shapes does not trace the environment again.
    @jax.vmap
    def step(lane: _Lane, keys: tuple[jax.Array, jax.Array]) -> tuple[_Lane, Any]:
        episode, transition = interact(*keys, env, policy, lane.slot.episode)
        ended, is_ready = transition.ended, lane.slot.has_next_start
        after = _Lane(
            slot=_restart_if(ended & is_ready, env, policy, lane.slot.replace(episode=episode)),
            time=lane.time + 1,
            is_stalled=ended & ~is_ready,
        )
        moves = ~lane.is_stalled & (lane.time < num_steps)
        is_early = moves & ended & (episode.length < episode.time_limit)
        return trees.select(moves, after, lane), (
            (transition, _totals(env, episode, transition)),
            jnp.where(moves, lane.time, num_steps),
            jnp.where(is_early, episode.length, jnp.inf),
        )

    def step_all(lanes: _Lane, _: None = None) -> Any:
        times = lanes.time.clip(max=num_steps - 1)
        return step(lanes, jax.tree.map(lambda x: x[times, own], keys))

    def prepare(lane: _Lane, shortest: jax.Array) -> _Lane:
        """A time limit is known. Where episodes end early, expect one half as long as was seen."""
        episode = lane.slot.episode
        may_end = episode.length + length >= jnp.minimum(episode.time_limit, shortest / 2)
        slot = _draw_if_any(lane.is_stalled | may_end, env, lane.slot)
        slot = _restart_if(lane.is_stalled, env, policy, slot)
        return lane.replace(slot=slot, is_stalled=jnp.array(False))

    def block(loop: tuple[_Lane, Any]) -> tuple[_Lane, Any]:
        lanes, (rows, times, early_lengths) = jax.lax.scan(step_all, loop[0], length=length)
        rollout = jax.tree.map(lambda x, new: x.at[times, own].set(new, mode="drop"), loop[1], rows)
        return jax.vmap(prepare, (0, None))(lanes, early_lengths.min()), rollout

    lanes = _Lane(slot=slots, time=jnp.zeros_like(own), is_stalled=jnp.zeros(num_envs, bool))
    row = jax.eval_shape(step_all, lanes)[1][0]
    blank = jax.tree.map(lambda x: jnp.zeros((num_steps, *x.shape), x.dtype), row)
    with host_waits.usual_turns(math.ceil(num_steps / length)):
        lanes, rollout = jax.lax.while_loop(
            lambda loop: any_in_batch(loop[0].time < num_steps), block, (lanes, blank)
        )
    return lanes.slot, rollout


def _block_length(env: Environment, num_steps: int) -> int:
    """One start must last a slot for a whole block."""
    return min(host_waits.block_length(num_steps), int(env.episode_length))


def _totals(env: Environment, episode: Episode, transition: Transition) -> tuple[jax.Array, Any]:
    """The count, return, length and task's metrics of the episode, if this step completes it."""
    # Staggered first episodes would bias the training return towards short ones.
    complete = transition.ended & transition.valid & (episode.time_limit == env.episode_length)
    totals = jnp.where(complete, jnp.array([1, episode.total_reward, episode.length]), 0)
    return totals, task_metrics.of_episodes(episode.task_totals, complete)


def _with_next_start(env: Environment, slot: EnvSlot) -> EnvSlot:
    key, reset_key = jax.random.split(slot.reset_key)
    start = trees.strongly_typed(env.reset_if(key, ~slot.has_next_start))
    start, reset_key = trees.select(
        slot.has_next_start, (slot.next_start, slot.reset_key), (start, reset_key)
    )
    return slot.replace(next_start=start, has_next_start=jnp.array(True), reset_key=reset_key)


def _draw_if_any(needs_start: jax.Array, env: Environment, slot: EnvSlot) -> EnvSlot:
    ran_out = any_in_batch(needs_start & ~slot.has_next_start)
    return jax.lax.cond(ran_out, functools.partial(_with_next_start, env), lambda x: x, slot)


def _restart_if(ended: jax.Array, env: Environment, policy: Policy, slot: EnvSlot) -> EnvSlot:
    fresh = _begin_like(slot.episode.task_totals, env, policy, slot.next_start)
    return slot.replace(
        episode=trees.select(ended, fresh, slot.episode),
        has_next_start=slot.has_next_start & ~ended,
    )
