"""Double DQN for static CVaR, with the budget grid as the network's output."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Box, ConfigError, Environment, Metrics, Record, option, planned, trees
from jaxrl.core.extrema import is_largest
from jaxrl.core.random_streams import fast_keys
from jaxrl.nn.networks import init_with_output
from jaxrl.risk import grid_checks
from jaxrl.risk.budgets import InterpolatedBudgetGrid
from jaxrl.risk.grid_checks import ReturnSpread
from jaxrl.risk.learner import BudgetExplorer, CVaRLearner
from jaxrl.risk.mdp import TabularMDP
from jaxrl.risk.network_policy import ActionLayout, NetworkCVaRPolicy, action_grid, count_actions
from jaxrl.risk.objective import redistributed_reward
from jaxrl.rl import collector, return_range
from jaxrl.rl.algorithm import blank_observation, check_observed
from jaxrl.rl.collector import EnvSlot, Transition
from jaxrl.rl.evaluation import EpisodeResult
from jaxrl.rl.experience import Experience, Minibatch
from jaxrl.rl.q_learning import QLearning, QNetworks
from jaxrl.rl.replay import Replay
from jaxrl.rl.return_range import BoundedValues, ReturnRange
from jaxrl.rl.updates import Loss, UpdateReport

MAX_OUTPUTS = 1_000_000
_STARTS = 64
# Fixed, so that the option `alpha` changes only scores and exports.
_EXPLORING_ALPHA = 0.1


class CVaRDQNState(Record):
    """Everything that the neural learner needs to continue."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("starts", "spread")

    networks: QNetworks
    replay: Replay
    """Its rows are whole `Transition`s."""
    slots: EnvSlot
    starts: Any
    """First observations, over which the values that choose the first budget are averaged."""
    returns: ReturnRange | None = None
    """What the grid follows, unless both of its ends are fixed."""
    spread: ReturnSpread | None = None

    @property
    def learner(self) -> QNetworks:
        """The networks, by the name that the off-policy loop uses."""
        return self.networks

    def with_learner(self, learner: QNetworks) -> Self:
        """The same state, with other networks."""
        return self.replace(networks=learner)


class CVaRDQN(CVaRLearner, QLearning, BoundedValues):
    """CVaR Q-learning for observations of any kind. Continuous actions are put on a grid.

    With `grid_size=1` it is an ordinary, risk-neutral double DQN.
    """

    name: ClassVar[str] = "cvar_dqn"

    gamma: float = option(0.99, "Discount factor.", above=0, maximum=1)
    min_value: float | None = option(
        None, "The least discounted return, from any state; or found in training.", maximum=0
    )
    max_value: float | None = option(
        None, "The greatest discounted return; or found in training.", minimum=0
    )
    grid_size: int = option(65, "Budgets. With one, it learns only the mean.", minimum=1)
    mean_weight: float = option(0.2, "Actions maximise CVaR plus this times the mean.", minimum=0)
    action_bins: int = option(3, "Levels of each continuous action.", minimum=2, maximum=1001)
    action_layout: ActionLayout = option("full", "full, or axes: one coordinate at a time.")
    exploration_steps: float = planned(1e5, steps=4e5, grows=False)

    def validate(self) -> None:
        super().validate()
        if all(isinstance(x, float) and x == 0 for x in (self.min_value, self.max_value)):
            raise ConfigError("min_value and max_value are both 0. They must span the returns.")

    def check(self, problem: Any) -> None:
        check_observed(problem, self.critic_keys)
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

    def init(self, key: jax.Array, problem: Environment) -> CVaRDQNState:
        network_key, start_key, env_key = jax.random.split(key, 3)
        starts = jax.vmap(problem.reset)(jax.random.split(start_key, _STARTS))[1]
        networks = self.init_learner(network_key, blank_observation(problem), problem.action_space)
        explorer = BudgetExplorer(greedy=networks.online, epsilon=1.0)
        slots = self.init_slots(env_key, problem, explorer)
        rollout = jax.eval_shape(lambda: collector.collect(key, problem, explorer, slots, 1)[1])
        example = jax.tree.map(lambda x: jnp.zeros(x.shape[2:], x.dtype), rollout)
        replay = self.init_replay(problem, example)
        state = CVaRDQNState(networks=networks, replay=replay, slots=slots, starts=starts)
        if not self.follows_returns:
            return state
        return state.replace(
            returns=ReturnRange.create(self.num_envs), spread=ReturnSpread.create(self.num_envs)
        )

    def init_learner(self, key: jax.Array, observation: Any, action_space: Any) -> QNetworks:
        actions = self._actions(action_space)
        normalizer = self.normalizer(observation, self.critic_keys)
        outputs = (1 + len(actions)) * self.grid_size
        alpha, mean_weight = jnp.array([_EXPLORING_ALPHA, self.mean_weight], jnp.float32)
        online = NetworkCVaRPolicy.create(
            params=init_with_output(self.critic, key, normalizer(observation), outputs, gain=0.1),
            normalizer=normalizer,
            network=self.critic,
            grid=self.grid_for(ReturnRange.create(self.num_envs)),
            start_values=jnp.zeros(self.grid_size, jnp.float32),
            actions=jnp.asarray(actions),
            action_space=action_space,
            alpha=alpha,
            mean_weight=mean_weight,
        )
        return QNetworks.create(online, self.make_optimizer())

    def _actions(self, space: Any) -> np.ndarray:
        if isinstance(space, Box):
            return action_grid(space, self.action_bins, self.action_layout)
        return np.arange(space.size, dtype=np.int32)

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

    def explorer(self, problem: Any, state: CVaRDQNState, iteration: jax.Array) -> BudgetExplorer:
        return BudgetExplorer(greedy=state.networks.online, epsilon=self.epsilon(iteration))

    def store(self, replay: Replay, rollout: Transition) -> Replay:
        return replay.add(*trees.merge_leading_axes((rollout, rollout.valid)))

    def sample(self, key: jax.Array, replay: Replay, size: int) -> Experience:
        return Experience.of(replay.sample(key, size))

    def update_keys(self, key: jax.Array) -> jax.Array:
        return fast_keys(key, (self.num_updates, 1))

    def remember(
        self, problem: Environment, state: CVaRDQNState, rollout: Transition, iteration: jax.Array
    ) -> CVaRDQNState:
        """Also widens the grid to hold the returns, and keeps what the networks have learnt."""
        state = super().remember(problem, state, rollout, iteration)
        if state.returns is None or state.spread is None:
            return state
        online, gamma = state.networks.online, self.gamma
        values = jax.vmap(jax.vmap(online.mean_value))(rollout.next_observation)
        first = 0 if self.starts_trained else self.warmup_iterations
        has_learnt = (iteration >= first) & state.returns.reach.any()
        horizon = return_range.horizon_of(gamma, problem.episode_length)
        returns = state.returns.update(rollout, jnp.where(has_learnt, values, 0), gamma, horizon)
        grid = self.grid_for(returns)

        def moved(networks: QNetworks) -> QNetworks:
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

    def update(
        self, key: jax.Array, learner: QNetworks, batch: Minibatch, count: jax.Array
    ) -> tuple[QNetworks, UpdateReport]:
        """Descends the squared error. Huber's loss would discount the rare losses that matter."""
        targets = jax.vmap(td_targets, (None, 0))(learner, batch)

        def loss(online: NetworkCVaRPolicy) -> Loss:
            errors = jax.vmap(online.q_values)(batch.critic_inputs) - targets[:, None]
            taken = jax.nn.one_hot(batch.action, online.num_choices, dtype=bool)[..., None]
            error = jnp.square(jnp.where(taken, errors, 0)).sum() / targets.size
            # In the grid's units, Adam's ε and moments mean the same at any scale of rewards.
            return error / online.unit**2 if self.follows_returns else error, {"loss/critic": error}

        learner, report = learner.descend(loss, self.make_optimizer())
        return learner.track(self.polyak_rate), report

    def policy(self, state: CVaRDQNState) -> NetworkCVaRPolicy:
        online: NetworkCVaRPolicy = state.networks.online
        q_values = jax.vmap(online.q_values)(online.normalizer(state.starts))
        # A start that was not finite must not spoil the choice of every episode's budget.
        start_values = jnp.nanmean(online.capped(q_values.max(axis=1)), axis=0)
        return online.replace(start_values=start_values).with_alpha(self.alpha)

    def value_range(self, policy: NetworkCVaRPolicy) -> tuple[jax.Array, jax.Array]:
        return -policy.grid.highest, -policy.grid.lowest

    def check_start(
        self, problem: Environment, policy: NetworkCVaRPolicy, options: Mapping[str, Any]
    ) -> None:
        super().check_start(problem, policy, options)
        if not np.array_equal(policy.actions, self._actions(problem.action_space)):
            raise ConfigError("The source has other actions. Set action_layout as it was.")

    def with_policy(self, state: CVaRDQNState, policy: NetworkCVaRPolicy) -> CVaRDQNState:
        if state.returns is None:
            return state
        return state.replace(returns=state.returns.covering(self.value_range(policy)))

    def evaluate(self, key: jax.Array, problem: Environment, state: CVaRDQNState) -> Metrics:
        rows = self.sample(key, state.replay, return_range.CHECKED_ROWS)
        metrics = {
            **super().evaluate(key, problem, state),
            **grid_checks.value_metrics(state.networks.online, rows, state.starts, self.gamma),
        }
        return metrics | {"eval/return_spread": state.spread.width} if state.spread else metrics

    def diagnose(self, problem: Any, policy: Any, episodes: EpisodeResult) -> Metrics:
        return grid_checks.return_metrics(policy, episodes.discounted_returns)

    def failure(self, logged: Mapping[str, float]) -> str | None:
        reason = None
        if self.max_value is not None:
            reason = grid_checks.clipped_above(logged, self.alpha)
        if self.min_value is not None and self.grid_size > 1:
            reason = reason or grid_checks.clipped_below(logged, self.alpha)
        return reason or grid_checks.unresolved(logged, self.grid_size)


def td_targets(networks: QNetworks, step: Minibatch) -> jax.Array:
    """z⁻ - (r + z)⁻ + γ Q̄(s', a*, (r + z) / γ) at every budget, with a* chosen by the online Q."""
    online, grid, inputs = networks.online, networks.online.grid, step.next_critic_inputs
    is_best, valued = is_largest(online.q_values(inputs)), networks.target.q_values(inputs)
    values = online.capped(jnp.where(is_best, valued, -jnp.inf).max(axis=0))
    following: jax.Array = grid.interpolate(values, grid.advance(grid.positions, step.reward))
    return redistributed_reward(step.reward, grid.budgets) + step.discount * following
