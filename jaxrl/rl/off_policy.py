"""The loop of every off-policy method: collect, store, and update on replayed minibatches."""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Environment, Metrics, Policy, Record, option, trees
from jaxrl.core.random_streams import fast_keys
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.rl import collector
from jaxrl.rl.algorithm import RolloutAlgorithm, blank_observation
from jaxrl.rl.collector import EnvSlot, Transition
from jaxrl.rl.experience import Experience, Minibatch
from jaxrl.rl.replay import MAX_REPLAY_SIZE, Replay
from jaxrl.rl.updates import UpdateReport, repeat_update


class OffPolicyState(Record):
    """Everything that an off-policy method needs to continue."""

    learner: Any
    """What updates change. It has an `actor`, and makes the networks' `inputs` of observations."""
    replay: Any
    slots: EnvSlot

    def with_learner(self, learner: Any) -> Self:
        """The same replay and episodes, with other networks."""
        return self.replace(learner=learner)


class OffPolicyLoop(abc.ABC):
    """The loop alone, with no options of its own, so that it can also run inside another method."""

    unroll_length: int
    num_updates: int
    batch_size: int
    gamma: float
    warms_up_briefly: ClassVar[bool] = False
    """If so, a GPU computes the warm-up's updates and drops them, and never waits at a branch."""

    @property
    @abc.abstractmethod
    def warmup_iterations(self) -> int:
        """The iterations that only collect. Updates start at the end of the last of them."""

    @abc.abstractmethod
    def explorer(self, problem: Any, state: Any, iteration: jax.Array) -> Policy:
        """The behaviour policy. Its decisions' `extras` are the actions as replay stores them."""

    @abc.abstractmethod
    def update(
        self, key: jax.Array, learner: Any, batch: Minibatch, count: jax.Array
    ) -> tuple[Any, UpdateReport]:
        """One update. `count` is the number of earlier ones, and is unbatched."""

    def step(
        self, key: jax.Array, problem: Environment, state: Any, iteration: jax.Array
    ) -> tuple[Any, Metrics]:
        """Explores for one rollout, stores it, and updates on replay."""
        rollout_key, update_key = jax.random.split(key)
        explorer = self.explorer(problem, state, iteration)
        slots, rollout, rollout_metrics = collector.collect(
            rollout_key, problem, explorer, state.slots, self.unroll_length
        )
        state = self.remember(problem, state.replace(slots=slots), rollout, iteration)
        state, update_metrics = self.run_updates(update_key, state, iteration)
        return state, {**rollout_metrics, **update_metrics}

    def remember(
        self, problem: Environment, state: Any, rollout: Transition, iteration: jax.Array
    ) -> Any:
        """Adds the valid steps of a [time, slot] rollout to replay and to every normaliser."""
        steps = trees.merge_leading_axes(rollout)

        def is_normalizer(part: Any) -> bool:
            return isinstance(part, ObservationNormalizer)

        def observe(part: Any) -> Any:
            return part.update(steps.observation, steps.valid) if is_normalizer(part) else part

        learner = jax.tree.map(observe, state.learner, is_leaf=is_normalizer)
        return state.with_learner(learner).replace(replay=self.store(state.replay, rollout))

    def run_updates(self, key: jax.Array, state: Any, iteration: jax.Array) -> tuple[Any, Metrics]:
        """An iteration's updates, of which there are none during the warm-up."""
        since_warmup = iteration - max(self.warmup_iterations - 1, 0)
        keys = self.update_keys(key)

        def update(index: jax.Array, learner: Any, ends_period: Any) -> tuple[Any, UpdateReport]:
            batch = self.minibatch(keys[index, 0], learner, state.replay, self.batch_size)
            batch = batch.replace(ends_period=ends_period)
            count = since_warmup * self.num_updates + index
            return self.update(keys[index, keys.shape[1] - 1], learner, batch, count)

        learner, metrics = repeat_update(
            update,
            state.learner,
            self.num_updates,
            since_warmup >= 0,
            period=self.update_period,
            is_usually_due=self.warms_up_briefly,
        )
        return state.with_learner(learner), metrics

    def minibatch(self, key: jax.Array, learner: Any, replay: Any, size: int) -> Minibatch:
        """Samples replay, and standardises the observations by the present statistics."""
        rows = self.sample(key, replay, size)
        now, after = learner.inputs(rows.observation), learner.inputs(rows.next_observation)
        batch = Minibatch(
            actor_inputs=now[0],
            next_actor_inputs=after[0],
            critic_inputs=now[1],
            next_critic_inputs=after[1],
            action=rows.action,
            reward=rows.reward,
            discount=jnp.where(rows.terminated, 0.0, self.gamma),
        )

        def nan_if_empty(x: jax.Array) -> jax.Array:
            """While nothing valid has been stored, this makes the optimisers skip their steps."""
            is_float = jnp.issubdtype(x.dtype, jnp.floating)
            return jnp.where(replay.size > 0, x, jnp.nan) if is_float else x

        return jax.tree.map(nan_if_empty, batch)

    def store(self, replay: Any, rollout: Transition) -> Any:
        """Replay with the valid steps of a [time, slot] rollout."""
        return replay.add(*trees.merge_leading_axes((Experience.of(rollout), rollout.valid)))

    def sample(self, key: jax.Array, replay: Any, size: int) -> Experience:
        """Rows of what `store` kept."""
        return replay.sample(key, size)

    def update_keys(self, key: jax.Array) -> jax.Array:
        """A row for each update. Its first key draws the minibatch, and `update` gets its last."""
        return fast_keys(key, (self.num_updates, 2))

    @property
    def update_period(self) -> int:
        """The updates after which a method's schedule repeats, such as TD3's delay."""
        return 1

    def ends_period(self, batch: Minibatch, count: jax.Array) -> jax.Array | bool:
        """Whether this update is the last of such a period, for `update_if`."""
        known = batch.ends_period
        return (count + 1) % self.update_period == 0 if known is None else known


class OffPolicy(OffPolicyLoop, RolloutAlgorithm):
    """The off-policy loop as an algorithm, for any kind of action.

    A method writes `check`, `init_learner`, `explorer` and `update`. `OffPolicyActorCritic` and
    `QLearning` supply the exploration for continuous and for discrete actions.
    """

    num_envs: int = 1
    unroll_length: int = 1
    num_updates: int = option(1, "Updates in an iteration.", minimum=1)
    batch_size: int = option(256, "Transitions in a minibatch.", minimum=1)
    replay_size: int = option(
        1_000_000, "Transitions that replay holds.", minimum=1, maximum=MAX_REPLAY_SIZE
    )
    warmup_steps: int = option(10_000, "Steps of random actions before any update.", minimum=0)
    starts_trained: bool = option(
        False, "Leave out the random actions at the start. `init_from` sets it."
    )

    @abc.abstractmethod
    def init_learner(self, key: jax.Array, observation: Any, action_space: Any) -> Any:
        """The untrained networks and their optimisers, given an example of an observation."""

    def init_replay(self, problem: Environment, example: Experience) -> Any:
        """An empty buffer, which has a `size`."""
        return Replay.create(example, self.replay_size)

    def validate(self) -> None:
        rollout = self.num_envs * self.unroll_length
        if self.replay_size < rollout:  # A rollout is added at once, so it must fit.
            raise ConfigError(
                f"replay_size={self.replay_size} must hold an iteration's num_envs * unroll_length "
                f"= {self.num_envs} * {self.unroll_length} = {rollout} steps."
            )

    @property
    def warmup_iterations(self) -> int:
        return -(-self.warmup_steps // self.steps_per_iteration)

    def for_fine_tuning(self) -> Self:
        return self.replace(starts_trained=True)

    def init(self, key: jax.Array, problem: Environment) -> Any:
        learner_key, env_key = jax.random.split(key)
        observation, space = blank_observation(problem), problem.action_space
        learner = self.init_learner(learner_key, observation, space)
        return OffPolicyState(
            learner=learner,
            slots=self.init_slots(env_key, problem, learner.actor),
            replay=self.init_replay(problem, Experience.blank(observation, space)),
        )

    def run_updates(self, key: jax.Array, state: Any, iteration: jax.Array) -> tuple[Any, Metrics]:
        return OffPolicyLoop.run_updates(self.scheduled(iteration), key, state, iteration)

    def policy(self, state: Any) -> Policy:
        return state.learner.actor
