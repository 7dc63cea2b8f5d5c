"""Agents who want to be near a bar while it is open, and not next to it once it closes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, checked, option
from jaxrl.envs.games.built_in import BuiltInGame, gamma_option, horizon_option
from jaxrl.mean_field.game import Aggregate, Outcomes
from jaxrl.mean_field.soundness import describe_probabilities, is_distribution


class BeachBar(BuiltInGame):
    """The beach bar of Wibault et al. (2026). The bar is a wall, and nobody sees the time."""

    num_states: int = option(101, "Cells on the beach.", minimum=5, maximum=10_001)
    max_move: int = option(5, "The longest move to either side.", minimum=1)
    horizon: int = horizon_option(30)
    gamma: float = gamma_option(0.99)
    bar: int | None = option(None, "The bar's cell; or random in the middle half.", minimum=1)
    closure_time: int | None = option(None, "When it may close; or half the horizon.", minimum=0)
    closure_probability: float = option(
        0.5, "The chance that the bar closes.", minimum=0, maximum=1
    )
    closure_penalty: float | None = option(None, "For standing by a closed bar; or `num_states`.")
    distance_cost: float = option(1.0, "Weight of the distance to an open bar.")
    action_cost: float = option(1.0, "Weight of the move's length over `num_states`.")
    slip_probabilities: tuple[float, ...] = option(
        (0.05, 0.1, 0.7, 0.1, 0.05), "Of an agent's own noise, centred on no slip.", minimum=0
    )
    common_noise: bool = option(True, "Whether the bar may close.")
    idiosyncratic_noise: bool = option(True, "Whether agents slip.")

    def validate(self) -> None:
        checked("bar", self.bar, int | None, minimum=1, maximum=self.num_states - 2)
        slips = np.array(self.slip_probabilities)
        if len(slips) % 2 == 0:
            raise ConfigError("slip_probabilities needs an odd number of entries.")
        if not is_distribution(slips):
            raise ConfigError(f"slip_probabilities {describe_probabilities(slips)}.")

    @property
    def num_actions(self) -> int:
        return 2 * self.max_move + 1

    @property
    def closes_at(self) -> int:
        """The first time at which the bar can be seen closed."""
        return self.horizon // 2 if self.closure_time is None else self.closure_time

    def noise_path(self, bar: int, stays_open: bool) -> dict[str, np.ndarray]:
        """The path of an episode with the bar in this cell."""
        bar = checked("bar", bar, int, minimum=1, maximum=self.num_states - 2)
        times = np.arange(self.horizon + 1)
        return {
            "bar": np.full_like(times, bar),
            "open": (times < self.closes_at) | bool(stays_open),
        }

    def list_noise(self) -> list[tuple[float, Any]]:
        middle_half = range(self.num_states // 4, math.ceil(3 * self.num_states / 4))
        bars = middle_half if self.bar is None else [self.bar]
        closing = self.closure_probability * self.common_noise
        return [
            (chance / len(bars), self.noise_path(bar, stays_open))
            for bar in bars
            for stays_open, chance in ((True, 1 - closing), (False, closing))
            if chance
        ]

    def initial_distribution(self, noise: Any) -> jax.Array:
        return jnp.asarray(jnp.arange(self.num_states) != noise["bar"]) / (self.num_states - 1)

    def summarize(self, now: Aggregate) -> dict[str, jax.Array]:
        return {"mean": (now.distribution * np.arange(self.num_states)).sum()}

    def observe(self, now: Aggregate) -> Any:
        mean, bar = now.summary["mean"] / self.num_states, now.noise["bar"] / self.num_states
        return [1 - mean, now.noise["open"], 1 - bar]

    def move(self, state: jax.Array, action: jax.Array, now: Aggregate) -> Outcomes:
        return self._walk(state, action - self.max_move, now)

    def disturb(self, state: jax.Array, now: Aggregate) -> Outcomes:
        if not self.idiosyncratic_noise:
            return state
        reach = len(self.slip_probabilities) // 2
        return self._walk(state, np.arange(-reach, reach + 1), now), self.slip_probabilities

    def reward(
        self, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
    ) -> jax.Array:
        distance = abs(state - now.noise["bar"])
        penalty = self.num_states if self.closure_penalty is None else self.closure_penalty
        return jnp.asarray(
            -self.distance_cost * now.noise["open"] * distance
            - penalty * ((distance == 1) & ~after.noise["open"])
            - self.action_cost / self.num_states * abs(action - self.max_move)
        )

    def _walk(self, state: jax.Array, cells: Any, now: Aggregate) -> jax.Array:
        bar = now.noise["bar"]
        lowest = jnp.where(state > bar, bar + 1, 0)
        highest = jnp.where(state < bar, bar - 1, self.num_states - 1)
        return jnp.clip(state + cells, lowest, highest)
