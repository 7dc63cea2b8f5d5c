"""Double DQN for static CVaR, with the budget grid as the network's output."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl.core import trees
from jaxrl.core.config import option, planned
from jaxrl.core.environment import Box, Environment, check_environment
from jaxrl.core.errors import ConfigError
from jaxrl.core.extrema import is_largest
from jaxrl.core.metrics import Metrics
from jaxrl.core.random_streams import fast_keys
from jaxrl.core.record import Record
from jaxrl.nn.networks import MLP, Network, Params, init_with_output
from jaxrl.nn.normalizer import ObservationNormalizer, select_keys
from jaxrl.nn.optimizer_options import ScheduleOptions, falling_share
from jaxrl.risk.action_grids import ActionLayout, action_grid, count_actions
from jaxrl.risk.budgets import InterpolatedBudgetGrid
from jaxrl.risk.learner import BudgetExplorer, CVaRLearner
from jaxrl.risk.mdp import TabularMDP
from jaxrl.risk.network_policy import NetworkCVaRPolicy
from jaxrl.risk.objective import redistributed_reward
from jaxrl.risk.spread import ReturnSpread
from jaxrl.rl import collector, return_range
from jaxrl.rl.collector import EnvSlot, Transition
from jaxrl.rl.evaluation import EpisodeResult
from jaxrl.rl.replay import MAX_REPLAY_SIZE, Replay, check_capacity
from jaxrl.rl.return_range import ReturnRange, clipping_advice
from jaxrl.rl.update_loop import UpdateReport, repeat_update

MAX_OUTPUTS = 1_000_000
_STARTS = 64
# Fixed, so that the option `alpha` changes only scores and exports.
_EXPLORING_ALPHA = 0.1
# The episodes' returns must spread over so many spacings, or else over this share of the grid.
_SPACINGS_TO_RESOLVE, _SHARE_TO_RESOLVE = 4, 1 / 16
# As a share of the grid, more than the noise of untrained values.
_VALUE_NOISE = 0.05
_HIDDEN_LAYERS = MLP(hidden_sizes=(64, 64), activation="relu")


class CVaRNetworks(Record):
    """What updates change."""

    online: NetworkCVaRPolicy
    target_params: Params
    optimizer_state: Any


class CVaRDQNState(Record):
    """Everything that the neural learner needs to continue."""

    networks: CVaRNetworks
    replay: Replay
    slots: EnvSlot
    starts: Any
    """First observations, over which the values that choose the first budget are averaged."""
    returns: ReturnRange | None = None
    """What the grid follows, unless both of its ends are fixed."""
    spread: ReturnSpread | None = None


class CVaRDQN(CVaRLearner, ScheduleOptions):
    """CVaR Q-learning for observations of any kind. Continuous actions are put on a grid.

    With `grid_size=1` it is an ordinary, risk-neutral double DQN.
    """

    name: ClassVar[str] = "cvar_dqn"
    derived_options: ClassVar[tuple[str, ...]] = return_range.ENDS

    gamma: float = option(0.99, "Discount factor.", above=0, maximum=1)
    min_value: float | None = option(
        None, "The least discounted return, from any state; or found in training.", maximum=0
    )
    max_value: float | None = option(None, "The greatest; or found in training.", minimum=0)
    grid_size: int = option(65, "Budgets. With one, it learns only the mean.", minimum=1)
    mean_weight: float = option(0.2, "Actions maximise CVaR plus this times the mean.", minimum=0)
    action_bins: int = option(3, "Levels of each continuous action.", minimum=2, maximum=1001)
    action_layout: ActionLayout = option("full", "full, or axes: one coordinate at a time.")
    num_updates: int = option(1, "Updates in an iteration.", minimum=1)
    batch_size: int = option(128, "Transitions in a minibatch.", minimum=1)
    replay_size: int = option(
        200_000, "Transitions that replay holds.", minimum=1, maximum=MAX_REPLAY_SIZE
    )
    warmup_steps: int = option(5000, "Steps of random actions before any update.", minimum=0)
    exploration_steps: float = option(
        planned(1e5, steps=4e5, grows=False), "Steps over which random actions fall...", minimum=0
    )
    final_epsilon: float = option(0.1, "...from all to this share.", minimum=0, maximum=1)
    learning_rate: float = option(1e-3, "The first step size.", minimum=0)
    decay_steps: float = option(0.0, "Steps over which it falls; 0 for never.", minimum=0)
    final_rate_fraction: float = option(0.1, "The share that it falls to.", minimum=0, maximum=1)
    polyak_rate: float = option(0.02, "How fast the target follows.", above=0, maximum=1)
    normalize_observations: bool = option(True, "Standardise inputs by running statistics.")
    critic: Network = option(_HIDDEN_LAYERS, "The hidden layers of Q.")
    critic_keys: tuple[str, ...] | None = option(None, "Observation entries for Q; or all.")

    @classmethod
    def _is_static(cls, field: dataclasses.Field[Any]) -> bool:
        return field.name not in return_range.ENDS and super()._is_static(field)

    @property
    def follows_returns(self) -> bool:
        """Whether training finds an end of the grid."""
        return self.min_value is None or self.max_value is None

    def validate(self) -> None:
        super().validate()
        if all(isinstance(x, float) and x == 0 for x in (self.min_value, self.max_value)):
            raise ConfigError("min_value and max_value are both 0. They must span the returns.")
        check_capacity(self.replay_size, self.num_envs, self.unroll_length)

    def check(self, problem: Any) -> None:
        select_keys(check_environment(problem), self.critic_keys)
        if isinstance(problem, TabularMDP):
            raise ConfigError(f"{problem.name} observes only a state's number. Use CVaRQ on it.")
        count = (space := problem.action_space).size
        if isinstance(space, Box):
            count = count_actions(space, self.action_bins, self.action_layout)
        if count * self.grid_size > MAX_OUTPUTS:
            raise ConfigError(
                f"On {problem.name}, {count:,} actions with grid_size={self.grid_size:,} need more "
                f"than {MAX_OUTPUTS:,} outputs. Lower grid_size or action_bins, or set "
                "action_layout=axes."
            )

    @property
    def warmup_iterations(self) -> int:
        return -(-self.warmup_steps // self.steps_per_iteration)

    def init(self, key: jax.Array, problem: Environment) -> CVaRDQNState:
        network_key, start_key, env_key = jax.random.split(key, 3)
        starts = jax.vmap(problem.reset)(jax.random.split(start_key, _STARTS))[1]
        online = self._untrained(network_key, problem, jax.tree.map(lambda x: x[0], starts))
        explorer = BudgetExplorer(greedy=online, epsilon=1.0)
        slots = collector.init_slots(env_key, problem, explorer, self.num_envs, stagger=True)
        rollout = jax.eval_shape(lambda: collector.collect(key, problem, explorer, slots, 1)[1])
        example = jax.tree.map(lambda x: jnp.zeros(x.shape[2:], x.dtype), rollout)
        networks = CVaRNetworks(
            online=online,
            target_params=online.params,
            optimizer_state=self.make_optimizer().init(online.params),
        )
        replay = Replay.create(example, self.replay_size)
        state = CVaRDQNState(networks=networks, replay=replay, slots=slots, starts=starts)
        if not self.follows_returns:
            return state
        return state.replace(
            returns=ReturnRange.create(self.num_envs), spread=ReturnSpread.create(self.num_envs)
        )

    def step(
        self, key: jax.Array, problem: Environment, state: CVaRDQNState, iteration: jax.Array
    ) -> tuple[CVaRDQNState, Metrics]:
        rollout_key, update_key = jax.random.split(key)
        online = state.networks.online
        explorer = BudgetExplorer(greedy=online, epsilon=self.epsilon(iteration))
        slots, rollout, rollout_metrics = collector.collect(
            rollout_key, problem, explorer, state.slots, self.unroll_length
        )
        steps = trees.merge_leading_axes(rollout)
        replay = state.replay.add(steps, steps.valid)
        online = online.replace(normalizer=online.normalizer.update(steps.observation, steps.valid))
        state = state.replace(networks=state.networks.replace(online=online))
        state = follow_returns(self, problem, state, rollout, iteration)
        networks, update_metrics = run_updates(self, update_key, state.networks, replay, iteration)
        state = state.replace(networks=networks, replay=replay, slots=slots)
        return state, {**rollout_metrics, **update_metrics}

    def policy(self, state: CVaRDQNState) -> NetworkCVaRPolicy:
        online = state.networks.online
        q_values = jax.vmap(online.q_values)(online.normalizer(state.starts))
        # A start that was not finite must not spoil the choice of every episode's budget.
        start_values = jnp.nanmean(online.capped(q_values.max(axis=1)), axis=0)
        return online.replace(start_values=start_values).with_alpha(self.alpha)

    def evaluate(self, key: jax.Array, problem: Environment, state: CVaRDQNState) -> Metrics:
        online = state.networks.online
        low, high = -online.grid.highest, -online.grid.lowest
        batch = state.replay.sample(key, return_range.CHECKED_ROWS)
        discounts = jnp.where(batch.terminated, 0, self.gamma)
        targets = batch.reward + discounts * jax.vmap(online.mean_value)(batch.next_observation)
        mean = jnp.nanmean(jax.vmap(online.mean_value)(state.starts))
        metrics = {
            **super().evaluate(key, problem, state),
            "eval/min_value": low,
            "eval/max_value": high,
            "eval/clipped_below": jnp.maximum(low - mean, 0),
            "eval/clipped_above": return_range.clipping_bias((targets - high).clip(0), discounts),
        }
        return metrics | {"eval/return_spread": state.spread.width} if state.spread else metrics

    def diagnose(self, problem: Any, policy: Any, played: EpisodeResult) -> Metrics:
        low, high, returns = -policy.grid.highest, -policy.grid.lowest, played.discounted_returns
        margin = 0.01 * (high - low)
        below, above = returns < low - margin, returns > high + margin
        return {
            "eval/returns_off_grid": (below | above).mean(),
            "eval/returns_above_grid": above.mean(),
        }

    def failure(self, logged: Mapping[str, float]) -> str | None:
        low, high = logged["eval/min_value"], logged["eval/max_value"]
        width, above = high - low, logged["eval/returns_above_grid"]
        below = logged["eval/returns_off_grid"] - above
        if self.max_value is not None:
            if above > self.alpha / 2:
                return clipping_advice("max_value", high, f"{above:.0%} of them lie above it")
            if (bias := logged["eval/clipped_above"]) > return_range.TOLERATED_CLIPPING * width:
                return clipping_advice("max_value", high, f"the values lose about {bias:.3g}")
        if self.min_value is not None and self.grid_size > 1:
            # An untrained policy may do worse than any that the grid is meant for.
            is_learnt = logged["eval/predicted_cvar"] < low + _VALUE_NOISE * width
            if below > self.alpha / 2 and is_learnt:
                return clipping_advice("min_value", low, f"{below:.0%} of them lie below it")
            if (gap := logged["eval/clipped_below"]) > _VALUE_NOISE * width:
                return clipping_advice("min_value", low, f"their learnt mean is {low - gap:.3g}")
        share = logged.get("eval/return_spread", 0) / width
        if (
            0 < share < _SHARE_TO_RESOLVE
            and 0 < share * (self.grid_size - 1) < _SPACINGS_TO_RESOLVE
        ):
            return (
                f"All episodes' returns lay within {share * width:.3g} of each other, which "
                f"grid_size={self.grid_size} cannot resolve between {low:.3g} and {high:.3g}. Take "
                "any large constant out of the rewards, or set grid_size to at least "
                f"{math.ceil(1.5 * _SPACINGS_TO_RESOLVE / share):,}."
            )
        return None

    def grid_for(self, returns: ReturnRange) -> InterpolatedBudgetGrid:
        """Budgets from minus the highest return to minus the lowest."""
        low, high = returns.ends
        low = low if self.min_value is None else self.min_value
        high = high if self.max_value is None else self.max_value
        is_empty = jnp.equal(low, high)  # Until some reward is not 0, any width serves.
        low, high = (low, high + is_empty) if self.max_value is None else (low - is_empty, high)
        lowest, highest, gamma = jnp.array([-high, -low, self.gamma], jnp.float32)
        return InterpolatedBudgetGrid(
            lowest=lowest, highest=highest, gamma=gamma, size=self.grid_size
        )

    def epsilon(self, iteration: jax.Array) -> jax.Array:
        """The share of random actions."""
        steps = iteration.astype(jnp.float32) * self.steps_per_iteration
        share = falling_share(steps, self.exploration_steps, self.final_epsilon)
        return jnp.where(iteration < self.warmup_iterations, 1.0, share)

    def _untrained(self, key: jax.Array, problem: Any, observation: Any) -> NetworkCVaRPolicy:
        if isinstance(space := problem.action_space, Box):
            actions = action_grid(space, self.action_bins, self.action_layout)
        else:
            actions = np.arange(space.size, dtype=np.int32)
        normalizer = ObservationNormalizer.create(
            observation, self.critic_keys, self.normalize_observations
        )
        outputs = (1 + len(actions)) * self.grid_size
        alpha, mean_weight = jnp.array([_EXPLORING_ALPHA, self.mean_weight], jnp.float32)
        return NetworkCVaRPolicy.create(
            params=init_with_output(self.critic, key, normalizer(observation), outputs, gain=0.1),
            normalizer=normalizer,
            network=self.critic,
            grid=self.grid_for(ReturnRange.create(self.num_envs)),
            start_values=jnp.zeros(self.grid_size, jnp.float32),
            actions=jnp.asarray(actions),
            action_space=space,
            alpha=alpha,
            mean_weight=mean_weight,
        )


def follow_returns(
    algorithm: CVaRDQN,
    problem: Environment,
    state: CVaRDQNState,
    rollout: Transition,
    iteration: jax.Array,
) -> CVaRDQNState:
    """Widens the grid to hold a rollout's returns, and keeps what the networks have learnt."""
    if state.returns is None or state.spread is None:
        return state
    online, gamma = state.networks.online, algorithm.gamma
    values = jax.vmap(jax.vmap(online.mean_value))(rollout.next_observation)
    has_learnt = (iteration >= algorithm.warmup_iterations) & state.returns.reach.any()
    horizon = return_range.horizon_of(gamma, problem.episode_length)
    returns = state.returns.update(rollout, jnp.where(has_learnt, values, 0), gamma, horizon)
    grid = algorithm.grid_for(returns)

    def moved(networks: CVaRNetworks) -> CVaRNetworks:
        params, target = (
            trees.select(has_learnt, online.replace(params=x).on_grid(grid).params, x)
            for x in (online.params, networks.target_params)
        )
        return networks.replace(
            online=online.replace(params=params, grid=grid), target_params=target
        )

    is_due = (grid.lowest != online.grid.lowest) | (grid.highest != online.grid.highest)
    return state.replace(
        networks=return_range.changed_if(is_due, moved, state.networks),
        returns=returns,
        spread=state.spread.update(rollout, gamma),
    )


def td_targets(networks: CVaRNetworks, step: Transition) -> jax.Array:
    """z⁻ - (r + z)⁻ + γ Q̄(s', a*, (r + z) / γ) at every budget, with a* chosen by the online Q."""
    online, grid = networks.online, networks.online.grid
    inputs = online.normalizer(step.next_observation)
    is_best = is_largest(online.q_values(inputs))
    valued = online.replace(params=networks.target_params).q_values(inputs)
    values = online.capped(jnp.where(is_best, valued, -jnp.inf).max(axis=0))
    following = grid.interpolate(values, grid.advance(grid.positions, step.reward))
    discount = jnp.where(step.terminated, 0, grid.gamma)
    return redistributed_reward(step.reward, grid.budgets) + discount * following


def update(
    algorithm: CVaRDQN, networks: CVaRNetworks, batch: Transition
) -> tuple[CVaRNetworks, jax.Array, jax.Array]:
    """One step on the squared error. Huber's loss would discount the rare losses that matter."""
    targets = jax.vmap(td_targets, (None, 0))(networks, batch)

    def loss(online: NetworkCVaRPolicy) -> tuple[jax.Array, jax.Array]:
        q_values = jax.vmap(online.q_values)(online.normalizer(batch.observation))
        taken = jax.nn.one_hot(batch.extras, online.num_choices, dtype=bool)[..., None]
        error = jnp.square(jnp.where(taken, q_values - targets[:, None], 0)).sum() / targets.size
        # In the grid's units, so that Adam's ε and moments mean the same at any scale of rewards.
        return error / online.unit**2 if algorithm.follows_returns else error, error

    online, optimizer_state, error, skipped = algorithm.make_optimizer().descend(
        loss, networks.online, networks.optimizer_state
    )
    target = optax.incremental_update(online.params, networks.target_params, algorithm.polyak_rate)
    networks = CVaRNetworks(online=online, target_params=target, optimizer_state=optimizer_state)
    return networks, error, skipped


def run_updates(
    algorithm: CVaRDQN, key: jax.Array, networks: CVaRNetworks, replay: Replay, iteration: jax.Array
) -> tuple[CVaRNetworks, Metrics]:
    """An iteration's updates, of which there are none during the warm-up."""
    is_due = iteration >= algorithm.warmup_iterations - 1
    algorithm = algorithm.scheduled(iteration)
    keys = fast_keys(key, (algorithm.num_updates,))

    def replayed_update(
        index: jax.Array, networks: Any, _: Any
    ) -> tuple[CVaRNetworks, UpdateReport]:
        batch = replay.sample(keys[index], algorithm.batch_size)
        # While nothing valid has been stored, this makes the optimiser skip its step.
        batch = batch.replace(reward=jnp.where(replay.size > 0, batch.reward, jnp.nan))
        networks, error, skipped = update(algorithm, networks, batch)
        values = {"loss/critic": jnp.where(skipped, jnp.nan, error)}
        return networks, UpdateReport(values=values, skipped=skipped)

    return repeat_update(replayed_update, networks, algorithm.num_updates, is_due)
