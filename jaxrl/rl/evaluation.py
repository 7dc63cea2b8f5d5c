"""Scores a policy on whole episodes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import (
    Box,
    ConfigError,
    Environment,
    Faults,
    Metrics,
    Policy,
    Record,
    checked,
    describe,
    host_waits,
    task_metrics,
    trees,
)
from jaxrl.core.batching import any_in_batch
from jaxrl.core.environment import check_environment
from jaxrl.core.problem import StaticProblem
from jaxrl.core.random_streams import MAX_SEED, Stream, stream_key
from jaxrl.rl.collector import Episode, Transition, begin_episode, interact
from jaxrl.rl.smoothness import MAX_SCORED_STEPS, action_change, smoothness_score

MAX_EPISODES = 1_000_000
_EPISODES_AT_ONCE = 1024
_RECORDED_STEPS_AT_ONCE = 2**20
_OUTCOMES = ("returns", "lengths", "nonfinite", "discounted_returns")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One entry per episode."""

    returns: np.ndarray
    lengths: np.ndarray
    nonfinite: np.ndarray
    """Whether a NaN or a diverged simulation ended the episode. Its return is then the worst."""
    smoothness: np.ndarray | None = None
    """`jaxrl.control.smoothness_score`, for continuous actions and at most 65,536 steps."""
    action_change: np.ndarray | None = None
    """The mean of |a_{t+1} - a_t|, wherever there is a `smoothness`."""
    discounted_returns: np.ndarray | None = None
    """Σ γᵗ rₜ, if there is a γ."""
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """The task's `reward/NAME`, `total/NAME` and `mean/NAME`. NaN where an episode has none."""


class EpisodeResult(Record):
    """A batch of finished episodes."""

    returns: jax.Array
    lengths: jax.Array
    nonfinite: jax.Array
    trace: Any
    """What was recorded, with the axes [episode, time]. Only the `valid_steps` mean anything."""
    discounted_returns: Any = None
    of_task: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    """Its reward terms and metrics. An episode that was not finite has NaN."""

    @property
    def valid_steps(self) -> jax.Array:
        """The lengths without a last step that was not finite."""
        return self.lengths - self.nonfinite

    def metrics(self) -> Metrics:
        """What every control algorithm's `evaluate` reports."""
        return {
            "eval/return": self.returns.mean(),
            "eval/episode_length": self.lengths.mean(),
            "eval/nonfinite_episodes": Faults(
                count=self.nonfinite.sum(), attempts=len(self.returns)
            ),
            **task_metrics.averaged("eval", self.of_task),
        }


def evaluate(
    policy: Policy,
    env: Environment,
    *,
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
    gamma: float | None = None,
) -> Evaluation:
    """Plays whole episodes from starts that training, and its evaluations, never drew.

    `gamma` adds discounted returns. A CVaR policy brings its own, as the default.
    """
    gamma = policy._own_gamma() if gamma is None else gamma
    gamma = checked("gamma", gamma, float | None, minimum=0, maximum=1)
    episodes = checked("episodes", episodes, int, minimum=1, maximum=MAX_EPISODES)
    keys = _test_keys(seed, episodes)
    check_policy_fits(policy, env)
    static_env = StaticProblem(env)
    at_once = _EPISODES_AT_ONCE
    if _has_smoothness(env):
        at_once = min(at_once, _RECORDED_STEPS_AT_ONCE // int(env.episode_length))
    parts = [
        _score(keys[first : first + at_once], static_env, policy, deterministic, gamma)
        for first in range(0, episodes, at_once)
    ]
    played, scores = jax.tree.map(lambda *values: np.concatenate(values), *parts)
    if played.nonfinite.any():
        played = jax.tree.map(np.array, _with_failures_at_worst(played, env, gamma))
    outcomes = {name: getattr(played, name) for name in _OUTCOMES}
    return Evaluation(**scores, **outcomes, metrics=played.of_task)


def check_policy_fits(policy: Policy, env: Environment) -> Any:
    """Refuses a policy of another task; returns the abstract observation."""
    if policy.batch_shape(observation := check_environment(env)):
        raise ConfigError(f"The observations of {env.name} have more axes than the policy takes.")
    if getattr(policy, "action_space", env.action_space) != env.action_space:
        raise ConfigError(
            f"The policy was not trained for actions in {describe(env.action_space)}."
        )
    policy._check_task(env)
    return observation


def unfold_episode(
    policy: Policy, env: Environment, *, seed: int, deterministic: bool
) -> Iterator[Episode]:
    """The first episode of `evaluate`, step by step from Python. It stops before any NaN."""
    check_policy_fits(policy, env)
    reset_key, play_key = jax.random.split(_test_keys(seed, 1)[0])
    step = jax.jit(functools.partial(_take_step, env, deterministic))
    yield (episode := begin_episode(env, policy, jax.jit(env.reset)(reset_key)))
    while True:
        episode, transition = step(play_key, policy, episode)
        if transition.valid:
            yield episode
        if transition.ended:
            return


def episode_metrics(key: jax.Array, env: Environment, policy: Policy, episodes: int) -> Metrics:
    """What an algorithm's `evaluate` returns: the scores of so many deterministic episodes."""
    return play(jax.random.split(key, episodes), env, policy).metrics()


def play(
    keys: jax.Array,
    env: Environment,
    policy: Policy,
    *,
    deterministic: bool = True,
    record: Callable[[Transition], Any] = lambda transition: (),
    gamma: Any = None,
) -> EpisodeResult:
    """Plays one episode for each key, keeping what `record` picks from every step."""
    play_one = functools.partial(_play_one, env, policy, deterministic, record, gamma)
    return _with_failures_at_worst(jax.vmap(play_one)(keys), env, gamma)


def chatter(actions: jax.Array, valid_steps: jax.Array) -> dict[str, jax.Array]:
    """Both measures of each episode's recorded actions."""

    def measure(episode: tuple[jax.Array, jax.Array]) -> dict[str, jax.Array]:
        return {"smoothness": smoothness_score(*episode), "action_change": action_change(*episode)}

    return dict(jax.lax.map(measure, (actions, valid_steps)))


def _test_keys(seed: int, episodes: int) -> jax.Array:
    seed = checked("seed", seed, int, minimum=0, maximum=MAX_SEED)
    return jax.random.split(stream_key(seed, Stream.TEST), episodes)


def _take_step(
    env: Environment, deterministic: bool, key: jax.Array, policy: Policy, episode: Episode
) -> tuple[Episode, Transition]:
    env_key, policy_key = jax.random.split(jax.random.fold_in(key, episode.length))
    return interact(env_key, None if deterministic else policy_key, env, policy, episode)


def _has_smoothness(env: Environment) -> bool:
    return isinstance(env.action_space, Box) and env.episode_length <= MAX_SCORED_STEPS


@functools.partial(jax.jit, static_argnames=("env", "deterministic"))
def _score(
    keys: jax.Array, env: StaticProblem, policy: Policy, deterministic: bool, gamma: Any
) -> tuple[EpisodeResult, dict[str, jax.Array]]:
    is_scored = _has_smoothness(env.problem)

    def record(transition: Transition) -> Any:
        return transition.action.ravel() if is_scored else ()

    play_one = functools.partial(_play_one, env.problem, policy, deterministic, record, gamma)
    played = jax.vmap(play_one)(keys)
    return played.replace(trace=()), chatter(played.trace, played.valid_steps) if is_scored else {}


def _with_failures_at_worst(played: EpisodeResult, env: Environment, gamma: Any) -> EpisodeResult:
    """Where steps cost, the return so far would reward an episode for breaking the simulation.

    So it gets the lowest return of the task's range. Without one, its remaining steps cost what
    those of the costliest episode did, and it is no better than the worst whole episode.
    """
    ends, taken, limit = env.score_range, played.valid_steps, int(env.episode_length)
    reward = jnp.min(played.returns / jnp.maximum(taken, 1), initial=0)
    if ends:
        reward = jnp.minimum(reward, ends[0] / limit)

    def charged(returns: jax.Array, steps_left: jax.Array) -> jax.Array:
        worst_whole = jnp.min(returns, where=~played.nonfinite, initial=jnp.inf)
        completed = jnp.minimum(returns + reward * steps_left, worst_whole)
        return jnp.where(played.nonfinite, completed, returns)

    if gamma is not None:
        gamma = jnp.float32(gamma)
        rest = (gamma ** taken.astype(jnp.float32) - gamma**limit) / (1 - gamma)
        discounted = charged(played.discounted_returns, jnp.where(gamma < 1, rest, limit - taken))
        played = played.replace(discounted_returns=discounted)
    if ends:
        return played.replace(returns=jnp.where(played.nonfinite, ends[0], played.returns))
    return played.replace(returns=charged(played.returns, limit - taken))


class _Progress(Record):
    episode: Episode
    ended: jax.Array
    nonfinite: jax.Array
    discounted_return: jax.Array


def _play_one(
    env: Environment,
    policy: Policy,
    deterministic: bool,
    record: Callable[[Transition], Any],
    gamma: Any,
    key: jax.Array,
) -> EpisodeResult:
    reset_key, play_key = jax.random.split(key)

    @jax.jit  # So that finding the record's shapes does not trace the environment again.
    def advance(progress: _Progress) -> tuple[_Progress, Any]:
        episode = progress.episode
        weight = 0 if gamma is None else jnp.float32(gamma) ** episode.length.astype(jnp.float32)
        episode, transition = _take_step(env, deterministic, play_key, policy, episode)
        after = _Progress(
            episode=episode,
            ended=transition.ended,
            nonfinite=~transition.valid,
            discounted_return=progress.discounted_return + weight * transition.reward,
        )
        return trees.select(progress.ended, progress, after), record(transition)

    def step(loop: tuple[_Progress, Any, jax.Array]) -> tuple[_Progress, Any, jax.Array]:
        progress, trace, time = loop
        progress, row = advance(progress)
        return progress, jax.tree.map(lambda rows, x: rows.at[time].set(x), trace, row), time + 1

    episode = begin_episode(env, policy, env.reset(reset_key))
    no, zero = jnp.array(False), jnp.zeros((), jnp.float32)
    start = _Progress(episode=episode, ended=no, nonfinite=no, discounted_return=zero)
    steps, row = int(env.episode_length), advance.eval_shape(start)[1]
    blank = jax.tree.map(lambda x: jnp.zeros((steps, *x.shape), x.dtype), row)
    end, trace, _ = _until_all_end(step, (start, blank, jnp.zeros((), jnp.int32)), steps)
    return EpisodeResult(
        returns=end.episode.total_reward,
        lengths=end.episode.length,
        nonfinite=end.nonfinite,
        trace=trace,
        discounted_returns=None if gamma is None else end.discounted_return,
        of_task=task_metrics.of_episodes(end.episode.task_totals, ~end.nonfinite),
    )


def _until_all_end(step: Callable[[Any], Any], start: Any, most_steps: int) -> Any:
    def goes_on(loop: Any) -> jax.Array:
        return any_in_batch(~loop[0].ended)

    if not host_waits.branches_wait():
        return jax.lax.while_loop(goes_on, step, start)
    # A step too many changes nothing, and a row beyond the end of the trace is dropped.
    length = host_waits.block_length(most_steps)
    block = functools.partial(jax.lax.fori_loop, 0, length, lambda _, loop: step(loop))
    with host_waits.usual_turns(-(-most_steps // length)):
        return jax.lax.while_loop(goes_on, block, start)
