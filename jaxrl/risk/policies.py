"""Policies that carry a budget, and so depend on the rewards collected so far."""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Box, ConfigError, Decision, Discrete, Policy, Record, static
from jaxrl.risk.objective import checked_alpha, cvar_by_budget, greedy_action


class BudgetCarry(Record):
    """Where on its grid a policy's budget was at the last action, if there was one."""

    position: jax.Array
    started: jax.Array


class CVaRPolicy(Policy):
    """Maximises the CVaR of the discounted return. It never samples."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("start_values", "alpha", "first_position")

    grid: Any
    start_values: jax.Array
    """V(z) at an episode's start, averaged over starts."""
    alpha: Any
    first_position: Any
    """Of the budget that is best for `alpha`."""
    action_space: Box | Discrete = static()

    @classmethod
    def create(cls, *, grid: Any, start_values: jax.Array, alpha: Any, **fields: Any) -> Self:
        """A policy that starts with the best budget for `alpha`."""
        fields["first_position"] = _best_position(grid, start_values, alpha)
        return cls(grid=grid, start_values=start_values, alpha=alpha, **fields)

    def with_alpha(self, alpha: float) -> Self:
        """The policy for another share of the worst episodes. Nothing needs training again."""
        share = jnp.asarray(checked_alpha(alpha), jnp.float32)
        position = _best_position(self.grid, self.start_values, share)
        return self.replace(alpha=share, first_position=position)

    def _own_gamma(self) -> Any:
        return self.grid.gamma

    @property
    def predicted_cvar(self) -> jax.Array:
        """What its own values promise. Of learnt values this is no bound."""
        return jnp.max(cvar_by_budget(self.start_values, self.grid.budgets, self.alpha))

    @property
    def num_choices(self) -> int:
        """The actions among which it picks."""
        return self.action_space.size

    @abc.abstractmethod
    def choose(self, observation: Any, position: jax.Array) -> jax.Array:
        """The number of the best action with a budget."""

    def to_action(self, choice: jax.Array) -> jax.Array:
        """That action in the task's units."""
        return choice

    def initial_carry(self) -> BudgetCarry:
        position = jnp.asarray(self.first_position, jnp.float32)
        return BudgetCarry(position=position, started=jnp.array(False))

    def act(self, key: Any, carry: BudgetCarry, observation: Any, reward: Any) -> Decision:
        moved = self.grid.advance(carry.position, reward)
        position = jnp.where(carry.started, moved, carry.position).astype(jnp.float32)
        choice = self.choose(observation, position).astype(jnp.int32)
        carry = BudgetCarry(position=position, started=jnp.array(True))
        return Decision(action=self.to_action(choice), carry=carry, extras=choice)


def _best_position(grid: Any, start_values: jax.Array, alpha: Any) -> jax.Array:
    """J need not be concave, so the whole grid is searched."""
    best = jnp.argmax(cvar_by_budget(start_values, grid.budgets, alpha))
    # For the mean the lowest budget is exactly right, and others can win only by error.
    return jnp.where(alpha < 1, best, 0).astype(jnp.float32)


class TabularCVaRPolicy(CVaRPolicy):
    """Greedy in a table with the axes [state, action, budget]."""

    q_values: jax.Array

    def choose(self, observation: Any, position: jax.Array) -> jax.Array:
        if not isinstance(observation, jax.core.Tracer):
            self._check_state(observation)
        table, point = jnp.asarray(self.q_values), position.astype(jnp.int32)
        return greedy_action(table[observation, :, point], table[observation, :, 0])

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        if not jnp.issubdtype(getattr(observation, "dtype", float), jnp.integer):
            raise ConfigError("This policy's observations are the numbers of a table's states.")
        return tuple(observation.shape)

    def example_observation(self) -> Any:
        return np.int32(0)

    def _check_task(self, env: Any) -> None:
        if (count := getattr(env, "num_states", None)) not in (None, len(self.q_values)):
            raise ConfigError(
                f"The policy knows {len(self.q_values):,} states, and {env.name} has {count:,}."
            )
        if count and (own := np.float32(self.grid.gamma)) != np.float32(env.gamma):
            raise ConfigError(
                f"The policy's budgets and its CVaR are for gamma={own:g}, and {env.name} has "
                f"gamma={env.gamma:g}. Solve or train it with that discount."
            )

    def _check_state(self, observation: Any) -> None:
        """JAX would read another row without a word."""
        state, count = np.asarray(observation), len(self.q_values)
        if state.shape or state.dtype.kind not in "iu" or not 0 <= state < count:
            raise ConfigError(f"The observation {observation!r} is no state from 0 to {count - 1}.")
