"""How a row compares with the rest of its group."""

import jax
import jax.numpy as jnp

from jaxrl.core.config import option
from jaxrl.llm.training.components import Advantage
from jaxrl.llm.training.rows import Rows, centered_rewards, group_sum

_EPSILON = 1e-6


class GroupAdvantage(Advantage):
    """The reward minus its group's mean. Several objectives are added up first."""

    standardize: bool = option(True, "Whether to divide by the group's standard deviation.")
    leave_one_out: bool = option(False, "Whether the mean is of the other rows alone.")

    def __call__(self, rows: Rows) -> jax.Array:
        centered = centered_rewards(rows)
        others = jnp.maximum(group_sum(rows, jnp.ones_like(centered)) - 1, 1)
        advantages = centered * (others + 1) / others if self.leave_one_out else centered
        if not self.standardize:
            return advantages
        return advantages / (jnp.sqrt(group_sum(rows, centered**2) / others) + _EPSILON)
