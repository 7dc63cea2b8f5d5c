"""What the two Q-learners share: their exploration and their evaluation."""

import abc
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import host_waits, trees
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import option
from jaxrl.core.environment import Environment
from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Metrics
from jaxrl.core.policy import Decision, Policy
from jaxrl.risk.objective import cvar
from jaxrl.risk.policies import BudgetCarry, CVaRPolicy
from jaxrl.rl import evaluation

# The CVaR of a sample with fewer episodes in its tail is noisy, and too high.
_TAIL_EPISODES = 10
_ROUNDING = 1 - 1e-6


def least_episodes(alpha: float) -> int:
    """The fewest episodes from which to estimate a CVaR."""
    return math.ceil(_ROUNDING * _TAIL_EPISODES / float(alpha))


class CVaRLearner(Algorithm):
    """Learns the values of all budgets from every transition, and so a policy for every α."""

    score_metric: ClassVar[str] = "eval/cvar"

    alpha: float = option(
        0.1, "The worst share of episodes, in scores. Training ignores it.", above=0, maximum=1
    )
    num_envs: int = option(16, "Parallel environments in each run.", minimum=1)
    unroll_length: int = option(1, "Steps of each environment in an iteration.", minimum=1)
    eval_episodes: int = option(
        1000,
        "Episodes in each evaluation, which repeats until their worst share holds ten.",
        minimum=1,
        maximum=evaluation.MAX_EPISODES,
    )

    def validate(self) -> None:
        if isinstance(self.alpha, float) and least_episodes(self.alpha) > evaluation.MAX_EPISODES:
            raise ConfigError(
                f"Scoring alpha={self.alpha:g} needs {least_episodes(self.alpha):,} episodes, and "
                f"the limit is {evaluation.MAX_EPISODES:,}. Train with a larger one: the policy "
                "takes any alpha afterwards."
            )

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.unroll_length

    @abc.abstractmethod
    def policy(self, state: Any) -> CVaRPolicy:
        """The greedy policy for `alpha`."""

    @abc.abstractmethod
    def diagnose(self, problem: Any, policy: Any, played: evaluation.EpisodeResult) -> Metrics:
        """The method's own `eval/` metrics."""

    def evaluate(self, key: jax.Array, problem: Environment, state: Any) -> Metrics:
        policy = self.policy(state)
        played, score = _play_for_cvar(key, problem, policy, self.eval_episodes)
        return {
            **played.metrics(),
            **risk_metrics(policy, played.discounted_returns),
            "eval/cvar": score,
            **self.diagnose(problem, policy, played),
        }


def _play_for_cvar(
    key: jax.Array, env: Environment, policy: CVaRPolicy, episodes: int
) -> tuple[evaluation.EpisodeResult, jax.Array]:
    """One round of episodes, and the CVaR of as many rounds as α needs.

    α is traced, so the rounds cannot size an array. Only the worst returns are kept.
    """
    rounds = jnp.ceil(_ROUNDING * _TAIL_EPISODES / (policy.alpha * episodes)).astype(jnp.int32)
    kept = max(episodes, 2 * _TAIL_EPISODES)

    @jax.jit  # So that finding the shapes does not trace the environment again.
    def play(number: jax.Array) -> evaluation.EpisodeResult:
        own = jax.lax.select(number > 0, jax.random.fold_in(key, number), key)
        keys = jax.random.split(own, episodes)
        return evaluation.play(keys, env, policy, gamma=policy.grid.gamma)

    def add_round(done: jax.Array, loop: Any) -> Any:
        played = play(rounds - 1 - done)
        return played, jnp.sort(jnp.append(loop[1], played.discounted_returns))[:kept]

    start = trees.zeros_like(play.eval_shape(rounds)), jnp.full(kept, jnp.inf, jnp.float32)
    with host_waits.usual_turns(1):
        played, worst = jax.lax.fori_loop(jnp.zeros_like(rounds), rounds, add_round, start)
    return played, cvar(worst, jnp.minimum(policy.alpha * rounds * episodes / kept, 1))


def risk_metrics(policy: CVaRPolicy, discounted_returns: Any) -> dict[str, jax.Array]:
    """The scores of episodes that a policy played."""
    scores = {
        "eval/cvar": cvar(discounted_returns, policy.alpha),
        "eval/discounted_return": jnp.mean(discounted_returns),
    }
    # A single budget knows only the mean.
    return (
        scores | {"eval/predicted_cvar": policy.predicted_cvar} if policy.grid.size > 1 else scores
    )


class BudgetExplorer(Policy):
    """ε-greedy, from a budget that each episode draws. `extras` is the number of the action."""

    greedy: CVaRPolicy
    epsilon: Any

    def initial_carry(self) -> BudgetCarry:
        return self.greedy.initial_carry()

    def act(self, key: Any, carry: BudgetCarry, observation: Any, reward: Any) -> Decision:
        budget_draw, explore_draw, action_draw = jax.random.uniform(key, (3,), jnp.float32)
        fresh = carry.replace(position=_pick(budget_draw, self.greedy.grid.size))
        carry = trees.select(carry.started, carry, fresh)
        decision = self.greedy.act(None, carry, observation, reward)
        at_random = _pick(action_draw, self.greedy.num_choices).astype(jnp.int32)
        choice = jnp.where(explore_draw < self.epsilon, at_random, decision.extras)
        return decision.replace(action=self.greedy.to_action(choice), extras=choice)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return self.greedy.batch_shape(observation)


def _pick(uniform: jax.Array, count: int) -> jax.Array:
    return jnp.minimum(jnp.floor(uniform * count), count - 1)
