"""What the two Q-learners share: their exploration and their evaluation."""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import (
    Algorithm,
    ConfigError,
    Decision,
    Environment,
    Metrics,
    Policy,
    checked,
    host_waits,
    option,
    trees,
)
from jaxrl.core.family import EvalRequest, Scores
from jaxrl.risk.objective import cvar
from jaxrl.risk.policies import BudgetCarry, CVaRPolicy
from jaxrl.rl import evaluation
from jaxrl.rl.q_learning import epsilon_greedy

# The CVaR of a sample with fewer episodes in its tail is noisy, and too high.
_TAIL_EPISODES = 10
_ROUNDING = 1 - 1e-6


def least_episodes(alpha: float) -> int:
    """The fewest episodes from which to estimate a CVaR."""
    return math.ceil(_ROUNDING * _TAIL_EPISODES / float(alpha))


class CVaRLearner(Algorithm):
    """Learns the values of all budgets from every transition, and so a policy for every α."""

    score_metric: ClassVar[str] = "eval/cvar"
    score_options: ClassVar[tuple[str, ...]] = ("alpha", "gamma")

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
        super().validate()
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
    def diagnose(self, problem: Any, policy: Any, episodes: evaluation.EpisodeResult) -> Metrics:
        """The method's own `eval/` metrics."""

    def evaluate(self, key: jax.Array, problem: Environment, state: Any) -> Metrics:
        policy = self.policy(state)
        episodes, score = _play_for_cvar(key, problem, policy, self.eval_episodes)
        return {
            **episodes.metrics(),
            **risk_metrics(policy, episodes.discounted_returns),
            "eval/cvar": score,
            **self.diagnose(problem, policy, episodes),
        }

    @classmethod
    def plan_eval(cls, request: EvalRequest) -> int:
        """The worst of a few episodes is better than a CVaR, so the tail must hold enough."""
        alpha = {**request.options, **request.policy_changes}["alpha"]
        needed = least_episodes(checked("alpha", alpha, float, above=0))
        return min(max(request.episodes, needed), evaluation.MAX_EPISODES)

    @classmethod
    def score_saved(cls, policy: CVaRPolicy, problem: Any, request: EvalRequest) -> Scores:
        scores = super().score_saved(policy, problem, request)
        returns = np.array(scores.by_episode["discounted_returns"], np.float32)
        risks = {name: float(x) for name, x in risk_metrics(policy, returns).items()}
        alpha = request.policy_changes.get("alpha")
        share = "each run's alpha" if alpha is None else f"alpha={alpha:g}"
        heading = f"CVaR of the discounted return at {share} over {request.episodes} episodes"
        return dataclasses.replace(scores, metrics={**risks, **scores.metrics}, heading=heading)


def _play_for_cvar(
    key: jax.Array, env: Environment, policy: CVaRPolicy, count: int
) -> tuple[evaluation.EpisodeResult, jax.Array]:
    """One round of episodes, and the CVaR of as many rounds as α needs.

    α is traced, so the rounds cannot size an array. Only the worst returns are kept.
    """
    rounds = jnp.ceil(_ROUNDING * _TAIL_EPISODES / (policy.alpha * count)).astype(jnp.int32)
    kept = max(count, 2 * _TAIL_EPISODES)

    @jax.jit  # So that finding the shapes does not trace the environment again.
    def play(number: jax.Array) -> evaluation.EpisodeResult:
        own = jax.lax.select(number > 0, jax.random.fold_in(key, number), key)
        keys = jax.random.split(own, count)
        return evaluation.play(keys, env, policy, gamma=policy.grid.gamma)

    def add_round(done: jax.Array, loop: Any) -> Any:
        episodes = play(rounds - 1 - done)
        return episodes, jnp.sort(jnp.append(loop[1], episodes.discounted_returns))[:kept]

    start = trees.zeros_like(play.eval_shape(rounds)), jnp.full(kept, jnp.inf, jnp.float32)
    with host_waits.usual_turns(1):
        episodes, worst = jax.lax.fori_loop(jnp.zeros_like(rounds), rounds, add_round, start)
    return episodes, cvar(worst, jnp.minimum(policy.alpha * rounds * count / kept, 1))


def risk_metrics(policy: CVaRPolicy, discounted_returns: Any) -> dict[str, jax.Array]:
    """The scores of episodes that a policy played."""
    scores = {
        "eval/cvar": cvar(discounted_returns, policy.alpha),
        "eval/discounted_return": jnp.mean(discounted_returns),
    }
    if policy.grid.size > 1:  # A single budget knows only the mean.
        scores["eval/predicted_cvar"] = policy.predicted_cvar
    return scores


class BudgetExplorer(Policy):
    """ε-greedy, from a budget that each episode draws. `extras` is the number of the action."""

    greedy: CVaRPolicy
    epsilon: Any

    def initial_carry(self) -> BudgetCarry:
        return self.greedy.initial_carry()

    def act(self, key: Any, carry: BudgetCarry, observation: Any, reward: Any) -> Decision:
        draws, size = jax.random.uniform(key, (3,), jnp.float32), self.greedy.grid.size
        fresh = carry.replace(position=jnp.minimum(jnp.floor(draws[0] * size), size - 1))
        carry = trees.select(carry.started, carry, fresh)
        decision = self.greedy.act(None, carry, observation, reward)
        choice = epsilon_greedy(draws[1:], decision.extras, self.greedy.num_choices, self.epsilon)
        return decision.replace(action=self.greedy.to_action(choice), extras=choice)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return self.greedy.batch_shape(observation)
