"""A CVaR policy whose values come from a network."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.networks import Network, Params, apply_with_output
from jaxrl.normalizer import ObservationNormalizer
from jaxrl.record import static
from jaxrl.risk.objective import negative_part
from jaxrl.risk.policies import CVaRPolicy

# Outputs of order 1 then span the differences in value that matter.
_OUTPUT_UNITS_IN_GRID = 10


class NetworkCVaRPolicy(CVaRPolicy):
    """The network has an output for each action and budget."""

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

    def q_values(self, inputs: Any) -> jax.Array:
        """Q with the axes [action, budget], for one normalised observation."""
        outputs = apply_with_output(self.network, self.params, inputs).reshape(-1, self.grid.size)
        # One row is common to all actions, so that each learns from the others' transitions.
        unit = (self.grid.highest - self.grid.lowest) / _OUTPUT_UNITS_IN_GRID
        return jnp.asarray(unit * (outputs[0] + outputs[1:]))

    def capped(self, values: jax.Array) -> jax.Array:
        """V = z⁻ - E[(R + z)⁻] cannot exceed z⁻, though a network's guess can."""
        return jnp.minimum(values, negative_part(self.grid.budgets))

    def choose(self, observation: Any, position: jax.Array) -> jax.Array:
        q_values = self.q_values(self.normalizer(jax.tree.map(jnp.asarray, observation)))
        values = self.grid.interpolate(self.capped(q_values), position)
        # Learnt values never tie exactly, so the mean always has a small say.
        return jnp.argmax(values + self.mean_weight * q_values[:, 0])

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return self.normalizer.batch_shape(observation)
