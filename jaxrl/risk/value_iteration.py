"""Value iteration on the budget grid, with a certified bracket on the best CVaR."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Record, checked, hardware
from jaxrl.core.problem import StaticProblem
from jaxrl.risk.budgets import MAX_GRID_SIZE, RoundedBudgetGrid, symmetric_budgets
from jaxrl.risk.mdp import TabularMDP, check_tabular, follows_tables
from jaxrl.risk.objective import checked_alpha, cvar_by_budget, redistributed_reward
from jaxrl.risk.outcomes import TabularOutcomes
from jaxrl.risk.policies import CVaRPolicy, TabularCVaRPolicy

MAX_SWEEPS = 100_000
# Enough to reuse the buffers, and few enough for Ctrl-C.
_SWEEPS_IN_A_CALL = 32
# Both are relative to the largest possible return.
_DEFAULT_TOLERANCE, _FLOAT64_ERROR = 1e-9, 1e-13
# At its peak, solving holds about seven float64 tables.
_BYTES_PER_ENTRY = 56
# A product with the dense matrix costs about this much less for each entry than a lookup.
_DENSE_ADVANTAGE = 32
# By default the grid grows from the paper's size until the brackets at these α are this narrow.
_FIRST_GRID_SIZE, _CHECKED_ALPHAS, _WIDEST_BRACKET = 5001, (0.1, 0.5), 0.05
# Entries times sweeps: about a minute of a CPU. Nobody should wait longer unasked.
_MOST_DEFAULT_WORK = 1e10


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class CVaRSolution:
    """Two converged tables, which answer every α.

    Attributes:
      budgets: The grid.
      lower_q_values: With the axes [state, action, budget]; budgets were rounded towards zero.
      upper_q_values: The same with budgets rounded away from zero.
      sweeps: Those of both tables together.
    """

    budgets: np.ndarray = dataclasses.field(repr=False)
    lower_q_values: np.ndarray = dataclasses.field(repr=False)
    upper_q_values: np.ndarray = dataclasses.field(repr=False)
    sweeps: int
    _mdp: TabularMDP = dataclasses.field(repr=False)
    _start_values: tuple[np.ndarray, np.ndarray] = dataclasses.field(repr=False)
    _errors: tuple[float, float] = dataclasses.field(repr=False)

    def bounds(self, alpha: float) -> tuple[float, float]:
        """`policy(alpha)` has at least the first as its CVaR, and no policy exceeds the second."""
        alpha = checked_alpha(alpha)
        lower, upper = (cvar_by_budget(x, self.budgets, alpha) for x in self._start_values)
        # The best budget may lie between points, and J's slopes are between -1 and 1/α - 1.
        between = (1 - alpha) * (self.budgets[1] - self.budgets[0])
        return (
            float(lower[self._first_point(alpha)] - self._errors[0] / alpha),
            float(upper.max() + between + self._errors[1] / alpha),
        )

    def policy(self, alpha: float) -> CVaRPolicy:
        """The policy that attains the lower bound. It can be saved like any other."""
        alpha, mdp = checked_alpha(alpha), self._mdp
        return TabularCVaRPolicy(
            grid=RoundedBudgetGrid.create(mdp.return_limit, mdp.gamma, len(self.budgets)),
            q_values=jnp.asarray(self.lower_q_values, jnp.float32),
            start_values=jnp.asarray(self._start_values[0], jnp.float32),
            alpha=jnp.float32(alpha),
            first_position=jnp.float32(self._first_point(alpha)),
            action_space=mdp.action_space,
        )

    def _first_point(self, alpha: float) -> int:
        """The policy's own choice, but made in float64."""
        scores = cvar_by_budget(self._start_values[0], self.budgets, alpha)
        return int(scores.argmax()) if alpha < 1 else 0


def cvar_value_iteration(
    mdp: TabularMDP, grid_size: int | None = None, *, tolerance: float | None = None
) -> CVaRSolution:
    """Solves an MDP for every α at once, in float64.

    Args:
      mdp: Its rewards may have either sign.
      grid_size: The budgets. An even number gains one. Time and memory grow in proportion, and the
        bracket narrows in proportion. By default, enough for a bracket of 5% of the values' size.
      tolerance: Stops once a sweep changes no value by more; by default 10⁻⁹ of the largest
        possible return. The bracket includes the error that this leaves.
    """
    check_tabular(mdp, "cvar_value_iteration")
    if not follows_tables(mdp):
        raise ConfigError(
            f"Value iteration solves the tables, which know nothing of {type(mdp).__name__}'s own "
            "reset or step. Put the change in the tables."
        )
    grid_size = checked("grid_size", grid_size, int | None, minimum=2)
    tolerance = checked("tolerance", tolerance, float | None, above=0)
    if grid_size is not None:
        return _solve(mdp, grid_size, tolerance)
    solution = _solve_finely(mdp)
    return solution if tolerance is None else _solve(mdp, len(solution.budgets), tolerance)


@functools.lru_cache(maxsize=64)
def default_grid_size(problem: StaticProblem) -> int:
    """That of `cvar_value_iteration`. It may be asked for while a program is being traced."""
    with jax.core.eval_context():
        return len(_solve_finely(problem.problem).budgets)


def _solve_finely(mdp: TabularMDP) -> CVaRSolution:
    """Every step rounds the budget, so a grid that suits one γ or penalty misleads at another."""
    rewards = abs(mdp.outcomes.rewards)
    smallest = rewards.min(where=rewards > 0, initial=math.inf)  # The scale if all values are 0.
    size = _FIRST_GRID_SIZE
    while True:
        solution = _solve(mdp, size, None)
        brackets = [solution.bounds(alpha) for alpha in _CHECKED_ALPHAS]
        mean = solution.bounds(1)[0]  # It suffers no rounding, and no CVaR exceeds it.
        scale = max(smallest, abs(mean), *(max(lower, -upper) for lower, upper in brackets))
        width = max(min(upper, mean) - lower for lower, upper in brackets)
        if (excess := width / (_WIDEST_BRACKET * scale)) <= 1:
            return solution
        # Only a narrow bracket shrinks in proportion, so a wide one says little of the size needed.
        finer = 1000 * math.ceil(size // 1000 * min(max(1.25 * excess, 2), 8)) + 1
        work = solution.sweeps * solution.lower_q_values.size * finer / size
        if finer > min(MAX_GRID_SIZE, _largest_grid(mdp)) or work > _MOST_DEFAULT_WORK:
            # The bracket's upper end is loose, and all of an episode's rounding may still be small.
            if (solution.budgets[1] - solution.budgets[0]) / (1 - mdp.gamma) <= smallest:
                return solution
            raise ConfigError(
                f"Returns of {mdp.name} can reach ±{mdp.return_limit:.3g}, and {size:,} budgets "
                f"over that range leave the best CVaR uncertain by {width:.3g}. A finer grid takes "
                "much time and memory. Lower gamma or the largest reward, or choose a grid_size "
                "and read the bounds of cvar_value_iteration."
            )
        size = finer


def _solve(mdp: TabularMDP, grid_size: int, tolerance: float | None) -> CVaRSolution:
    check_solvable(mdp, grid_size, tolerance)
    lower, upper = (solve_table(mdp, grid_size, tolerance, outward=x) for x in (False, True))
    # The policy reads the table in float32, where actions this close can look equal.
    tie_error = float(np.finfo(np.float32).eps * abs(lower.q_values).max()) / (1 - mdp.gamma)
    return CVaRSolution(
        budgets=symmetric_budgets(mdp.return_limit, grid_size),
        lower_q_values=lower.q_values,
        upper_q_values=upper.q_values,
        sweeps=lower.sweeps + upper.sweeps,
        _mdp=mdp,
        _start_values=(mdp.start @ lower.q_values.max(1), mdp.start @ upper.q_values.max(1)),
        _errors=(lower.error + tie_error, upper.error),
    )


def check_solvable(mdp: TabularMDP, grid_size: int, tolerance: float | None = None) -> None:
    """Refuses what would take too much memory or too many sweeps."""
    check_table_fits(mdp, grid_size, _BYTES_PER_ENTRY)
    if (needed := _stopping_rule(mdp, tolerance)[1]) > MAX_SWEEPS:
        raise ConfigError(
            f"With gamma={mdp.gamma} value iteration may take {needed:,} sweeps, and the limit is "
            f"{MAX_SWEEPS:,}."
        )


def _stopping_rule(mdp: TabularMDP, tolerance: float | None) -> tuple[float, int]:
    """The change that is small enough, and the sweeps after which contraction assures it."""
    share = tolerance / mdp.return_limit if tolerance else _DEFAULT_TOLERANCE
    share = min(max(share, _FLOAT64_ERROR), 1)
    return share * mdp.return_limit, math.ceil(math.log(share, mdp.gamma)) + 1


def check_table_fits(mdp: TabularMDP, grid_size: int, bytes_per_entry: int) -> None:
    """Refuses a grid that is too fine for this device, before anything is allocated."""
    bytes_per_point = bytes_per_entry * mdp.num_states * mdp.action_space.size
    available = hardware.usable_memory()
    if grid_size > (largest := _largest_grid(mdp, bytes_per_entry)):
        raise ConfigError(
            f"grid_size={grid_size:,} is too large. With {mdp.num_states:,} states and "
            f"{mdp.action_space.size:,} actions it needs {grid_size * bytes_per_point / 1e9:,.1f} "
            f"GB of memory, of {available / 1e9:,.1f} GB. The limit here is {largest:,} points."
        )
    checked("grid_size", grid_size, int, maximum=MAX_GRID_SIZE)


def _largest_grid(mdp: TabularMDP, bytes_per_entry: int = _BYTES_PER_ENTRY) -> int:
    entries = mdp.num_states * mdp.action_space.size
    return int(hardware.usable_memory() // (bytes_per_entry * entries) - 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolvedTable:
    """A table that lies within `error` of its operator's fixed point."""

    q_values: np.ndarray
    error: float
    sweeps: int


def solve_table(
    mdp: TabularMDP, grid_size: int, tolerance: float | None = None, *, outward: bool = False
) -> SolvedTable:
    """Repeats the backup until it changes almost nothing."""
    tolerance, needed = _stopping_rule(mdp, tolerance)
    with in_float64():
        backup = BudgetBackup.create(mdp, grid_size, outward=outward)
        q_values, change, sweeps = jnp.zeros_like(backup.rewards), math.inf, 0
        while change > tolerance and sweeps < needed:
            limit = min(needed - sweeps, _SWEEPS_IN_A_CALL)
            q_values, last_change, done = _sweep_until(backup, q_values, tolerance, limit)
            change, sweeps = float(last_change), sweeps + int(done)
    error = (mdp.gamma * change + _FLOAT64_ERROR * mdp.return_limit) / (1 - mdp.gamma)
    return SolvedTable(q_values=np.asarray(q_values), error=error, sweeps=sweeps)


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Dividing by α and by 1 - γ would make float32's error as large as the bracket."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(True))
        if hardware.platform() not in ("cpu", "gpu"):
            stack.enter_context(jax.default_device("cpu"))
        yield


class BudgetBackup(Record):
    """(TQ)(s, a, z) = E[z⁻ - (r + z)⁻ + γ max Q(s', ·, z')], with z' rounded to the grid."""

    grid: RoundedBudgetGrid
    outcomes: TabularOutcomes
    gamma: jax.Array
    rewards: jax.Array
    """The first term's expectation, with the axes of a table."""
    transitions: jax.Array | None
    """The dense probabilities of going on, where a product with them is the faster way."""

    @classmethod
    def create(cls, mdp: TabularMDP, grid_size: int, *, outward: bool) -> "BudgetBackup":
        """Call it, and the result, `in_float64`."""
        grid = RoundedBudgetGrid.create(mdp.return_limit, mdp.gamma, grid_size, outward=outward)
        budgets = symmetric_budgets(mdp.return_limit, grid_size)
        # Copies, because JAX remembers the float32 form of an array that it has traced.
        copies = jax.tree.map(np.array, (grid, mdp.outcomes, mdp.gamma))
        grid, outcomes, gamma = jax.device_put(copies)
        return cls(
            grid=grid,
            outcomes=outcomes,
            gamma=gamma,
            rewards=_expected_rewards(grid, outcomes, budgets, gamma),
            transitions=jax.device_put(_dense_transitions(mdp)),
        )

    def __call__(self, q_values: jax.Array) -> jax.Array:
        values = q_values.max(axis=1)
        if self.transitions is not None:
            points = self.grid.next_points(self.outcomes.rewards[..., :1])
            mixed = self.transitions @ values
            following = jnp.take_along_axis(mixed, points, axis=2, mode="promise_in_bounds")
            return self.rewards + self.gamma * following

        def next_values(outcome: TabularOutcomes) -> jax.Array:
            places = outcome.next_states, self.grid.next_points(outcome.rewards)
            return values.at[places].get(mode="promise_in_bounds") * ~outcome.terminated

        return self.rewards + self.gamma * _expectation(next_values, self.outcomes, self.grid)


@functools.partial(jax.jit, donate_argnums=1)
def _sweep_until(backup: BudgetBackup, q_values: jax.Array, tolerance: float, limit: int) -> Any:
    """Returns the table, its last change, and the sweeps made."""

    def sweep(loop: tuple[jax.Array, Any, Any]) -> tuple[jax.Array, Any, Any]:
        q_values, _, done = loop
        updated = backup(q_values)
        return updated, abs(updated - q_values).max(), done + 1

    return jax.lax.while_loop(
        lambda loop: (loop[1] > tolerance) & (loop[2] < limit), sweep, (q_values, jnp.inf, 0)
    )


def _expectation(function: Any, outcomes: TabularOutcomes, grid: RoundedBudgetGrid) -> jax.Array:
    """One outcome at a time, so that memory stays that of a table."""

    def add(total: jax.Array, outcome: TabularOutcomes) -> tuple[jax.Array, None]:
        return total + outcome.probabilities * function(outcome), None

    one_by_one = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0)[..., None], outcomes)
    zeros = jnp.zeros((*outcomes.rewards.shape[:2], grid.size))
    return jax.lax.scan(add, zeros, one_by_one)[0]


@jax.jit
def _expected_rewards(
    grid: RoundedBudgetGrid, outcomes: TabularOutcomes, budgets: jax.Array, gamma: jax.Array
) -> jax.Array:
    """Where float32 rounds a budget a hair the wrong way, that hair is charged to the reward.

    Values change by at most as much as the budget does, so each table stays a true bound.
    """

    def reward(outcome: TabularOutcomes) -> jax.Array:
        exact = jnp.clip((outcome.rewards + budgets) / gamma, budgets[0], budgets[-1])
        rounded = budgets[grid.next_points(outcome.rewards)]
        inner, outer = (exact, rounded) if grid.outward else (rounded, exact)
        wrong_way = abs(inner - inner.clip(jnp.minimum(outer, 0), jnp.maximum(outer, 0)))
        # What is only float64's own error would part actions that tie, and is allowed for anyway.
        is_real = ~outcome.terminated & (wrong_way > _FLOAT64_ERROR / 10 * budgets[-1])
        charge = gamma * wrong_way * is_real
        plain = redistributed_reward(outcome.rewards, budgets)
        return plain + (charge if grid.outward else -charge)

    return _expectation(reward, outcomes, grid)


def _dense_transitions(mdp: TabularMDP) -> np.ndarray | None:
    """Successors can be averaged before the budget moves only if they share their reward."""
    outcomes = mdp.outcomes
    states, actions, width = outcomes.rewards.shape
    if states > _DENSE_ADVANTAGE * width or np.ptp(outcomes.rewards, axis=2).any():
        return None
    dense = np.zeros((states, actions, states))
    places = (*np.indices(outcomes.rewards.shape, sparse=True)[:2], outcomes.next_states)
    np.add.at(dense, places, outcomes.probabilities * ~outcomes.terminated)
    return dense
