"""The off-policy loop for continuous actions, with an actor and action-value critics."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Box, ConfigError, Decision, Environment, Metrics, Policy, Record, option
from jaxrl.core.environment import check_continuous
from jaxrl.nn.networks import MLP, Network
from jaxrl.nn.optimizer import Optimizer
from jaxrl.rl import evaluation
from jaxrl.rl.algorithm import check_observed
from jaxrl.rl.collector import Transition
from jaxrl.rl.critics import ActionValues, Critics
from jaxrl.rl.evaluation import EpisodeResult
from jaxrl.rl.off_policy import OffPolicy, OffPolicyState
from jaxrl.rl.smoothness import MAX_SCORED_STEPS
from jaxrl.rl.updates import Loss, UpdateReport

_HIDDEN_LAYERS = MLP(hidden_sizes=(256, 256), activation="relu")


class ActorCritic(Record):
    """What the updates of an `OffPolicyActorCritic` change. A method may add its own parts."""

    actor: Any
    """A policy with `params` and a `normalizer`, whose samples are the method's exploration."""
    actor_optimizer_state: Any
    critics: Critics

    def inputs(self, observations: Any) -> tuple[Any, Any]:
        """A batch of observations as the actor takes them, and as the critics do."""
        return self.actor.normalizer(observations), self.critics.online.normalizer(observations)

    def descend_actor(
        self, loss: Callable[[Any], Loss], optimizer: Optimizer
    ) -> tuple[Self, UpdateReport]:
        """One step on a loss of the actor."""
        state = self.actor_optimizer_state
        actor, state, values, skipped = optimizer.descend(loss, self.actor, state)
        report = UpdateReport(values=values, skipped=skipped)
        return self.replace(actor=actor, actor_optimizer_state=state), report

    def descend_critics(
        self, loss: Callable[[ActionValues], Loss], optimizer: Optimizer
    ) -> tuple[Self, UpdateReport]:
        """One step on a loss of the online critics."""
        online, state = self.critics.online, self.critics.optimizer_state
        online, state, values, skipped = optimizer.descend(loss, online, state)
        critics = self.critics.replace(online=online, optimizer_state=state)
        return self.replace(critics=critics), UpdateReport(values=values, skipped=skipped)

    def track_critics(self, polyak_rate: Any) -> Self:
        """Moves the target critics towards the online ones."""
        return self.replace(critics=self.critics.track(polyak_rate))


class OffPolicyActorCritic(OffPolicy):
    """The base of SAC and TD3. A method writes `init_learner` and `update`."""

    learning_rate: float = option(3e-4, "The first step size of every network.", minimum=0)
    polyak_rate: float = option(0.005, "How fast the targets follow.", above=0, maximum=1)
    normalize_observations: bool = False
    actor: Network = option(_HIDDEN_LAYERS, "The policy's hidden layers.")
    critic: Network = option(_HIDDEN_LAYERS, "The hidden layers of each critic.")
    actor_keys: tuple[str, ...] | None = option(
        None, "Observation entries for the actor; or all but the task's privileged ones."
    )
    critic_keys: tuple[str, ...] | None = option(
        None, "Observation entries for the critics; or all."
    )
    eval_episodes: int = 10
    eval_diagnostics: bool = option(True, "Also evaluate smoothness, and the method's diagnostics.")

    def check(self, problem: Environment) -> None:
        check_observed(problem, self.actor_keys, self.critic_keys)
        check_continuous(problem, type(self).__name__)
        if self.eval_diagnostics and problem.episode_length > MAX_SCORED_STEPS:
            raise ConfigError(
                f"The episodes of {problem.name} last up to {problem.episode_length:,} steps, and "
                f"smoothness is scored on at most {MAX_SCORED_STEPS:,}. Set eval_diagnostics=False."
            )

    def init_critics(
        self, key: jax.Array, observation: Any, action_size: int, count: int = 2, outputs: int = 1
    ) -> Critics:
        """`count` untrained critics, each with so many `outputs`."""
        normalizer = self.normalizer(observation, self.critic_keys)
        optimizer = self.make_optimizer()
        return Critics.create(
            key, self.critic, normalizer, observation, action_size, optimizer, count, outputs
        )

    def explorer(self, problem: Any, state: OffPolicyState, iteration: jax.Array) -> Policy:
        at_random = iteration < (0 if self.starts_trained else self.warmup_iterations)
        return _Explorer(
            actor=self.policy(state), action_space=problem.action_space, at_random=at_random
        )

    def evaluate(self, key: jax.Array, problem: Environment, state: OffPolicyState) -> Metrics:
        if not self.eval_diagnostics:
            return super().evaluate(key, problem, state)
        keys = jax.random.split(key, self.eval_episodes)
        episodes = evaluation.play(keys, problem, self.policy(state), record=self.recorded)
        chatter = evaluation.chatter(episodes.trace.action, episodes.valid_steps)
        return {
            **episodes.metrics(),
            **{f"eval/{name}": scores.mean() for name, scores in chatter.items()},
            **self.diagnose(keys, problem, state.learner, episodes),
        }

    def recorded(self, transition: Transition) -> Transition:
        """What `diagnose` gets of each step."""
        return transition

    def diagnose(
        self, keys: jax.Array, problem: Environment, learner: Any, episodes: EpisodeResult
    ) -> Metrics:
        """The method's own `eval/` metrics, given the episodes that `keys` led to."""
        return {}


class _Explorer(Policy):
    """Samples the actor, or the whole box. Decisions carry the action in [-1, 1] as `extras`."""

    actor: Policy
    action_space: Box
    at_random: jax.Array

    def act(self, key: Any, carry: Any, observation: Any, reward: Any) -> Decision:
        # One key serves both draws, since only one of them is used.
        chosen = self.actor.act(key, carry, observation, reward).action
        uniform = jax.random.uniform(key, chosen.shape, minval=-1)
        action = jnp.where(self.at_random, self.action_space.from_unit(uniform), chosen)
        return Decision(action=action, extras=self.action_space.to_unit(action).astype(jnp.float32))

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return self.actor.batch_shape(observation)
