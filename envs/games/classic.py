"""Three small games without common noise, as MFGLib defines them. Agents observe the time."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, checked, option
from jaxrl.envs.games.built_in import BuiltInGame, gamma_option, horizon_option
from jaxrl.mean_field.game import Aggregate, Outcomes

_EMPTY_SHARE = 1e-20


class ClassicBeachBar(BuiltInGame):
    """Agents want to be near a bar, but not in a crowd (Perrin et al., 2020)."""

    num_states: int = option(10, "Cells on the beach.", minimum=2)
    bar: int | None = option(None, "The bar's cell; or the middle one.", minimum=0)
    still_probability: float = option(0.5, "The chance of not slipping.", minimum=0, maximum=1)
    crowd_aversion: float = option(1.0, "Weight of the logarithm of a cell's share.")
    horizon: int = horizon_option(11)
    gamma: float = gamma_option(1.0)

    num_actions = 3

    def validate(self) -> None:
        checked("bar", self.bar, int | None, minimum=0, maximum=self.num_states - 1)

    def move(self, state: jax.Array, action: jax.Array, now: Aggregate) -> Outcomes:
        """The edge stops the move and the slip together, so they are one lottery."""
        slipping = (1 - self.still_probability) / 2
        cells = jnp.clip(state + action - 1 + np.array([-1, 0, 1]), 0, self.num_states - 1)
        return cells, [slipping, self.still_probability, slipping]

    def reward(
        self, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
    ) -> jax.Array:
        gap = abs(state - (self.num_states // 2 if self.bar is None else self.bar))
        distance = jnp.minimum(gap, self.num_states - gap)  # It wraps round, and moves do not.
        crowding = self.crowd_aversion * jnp.log(now.distribution[state] + _EMPTY_SHARE)
        return -distance - abs(action - 1) / self.num_states - crowding


class SusceptibleInfected(BuiltInGame):
    """The healthy (state 0) go out (action 0) and risk infection, or pay to keep their distance."""

    infected_share: float = option(0.6, "The infected at the start.", minimum=0, maximum=1)
    infection_rate: float = option(
        0.81, "Times the infected share, the risk of going out.", minimum=0, maximum=1
    )
    recovery_probability: float = option(
        0.3, "The chance of recovering in a step.", minimum=0, maximum=1
    )
    infection_cost: float = option(1.0, "The cost of each step of illness.")
    distancing_cost: float = option(0.5, "The cost of each step at a distance.")
    horizon: int = horizon_option(21)
    gamma: float = gamma_option(1.0)

    num_states, num_actions = 2, 2

    def initial_distribution(self, noise: Any) -> Any:
        return [1 - self.infected_share, self.infected_share]

    def move(self, state: jax.Array, action: jax.Array, now: Aggregate) -> Outcomes:
        risk = self.infection_rate * now.distribution[1] * (action == 0)
        infected = jnp.where(state == 1, 1 - self.recovery_probability, risk)
        return [0, 1], [1 - infected, infected]

    def reward(
        self, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
    ) -> jax.Array:
        return -self.infection_cost * state - self.distancing_cost * action


class RockPaperScissors(BuiltInGame):
    """From the start (state 0), agents pick rock, paper or scissors (1 to 3) against the crowd."""

    win_rewards: tuple[float, ...] = option((2.0, 4.0, 6.0), "For each, times the share it beats.")
    loss_costs: tuple[float, ...] = option((1.0, 2.0, 3.0), "For each, times the share beating it.")
    horizon: int = horizon_option(4)
    gamma: float = gamma_option(1.0)

    num_states, num_actions = 4, 3

    def validate(self) -> None:
        for name in ("win_rewards", "loss_costs"):
            if len(getattr(self, name)) != 3:
                raise ConfigError(f"{name} needs three entries: for rock, paper and scissors.")

    def initial_distribution(self, noise: Any) -> Any:
        return [1, 0, 0, 0]

    def move(self, state: jax.Array, action: jax.Array, now: Aggregate) -> Outcomes:
        return action + 1

    def reward(
        self, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
    ) -> jax.Array:
        shares = now.distribution[1:]
        wins = jnp.array(self.win_rewards) * jnp.roll(shares, 1)
        losses = jnp.array(self.loss_costs) * jnp.roll(shares, -1)
        return jnp.append(0, wins - losses)[state]
