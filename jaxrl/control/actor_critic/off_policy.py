"""The loop of every off-policy method: collect, store, and update on replayed minibatches."""

import abc
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.control.actor_critic.critics import Critics
from jaxrl.core import trees
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import option
from jaxrl.core.environment import Box, Environment, check_continuous, check_environment
from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Metrics
from jaxrl.core.policy import Decision, Policy
from jaxrl.core.random_streams import fast_keys
from jaxrl.core.record import Record, static
from jaxrl.nn.networks import MLP, Network
from jaxrl.nn.normalizer import ObservationNormalizer, select_keys
from jaxrl.nn.optimizer_options import ScheduleOptions
from jaxrl.rl import collector, evaluation
from jaxrl.rl.collector import EnvSlot, Transition
from jaxrl.rl.replay import MAX_REPLAY_SIZE, Replay, check_capacity
from jaxrl.rl.smoothness import MAX_SCORED_STEPS
from jaxrl.rl.update_loop import UpdateReport, repeat_update

_HIDDEN_LAYERS = MLP(hidden_sizes=(256, 256), activation="relu")


class Learner(Record):
    """What updates change. Each method adds its own parts."""

    actor: Any
    """A policy with `params` and a `normalizer`, whose samples are the method's exploration."""
    actor_optimizer_state: Any
    critics: Critics

    def inputs(self, observations: Any) -> tuple[Any, Any]:
        """A batch of observations as the actor takes them, and as the critics do."""
        return self.actor.normalizer(observations), self.critics.online.normalizer(observations)


class OffPolicyState(Record):
    """Everything that an off-policy method needs to continue."""

    learner: Any
    replay: Any
    slots: EnvSlot


class Experience(Record):
    """A row of the replay buffer. Observations are raw, and the action is scaled to [-1, 1]."""

    observation: Any
    action: jax.Array
    reward: jax.Array
    next_observation: Any
    terminated: jax.Array


class Minibatch(Record):
    """Replayed rows, as the networks take them."""

    actor_inputs: Any
    next_actor_inputs: Any
    critic_inputs: Any
    next_critic_inputs: Any
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    """γ, or 0 at a termination. A time limit is no termination."""
    ends_period: bool | None = static(default=None)
    """Whether its update is the last of an `update_period`, if that is known while tracing."""


class OffPolicy(Algorithm, ScheduleOptions):
    """The shared options and loop. A method supplies `init_learner` and `update`."""

    num_envs: int = option(1, "Parallel environments in each run.", minimum=1)
    unroll_length: int = option(1, "Steps of each environment in an iteration.", minimum=1)
    num_updates: int = option(1, "Updates in an iteration.", minimum=1)
    batch_size: int = option(256, "Transitions in a minibatch.", minimum=1)
    replay_size: int = option(
        1_000_000, "Transitions that replay holds.", minimum=1, maximum=MAX_REPLAY_SIZE
    )
    warmup_steps: int = option(10_000, "Steps of random actions before any update.", minimum=0)
    learning_rate: float = option(3e-4, "The first step size of every network.", minimum=0)
    decay_steps: float = option(
        0.0, "Environment steps over which the rate falls; 0 keeps it.", minimum=0
    )
    final_rate_fraction: float = option(
        0.1, "Share of the rate that remains after `decay_steps`.", minimum=0, maximum=1
    )
    gamma: float = option(0.99, "Discount factor.", minimum=0, maximum=1)
    polyak_rate: float = option(0.005, "How fast the targets follow.", above=0, maximum=1)
    normalize_observations: bool = option(False, "Standardise inputs by running statistics.")
    stagger_resets: bool = option(True, "Cut the first episodes short, so that later ones overlap.")
    actor: Network = option(_HIDDEN_LAYERS, "The policy's hidden layers.")
    critic: Network = option(_HIDDEN_LAYERS, "The hidden layers of each of the two critics.")
    actor_keys: tuple[str, ...] | None = option(None, "Observation entries for the actor; or all.")
    critic_keys: tuple[str, ...] | None = option(
        None, "Observation entries for the critics; or all."
    )
    eval_episodes: int = option(10, "Episodes in each evaluation.", minimum=1)
    eval_diagnostics: bool = option(True, "Also evaluate smoothness, and the method's diagnostics.")

    @abc.abstractmethod
    def init_learner(self, key: jax.Array, observation: Any, action_space: Box) -> Any:
        """An untrained `Learner`, given an example of an observation."""

    @abc.abstractmethod
    def update(
        self, key: jax.Array, learner: Any, batch: Minibatch, count: jax.Array
    ) -> tuple[Any, UpdateReport]:
        """One update. `count` is the number of earlier ones, and is unbatched."""

    @property
    def update_period(self) -> int:
        """The updates after which a method's schedule repeats, such as TD3's delay."""
        return 1

    def ends_period(self, batch: Minibatch, count: jax.Array) -> jax.Array | bool:
        """Whether this update is the last of such a period, for `update_if`."""
        known = batch.ends_period
        return (count + 1) % self.update_period == 0 if known is None else known

    def validate(self) -> None:
        check_capacity(self.replay_size, self.num_envs, self.unroll_length)

    def check(self, problem: Environment) -> None:
        observation = check_environment(problem)
        check_continuous(problem, type(self).__name__)
        if self.eval_diagnostics and problem.episode_length > MAX_SCORED_STEPS:
            raise ConfigError(
                f"The episodes of {problem.name} last up to {problem.episode_length:,} steps, and "
                f"smoothness is scored on at most {MAX_SCORED_STEPS:,}. Set eval_diagnostics=False."
            )
        select_keys(observation, self.actor_keys)
        select_keys(observation, self.critic_keys)

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.unroll_length

    @property
    def warmup_iterations(self) -> int:
        return -(-self.warmup_steps // self.steps_per_iteration)

    def init(self, key: jax.Array, problem: Any) -> OffPolicyState:
        learner_key, env_key = jax.random.split(key)
        observation = trees.zeros_like(jax.eval_shape(problem.reset, key)[1])
        learner = self.init_learner(learner_key, observation, problem.action_space)
        example = Experience(
            observation=observation,
            action=jnp.zeros(problem.action_space.size, jnp.float32),
            reward=jnp.zeros((), jnp.float32),
            next_observation=observation,
            terminated=jnp.array(False),
        )
        slots = collector.init_slots(
            env_key, problem, learner.actor, self.num_envs, stagger=self.stagger_resets
        )
        replay = self.init_replay(problem, example)
        return OffPolicyState(learner=learner, replay=replay, slots=slots)

    def init_replay(self, problem: Environment, example: Experience) -> Any:
        """An empty buffer, which has a `size` and can `sample`."""
        return Replay.create(example, self.replay_size)

    def store(self, replay: Any, rows: Experience, rollout: Transition) -> Any:
        """Adds the valid ones of a rollout's rows, which have the axes [time, slot]."""
        return replay.add(*trees.merge_leading_axes((rows, rollout.valid)))

    def adapt(
        self, problem: Environment, learner: Any, rollout: Transition, iteration: jax.Array
    ) -> Any:
        """The learner after seeing a new [time, slot] rollout, before any update on it."""
        return learner

    def step(
        self, key: jax.Array, problem: Any, state: OffPolicyState, iteration: jax.Array
    ) -> tuple[OffPolicyState, Metrics]:
        rollout_key, update_key = jax.random.split(key)
        explorer = _Explorer(
            actor=self.policy(state),
            action_space=problem.action_space,
            at_random=iteration < self.warmup_iterations,
        )
        slots, rollout, rollout_metrics = collector.collect(
            rollout_key, problem, explorer, state.slots, self.unroll_length
        )
        learner = self.adapt(problem, state.learner, rollout, iteration)
        state = state.replace(learner=learner, slots=slots)
        state, update_metrics = learn(self, update_key, state, rollout, iteration)
        return state, {**rollout_metrics, **update_metrics}

    def evaluate(self, key: jax.Array, problem: Environment, state: OffPolicyState) -> Metrics:
        keys, policy = jax.random.split(key, self.eval_episodes), self.policy(state)
        if not self.eval_diagnostics:
            return evaluation.play(keys, problem, policy).metrics()
        played = evaluation.play(keys, problem, policy, record=self.recorded)
        chatter = evaluation.chatter(played.trace.action, played.valid_steps)
        return {
            **played.metrics(),
            **{f"eval/{name}": scores.mean() for name, scores in chatter.items()},
            **self.diagnose(keys, problem, state.learner, played),
        }

    def recorded(self, transition: Transition) -> Transition:
        """What `diagnose` gets of each step."""
        return transition

    @abc.abstractmethod
    def diagnose(
        self, keys: jax.Array, problem: Environment, learner: Any, played: evaluation.EpisodeResult
    ) -> Metrics:
        """The method's own `eval/` metrics, given the episodes that `keys` led to."""

    def policy(self, state: OffPolicyState) -> Policy:
        actor: Policy = state.learner.actor
        return actor

    def normalizer(self, observation: Any, keys: tuple[str, ...] | None) -> ObservationNormalizer:
        """The preprocessing for a network that sees `keys`."""
        return ObservationNormalizer.create(observation, keys, self.normalize_observations)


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


def learn(
    algorithm: OffPolicy,
    key: jax.Array,
    state: OffPolicyState,
    rollout: Transition,
    iteration: jax.Array,
) -> tuple[OffPolicyState, Metrics]:
    """All of an iteration that follows its rollout, whose `extras` are the actions in [-1, 1]."""
    state = remember(algorithm, state, rollout)
    learner, metrics = run_updates(algorithm, key, state, iteration)
    return state.replace(learner=learner), metrics


def remember(algorithm: OffPolicy, state: OffPolicyState, rollout: Transition) -> OffPolicyState:
    """Adds the valid steps of a [time, slot] rollout to replay and to the running statistics."""
    steps = trees.merge_leading_axes(rollout)
    rows = Experience(
        observation=rollout.observation,
        action=rollout.extras,
        reward=rollout.reward,
        next_observation=rollout.next_observation,
        terminated=rollout.terminated,
    )

    def observe(part: Any) -> Any:
        is_normalizer = isinstance(part, ObservationNormalizer)
        return part.update(steps.observation, steps.valid) if is_normalizer else part

    learner = jax.tree.map(
        observe, state.learner, is_leaf=lambda part: isinstance(part, ObservationNormalizer)
    )
    return state.replace(learner=learner, replay=algorithm.store(state.replay, rows, rollout))


def draw_minibatch(
    algorithm: OffPolicy, key: jax.Array, learner: Learner, replay: Any, size: int | None = None
) -> Minibatch:
    """Samples replay, and standardises the observations by today's statistics."""
    rows = replay.sample(key, size or algorithm.batch_size)
    now, after = learner.inputs(rows.observation), learner.inputs(rows.next_observation)
    batch = Minibatch(
        actor_inputs=now[0],
        next_actor_inputs=after[0],
        critic_inputs=now[1],
        next_critic_inputs=after[1],
        action=rows.action,
        reward=rows.reward,
        discount=jnp.where(rows.terminated, 0.0, algorithm.gamma),
    )
    # While nothing valid has been stored, this makes the optimisers skip their steps.
    return jax.tree.map(lambda x: jnp.where(replay.size > 0, x, jnp.nan), batch)


def run_updates(
    algorithm: OffPolicy, key: jax.Array, state: OffPolicyState, iteration: jax.Array
) -> tuple[Any, Metrics]:
    """An iteration's updates, of which there are none during the warm-up."""
    algorithm = algorithm.scheduled(iteration)
    since_warmup = iteration - max(algorithm.warmup_iterations - 1, 0)
    keys = fast_keys(key, (algorithm.num_updates, 2))

    def update(index: jax.Array, learner: Any, ends_period: Any) -> tuple[Any, UpdateReport]:
        batch = draw_minibatch(algorithm, keys[index, 0], learner, state.replay)
        count = since_warmup * algorithm.num_updates + index
        return algorithm.update(
            keys[index, 1], learner, batch.replace(ends_period=ends_period), count
        )

    return repeat_update(
        update, state.learner, algorithm.num_updates, since_warmup >= 0, algorithm.update_period
    )
