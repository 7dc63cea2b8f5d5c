"""Scores a policy on whole episodes."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import trees
from jaxrl.batching import any_in_batch
from jaxrl.collector import Episode, begin_episode, interact
from jaxrl.config import checked, describe
from jaxrl.environment import Environment, check_environment
from jaxrl.errors import ConfigError
from jaxrl.metrics import Faults, Metrics
from jaxrl.policy import Policy
from jaxrl.problem import StaticProblem
from jaxrl.random_streams import MAX_SEED, Stream, stream_key

MAX_EPISODES = 1_000_000
_EPISODES_AT_ONCE = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One entry per episode."""

    returns: np.ndarray
    lengths: np.ndarray
    nonfinite: np.ndarray
    """Whether a NaN or a diverged simulation ended the episode. Its return stops there."""


def evaluate(
    policy: Policy,
    env: Environment,
    *,
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
) -> Evaluation:
    """Plays whole episodes from starts that training, and its evaluations, never drew."""
    episodes = checked("episodes", episodes, int, minimum=1, maximum=MAX_EPISODES)
    key = stream_key(checked("seed", seed, int, minimum=0, maximum=MAX_SEED), Stream.TEST)
    if policy.batch_shape(check_environment(env)):
        raise ConfigError(f"The observations of {env.name} have more axes than the policy takes.")
    if getattr(policy, "action_space", env.action_space) != env.action_space:
        raise ConfigError(
            f"The policy was not trained for actions in {describe(env.action_space)}."
        )
    keys, static_env = jax.random.split(key, episodes), StaticProblem(env)
    parts = [
        _play_compiled(keys[first : first + _EPISODES_AT_ONCE], static_env, policy, deterministic)
        for first in range(0, episodes, _EPISODES_AT_ONCE)
    ]
    returns, lengths, nonfinite = map(np.concatenate, zip(*parts, strict=True))
    return Evaluation(returns=returns, lengths=lengths, nonfinite=nonfinite)


def evaluation_metrics(key: jax.Array, env: Environment, policy: Policy, episodes: int) -> Metrics:
    """What a control algorithm's `evaluate` reports: means over deterministic episodes."""
    returns, lengths, nonfinite = _play(jax.random.split(key, episodes), env, policy, True)
    return {
        "eval/return": returns.mean(),
        "eval/episode_length": lengths.mean(),
        "eval/nonfinite_episodes": Faults(count=nonfinite.sum(), attempts=episodes),
    }


def _play(
    keys: jax.Array, env: Environment, policy: Policy, deterministic: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    return jax.vmap(functools.partial(_play_one, env, policy, deterministic))(keys)


@functools.partial(jax.jit, static_argnames=("env", "deterministic"))
def _play_compiled(
    keys: jax.Array, env: StaticProblem, policy: Policy, deterministic: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    return _play(keys, env.problem, policy, deterministic)


_Progress = tuple[Episode, jax.Array, jax.Array]


def _play_one(
    env: Environment, policy: Policy, deterministic: bool, key: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    reset_key, play_key = jax.random.split(key)

    def step(progress: _Progress) -> _Progress:
        episode, ended, _ = progress
        env_key, policy_key = jax.random.split(jax.random.fold_in(play_key, episode.length))
        policy_key = None if deterministic else policy_key
        episode, transition = interact(env_key, policy_key, env, policy, episode)
        return trees.select(ended, progress, (episode, transition.ended, ~transition.valid))

    start = begin_episode(env, policy, env.reset(reset_key)), jnp.array(False), jnp.array(False)
    episode, _, nonfinite = jax.lax.while_loop(lambda now: any_in_batch(~now[1]), step, start)
    return episode.total_reward, episode.length, nonfinite
