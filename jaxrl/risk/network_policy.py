"""A CVaR policy whose values come from a network, and finite sets of continuous actions for it."""

import itertools
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Box, static
from jaxrl.nn.networks import Network, Params, apply_with_output
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.risk.budgets import InterpolatedBudgetGrid
from jaxrl.risk.objective import negative_part
from jaxrl.risk.policies import CVaRPolicy

# Outputs of order 1 then span the differences in value that matter.
_OUTPUT_UNITS_IN_GRID = 10
ActionLayout = Literal["full", "axes"]


class NetworkCVaRPolicy(CVaRPolicy):
    """The network has an output for each action and budget.

    Its last layer has one more row of budgets, which is added to every action's. Through it, each
    action learns from the others' transitions.
    """

    starts_afresh: ClassVar[tuple[str, ...]] = ("mean_weight",)

    params: Params
    normalizer: ObservationNormalizer
    network: Network = static()
    actions: jax.Array
    """What each choice stands for."""
    mean_weight: Any

    @property
    def num_choices(self) -> int:
        return len(self.actions)

    def to_action(self, choice: jax.Array) -> jax.Array:
        return jnp.asarray(self.actions)[choice]

    @property
    def unit(self) -> jax.Array:
        """The value that an output of 1 stands for."""
        return jnp.asarray((self.grid.highest - self.grid.lowest) / _OUTPUT_UNITS_IN_GRID)

    def q_values(self, inputs: Any) -> jax.Array:
        """Q with the axes [action, budget], for one normalised observation."""
        unit = self.unit

        def with_common_part(weights: jax.Array) -> jax.Array:
            """Added to the weights, not the outputs, so that it is done once for a whole batch."""
            rows = weights.reshape(*weights.shape[:-1], -1, self.grid.size)
            return jax.lax.collapse(unit * (rows[..., :1, :] + rows[..., 1:, :]), -2)

        params = {**self.params, "output": jax.tree.map(with_common_part, self.params["output"])}
        return apply_with_output(self.network, params, inputs).reshape(-1, self.grid.size)

    def on_grid(self, grid: InterpolatedBudgetGrid) -> Self:
        """The same Q at other budgets. Beyond the old ones it is constant, as true values are."""
        moved, positions = self.replace(grid=grid), self.grid.position_of(grid.budgets)
        offset = self.grid.interpolate(jnp.zeros(grid.size, jnp.float32), positions)

        def resample(weights: jax.Array) -> jax.Array:
            rows = self.unit * weights.reshape(*weights.shape[:-1], -1, grid.size)
            resampled = self.grid.interpolate(rows, positions) - offset
            return jax.lax.collapse(resampled, -2) / moved.unit

        output = jax.tree.map(resample, self.params["output"])
        output["bias"] = output["bias"].at[: grid.size].add(offset / moved.unit)
        return moved.replace(params={**self.params, "output": output})

    def mean_value(self, observation: Any) -> jax.Array:
        """The best expected return, which is V at the lowest budget."""
        return self.capped(self.q_values(self.normalizer(observation)).max(axis=0))[0]

    def capped(self, values: jax.Array) -> jax.Array:
        """V = z⁻ - E[(R + z)⁻] cannot exceed z⁻, though a network's guess can."""
        return jnp.minimum(values, negative_part(self.grid.budgets))

    def choose(self, observation: Any, position: jax.Array) -> jax.Array:
        q_values = self.q_values(self.normalizer(jax.tree.map(jnp.asarray, observation)))
        values = self.grid.interpolate(self.capped(q_values), position)
        # Learnt values seldom tie exactly, so the mean always has a say. CVaR is values / α.
        return jnp.argmax(values + self.alpha * self.mean_weight * q_values[:, 0])

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return self.normalizer.batch_shape(observation)

    def example_observation(self) -> Any:
        return self.normalizer.example()

    def observed(self, observation: Any) -> Any:
        return self.normalizer.observed(observation)


def count_actions(space: Box, bins: int, layout: ActionLayout) -> int:
    """The length of `action_grid`, without building it."""
    return int(bins**space.size) if layout == "full" else 1 + space.size * (bins - bins % 2)


def action_grid(space: Box, bins: int, layout: ActionLayout) -> np.ndarray:
    """Actions from `bins` even levels of each coordinate, with both bounds among them.

    `full` has every combination. `axes` has the box's centre, and moves one coordinate at a time.
    """
    levels = (2 * np.arange(bins) - (bins - 1)) / (bins - 1)
    if layout == "full":
        unit = np.array(list(itertools.product(levels, repeat=space.size)))
    else:
        moves = np.kron(np.eye(space.size), levels[levels != 0, None])
        unit = np.vstack([np.zeros(space.size), moves])
    return np.asarray(space.from_unit(unit), np.float32)  # type: ignore[arg-type]
