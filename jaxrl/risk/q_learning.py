"""Tabular Q-learning for static CVaR (Muni et al., 2026)."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Discrete, Metrics, Record, option, trees
from jaxrl.core.problem import StaticProblem
from jaxrl.risk import value_iteration
from jaxrl.risk.budgets import MAX_GRID_SIZE, RoundedBudgetGrid
from jaxrl.risk.learner import BudgetExplorer, CVaRLearner
from jaxrl.risk.mdp import TabularMDP, check_tabular, follows_tables
from jaxrl.risk.objective import redistributed_reward
from jaxrl.risk.outcomes import reachable_states
from jaxrl.risk.policies import TabularCVaRPolicy
from jaxrl.rl import collector
from jaxrl.rl.collector import EnvSlot, Transition
from jaxrl.rl.evaluation import EpisodeResult

# The table, and the copies that exporting and saving it make.
_BYTES_PER_ENTRY = 12
_MAX_VISITS = np.iinfo(np.int32).max - 1
_MAX_LISTED_REWARDS = 32
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class CVaRTable(Record):
    """Q with the axes [state, action, budget], and how often each state and action was updated."""

    q_values: jax.Array
    visits: jax.Array


class CVaRQState(Record):
    """Everything that Q-learning needs to continue."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("start",)

    table: CVaRTable
    grid: RoundedBudgetGrid
    start: jax.Array
    slots: EnvSlot


class CVaRQ(CVaRLearner):
    """The environment ignores the budget, so each transition updates a whole row of budgets."""

    name: ClassVar[str] = "cvar_q"
    derived_options: ClassVar[tuple[str, ...]] = ("grid_size",)

    grid_size: int | None = option(
        None, "Budgets; or as many as value iteration needs.", minimum=2, maximum=MAX_GRID_SIZE
    )
    unroll_length: int = option(64, "Steps of each environment in an iteration.", minimum=1)
    epsilon: float = option(1.0, "The share of random actions.", minimum=0, maximum=1)
    learning_rate: float = option(1.0, "The first step size.", minimum=0, maximum=1)
    rate_decay: float = option(
        0.01, "After N visits the step is divided by 1 + this * N.", minimum=0
    )
    decay_power: float = option(1.0, "The exponent of that divisor.", minimum=0, maximum=1)
    final_rate_fraction: float = option(
        1e-4, "The least share of the first step size.", minimum=0, maximum=1
    )
    eval_diagnostics: bool = option(True, "Also evaluate the distance from value iteration.")

    def check(self, problem: Any) -> None:
        check_tabular(problem, "CVaRQ")
        size = self.grid_size_on(problem)
        value_iteration.check_table_fits(problem, size, _BYTES_PER_ENTRY)
        if self.eval_diagnostics:
            try:
                value_iteration.check_solvable(problem, size)
            except ConfigError as error:
                raise ConfigError(f"{error} eval_diagnostics=False needs less.") from None

    def grid_size_on(self, problem: TabularMDP) -> int:
        """The budgets that it uses for an MDP."""
        return self.grid_size or value_iteration.default_grid_size(StaticProblem(problem))

    def init(self, key: jax.Array, problem: TabularMDP) -> CVaRQState:
        size = self.grid_size_on(problem)
        grid = RoundedBudgetGrid.create(problem.return_limit, problem.gamma, size)
        pairs = problem.num_states, problem.action_space.size
        table = CVaRTable(
            q_values=jnp.zeros((*pairs, grid.size), jnp.float32), visits=jnp.zeros(pairs, jnp.int32)
        )
        start = jnp.asarray(problem.start, jnp.float32)
        explorer = self._explorer(table, grid)
        slots = collector.init_slots(key, problem, explorer, self.num_envs, stagger=False)
        return CVaRQState(table=table, grid=trees.strongly_typed(grid), start=start, slots=slots)

    def step(
        self, key: jax.Array, problem: TabularMDP, state: CVaRQState, iteration: jax.Array
    ) -> tuple[CVaRQState, Metrics]:
        explorer = self._explorer(state.table, state.grid)
        slots, rollout, metrics = collector.collect(
            key, problem, explorer, state.slots, self.unroll_length
        )
        steps = trees.merge_leading_axes(rollout)
        table = learn(self, state.grid, state.table, steps, _known_rewards(problem))
        return state.replace(table=table, slots=slots), metrics

    def policy(self, state: CVaRQState) -> TabularCVaRPolicy:
        values = state.table.q_values.max(axis=1)
        start_values = jnp.dot(state.start, values, precision="highest")
        return self._greedy(state.table, state.grid, start_values)

    def check_start(
        self, problem: TabularMDP, policy: TabularCVaRPolicy, options: Mapping[str, Any]
    ) -> None:
        theirs = policy.grid
        own = RoundedBudgetGrid.create(problem.return_limit, problem.gamma, theirs.size)
        if (own.spacing, own.gamma) != (theirs.spacing, theirs.gamma):
            raise ConfigError(
                f"The source's table is for gamma={theirs.gamma:g} and returns up to "
                f"{theirs.budgets[-1]:g}, and {problem.name} has gamma={problem.gamma:g} and "
                f"returns up to {problem.return_limit:g}."
            )

    def diagnose(
        self, problem: TabularMDP, policy: TabularCVaRPolicy, episodes: EpisodeResult
    ) -> Metrics:
        metrics = {}
        if not follows_tables(problem):
            outside = abs(episodes.discounted_returns) > 1.01 * problem.return_limit
            metrics["eval/returns_off_grid"] = outside.mean()
        if not self.eval_diagnostics:
            return metrics
        states = np.flatnonzero(reachable_states(problem.outcomes, problem.start))
        exact = _fixed_point(StaticProblem(problem), policy.grid.size)[states]
        errors = abs(policy.q_values[states] - exact)
        return metrics | {"eval/largest_q_error": errors.max(), "eval/mean_q_error": errors.mean()}

    def failure(self, logged: Mapping[str, float]) -> str | None:
        if not (share := logged.get("eval/returns_off_grid")):
            return None
        return (
            f"{share:.1%} of the returns lie beyond the grid, because the MDP's own step pays more "
            "than its tables list. Put those rewards in the tables."
        )

    def step_size(self, visits: jax.Array) -> jax.Array:
        """β for a state and action with so many earlier updates."""
        share = (1 + self.rate_decay * visits.astype(jnp.float32)) ** -self.decay_power
        return self.learning_rate * jnp.maximum(share, self.final_rate_fraction)

    def _greedy(self, table: CVaRTable, grid: Any, start_values: jax.Array) -> TabularCVaRPolicy:
        return TabularCVaRPolicy.create(
            q_values=table.q_values,
            grid=grid,
            start_values=start_values,
            alpha=self.alpha,
            action_space=Discrete(size=table.q_values.shape[1]),
        )

    def _explorer(self, table: CVaRTable, grid: RoundedBudgetGrid) -> BudgetExplorer:
        """It draws its own first budgets, so it needs no values of the start."""
        greedy = self._greedy(table, grid, jnp.zeros(grid.size, jnp.float32))
        return BudgetExplorer(greedy=greedy.replace(first_position=0.0), epsilon=self.epsilon)


def learn(
    algorithm: CVaRQ,
    grid: RoundedBudgetGrid,
    table: CVaRTable,
    steps: Transition,
    known_rewards: np.ndarray | None = None,
) -> CVaRTable:
    """Applies transitions one after another, each to the table that the last one left.

    `known_rewards` lists every reward that can occur, in order. It only saves time.
    """
    next_points = _budget_mover(grid, known_rewards)

    def update(carry: tuple[CVaRTable, jax.Array], inputs: Any) -> tuple[Any, None]:
        (table, next_values), (step, upcoming_state) = carry, inputs
        pair = step.observation, step.action
        visits, row = _read(table.visits, pair), _read(table.q_values, pair)
        rate = jnp.where(step.valid, algorithm.step_size(visits), 0)
        discount = jnp.where(step.terminated, 0, grid.gamma)
        following = _read(next_values, next_points(step.reward))
        targets = redistributed_reward(step.reward, grid.budgets) + discount * following
        table = CVaRTable(
            q_values=table.q_values.at[pair].set(row + rate * (targets - row), **_IN_BOUNDS),
            visits=table.visits.at[pair].set(jnp.minimum(visits + step.valid, _MAX_VISITS)),
        )
        # Carried, because XLA would otherwise fuse the maximum into the lookup, which is slower.
        return (table, _state_values(table, upcoming_state)), None

    start = table, _state_values(table, steps.next_observation[0])
    return jax.lax.scan(update, start, (steps, jnp.roll(steps.next_observation, -1)))[0][0]


def _budget_mover(
    grid: RoundedBudgetGrid, known_rewards: np.ndarray | None
) -> Callable[[jax.Array], jax.Array]:
    """A function from a reward to the point that each budget moves to."""
    if known_rewards is None or len(known_rewards) > _MAX_LISTED_REWARDS:
        return grid.next_points
    listed = grid.next_points(known_rewards[:, None])
    return lambda reward: _read(listed, (reward > known_rewards[:-1]).sum())


def _known_rewards(mdp: TabularMDP) -> np.ndarray | None:
    return np.unique(mdp.outcomes.rewards.astype(np.float32)) if follows_tables(mdp) else None


def _state_values(table: CVaRTable, state: jax.Array) -> jax.Array:
    return _read(table.q_values, state).max(axis=0)


def _read(array: jax.Array, index: Any) -> jax.Array:
    return array.at[index].get(**_IN_BOUNDS)


@functools.lru_cache(maxsize=1)
def _fixed_point(problem: StaticProblem, grid_size: int) -> np.ndarray:
    """Solved once, while the evaluation is being traced."""
    with jax.core.eval_context():
        return value_iteration.solve_table(problem.problem, grid_size).q_values.astype(np.float32)
