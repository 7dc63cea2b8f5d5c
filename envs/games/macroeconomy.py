"""Households who save at prices that their own savings set, under productivity shocks."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, option
from jaxrl.envs.games.built_in import BuiltInGame, gamma_option, horizon_option
from jaxrl.mean_field.game import Aggregate, Outcomes

_SMALL_AMOUNT = 1e-6


class Macroeconomy(BuiltInGame):
    """The Krusell-Smith economy of Wibault et al. (2026). Agents observe the prices.

    A state is `wealth index * income_points + income index`; an action, a share to consume.
    """

    wealth_points: int = option(200, "Points of the wealth grid.", minimum=2)
    income_points: int = option(5, "Points of the income grid.", minimum=2)
    num_actions: int = option(20, "Shares of its resources that an agent can consume.", minimum=1)
    horizon: int = horizon_option(128)
    gamma: float = gamma_option(0.95)
    min_wealth: float = option(0.0, "The lowest point of its grid.", minimum=0)
    max_wealth: float = option(99.0, "The highest point. Savings beyond it are lost.", above=0)
    min_income: float = option(0.1, "The lowest point of its grid.", above=0)
    max_income: float = option(2.0, "The highest point.", above=0)
    grid_offset: float = option(0.25, "Grids are geometric in x + max(lowest, this).", above=0)
    capital_share: float = option(0.36, "α: capital's exponent in output.", minimum=0, maximum=1)
    risk_aversion: float = option(2.0, "σ of the utility; 1 is the logarithm.", minimum=0)
    persistence: float = option(0.9, "ρ of the log productivity.", minimum=-1, maximum=1)
    volatility: float = option(0.03, "ν: deviation of its shocks.", minimum=0)
    income_mobility: float = option(
        0.1, "The chance that income rises a point, and that it falls.", minimum=0, maximum=0.5
    )
    common_noise: bool = option(True, "Whether productivity has shocks.")
    idiosyncratic_noise: bool = option(True, "Whether incomes change.")

    actions_are_shares = True

    def validate(self) -> None:
        for name in ("wealth", "income"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if low >= high:
                raise ConfigError(f"max_{name}={high} must be above min_{name}={low}.")

    @property
    def num_states(self) -> int:
        return self.wealth_points * self.income_points

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.wealth_points, self.income_points

    @property
    def wealth_grid(self) -> np.ndarray:
        """The wealth at each of its indices."""
        return self._grid(self.min_wealth, self.max_wealth, self.wealth_points)

    @property
    def income_grid(self) -> np.ndarray:
        """The income at each of its indices."""
        return self._grid(self.min_income, self.max_income, self.income_points)

    def noise_path(self, shocks: Any) -> jax.Array:
        """The log productivity that follows from one standard normal shock for each step."""
        shocks = jnp.asarray(shocks, float)
        if shocks.shape != (self.horizon,):
            raise ConfigError(f"Give {self.horizon} shocks, not an array of shape {shocks.shape}.")

        def step(z: jax.Array, shock: jax.Array) -> tuple[jax.Array, jax.Array]:
            return self.persistence * z + self.volatility * shock, z

        last, earlier = jax.lax.scan(step, jnp.zeros(()), shocks)
        return jnp.append(earlier, last)

    def list_noise(self) -> list[tuple[float, Any]] | None:
        return None if self.common_noise else [(1.0, np.zeros(self.horizon + 1))]

    def draw_noise(self, key: jax.Array) -> jax.Array:
        return self.noise_path(self.common_noise * jax.random.normal(key, (self.horizon,)))

    def summarize(self, now: Aggregate) -> dict[str, jax.Array]:
        shares, alpha = now.distribution.reshape(self.state_shape), self.capital_share
        wealth = (shares.sum(1) * self.wealth_grid).sum()
        income = (shares.sum(0) * self.income_grid).sum()
        interest_rate = alpha * (income / (wealth + _SMALL_AMOUNT)) ** (1 - alpha)
        wage = (1 - alpha) * (wealth / (income + _SMALL_AMOUNT)) ** alpha
        return {
            "mean_wealth": wealth,
            "mean_income": income,
            "interest_rate": jnp.exp(now.noise) * interest_rate,
            "wage": jnp.exp(now.noise) * wage,
        }

    def observe(self, now: Aggregate) -> Any:
        return [now.summary["interest_rate"], now.summary["wage"]]

    def state_features(self, state: jax.Array) -> Any:
        wealth, income = jnp.divmod(state, self.income_points)
        return [wealth / (self.wealth_points - 1), income / (self.income_points - 1)]

    def move(self, state: jax.Array, action: jax.Array, now: Aggregate) -> Outcomes:
        """Savings are split between the two nearest points, which keeps their mean."""
        savings = (1 - self._consumed_share(action)) * self._resources(state, now)
        offset, last = self._offset(self.min_wealth), self.wealth_points - 1
        lowest, highest = self.min_wealth + offset, self.max_wealth + offset
        spacing = math.log(highest / lowest) / last
        # The grid is geometric, so neither the cell nor the share needs a search or a look-up.
        place = (jnp.log((savings + offset) / lowest) / spacing).clip(0, last)
        below = place.astype(int).clip(max=last - 1)
        upper = ((jnp.exp((place - below) * spacing) - 1) / math.expm1(spacing)).clip(0, 1)
        lower_state = below * self.income_points + state % self.income_points
        return [lower_state, lower_state + self.income_points], [1 - upper, upper]

    def disturb(self, state: jax.Array, now: Aggregate) -> Outcomes:
        if not self.idiosyncratic_noise:
            return state
        income, chance = state % self.income_points, self.income_mobility
        incomes = jnp.clip(income + np.array([-1, 0, 1]), 0, self.income_points - 1)
        return state - income + incomes, [chance, 1 - 2 * chance, chance]

    def reward(
        self, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
    ) -> jax.Array:
        return self._utility(self._consumed_share(action) * self._resources(state, now))

    def terminal_reward(
        self, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
    ) -> jax.Array:
        return self._utility(self._resources(state, now))

    def _consumed_share(self, action: jax.Array) -> jax.Array:
        return (action + 0.5) / self.num_actions

    def _resources(self, state: jax.Array, now: Aggregate) -> jax.Array:
        indices = jnp.divmod(state, self.income_points)
        wealth, income = map(jnp.take, (self.wealth_grid, self.income_grid), indices)
        return jnp.asarray(
            (1 + now.summary["interest_rate"]) * wealth + now.summary["wage"] * income
        )

    def _utility(self, consumption: jax.Array) -> jax.Array:
        power = 1 - self.risk_aversion
        if power == 0:
            return jnp.log(consumption)
        # A whole power is a few products, which are many times faster.
        return consumption ** (int(power) if power.is_integer() else power) / power

    def _offset(self, lowest: float) -> float:
        return max(lowest, self.grid_offset)

    def _grid(self, lowest: float, highest: float, points: int) -> np.ndarray:
        offset = self._offset(lowest)
        return np.geomspace(lowest + offset, highest + offset, points) - offset
