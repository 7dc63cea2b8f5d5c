"""Agents on a line who want to stay near their mean, while a common shock pushes them about."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import option
from jaxrl.envs.games.built_in import BuiltInGame, gamma_option, horizon_option
from jaxrl.mean_field.game import Aggregate, Outcomes


class LinearQuadratic(BuiltInGame):
    """The linear-quadratic game of Wibault et al. (2026). Agents observe the mean position."""

    num_states: int = option(99, "Cells on the line.", minimum=2)
    max_move: int = option(3, "The longest move to either side.", minimum=1)
    horizon: int = horizon_option(30)
    gamma: float = gamma_option(0.99)
    action_cost: float = option(0.5, "c_a: weight of the squared move.")
    alignment_reward: float = option(0.1, "q: weight of the move times the way to the mean.")
    distance_cost: float = option(0.5, "κ: twice the weight of the squared distance to the mean.")
    terminal_cost: float = option(1.0, "c_T: the same in the last step, which has no other term.")
    volatility: float = option(1.0, "σ: scale of both kinds of noise.", minimum=0)
    correlation: float = option(0.5, "ρ: the common noise's part of it.", minimum=-1, maximum=1)
    shock_size: float = option(10.0, "The shock before it is multiplied by σ ρ z.")
    first_shock_ends: int = option(8, "The first time without the first shock.", minimum=0)
    second_shock_starts: int = option(21, "The first time of the opposite shock.", minimum=0)
    noise_reach: int = option(3, "An agent's own noise is cut at so many deviations.", minimum=0)
    common_noise: bool = option(True, "Whether z is +1 or -1, and not 0.")
    idiosyncratic_noise: bool = option(True, "Whether agents have noise of their own.")

    @property
    def num_actions(self) -> int:
        return 2 * self.max_move + 1

    def noise_path(self, z: float) -> np.ndarray:
        """The path of an episode with this sign of the shocks."""
        return np.full(self.horizon + 1, z, float)

    def list_noise(self) -> list[tuple[float, Any]]:
        signs = (1, -1) if self.common_noise else (0,)
        return [(1 / len(signs), self.noise_path(z)) for z in signs]

    def summarize(self, now: Aggregate) -> dict[str, jax.Array]:
        return {"mean": (now.distribution * np.arange(self.num_states)).sum()}

    def observe(self, now: Aggregate) -> Any:
        return [now.summary["mean"] / self.num_states]

    def move(self, state: jax.Array, action: jax.Array, now: Aggregate) -> Outcomes:
        is_first, is_second = now.time < self.first_shock_ends, now.time >= self.second_shock_starts
        direction = is_second.astype(int) - is_first
        shock = self.volatility * self.correlation * self.shock_size * direction * now.noise
        cells = jnp.floor(shock).clip(-(2**30), 2**30).astype(int)
        return (state + action - self.max_move + cells).clip(0, self.num_states - 1)

    def disturb(self, state: jax.Array, now: Aggregate) -> Outcomes:
        if not self.idiosyncratic_noise:
            return state
        deviations = np.arange(-self.noise_reach, self.noise_reach + 1)
        density = np.exp(-(deviations**2) / 2)
        offsets = self.volatility * math.sqrt(1 - self.correlation**2) * deviations
        cells = jnp.round(state + offsets).clip(0, self.num_states - 1)
        return cells.astype(int), density / density.sum()

    def reward(
        self, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
    ) -> jax.Array:
        move, gap = action - self.max_move, after.summary["mean"] - state
        costs = self.action_cost * move**2 + self.distance_cost / 2 * gap**2
        return jnp.asarray(self.alignment_reward * move * gap - costs)

    def terminal_reward(
        self, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
    ) -> jax.Array:
        return jnp.asarray(-self.terminal_cost / 2 * (after.summary["mean"] - state) ** 2)
