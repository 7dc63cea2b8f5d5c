"""The fifth part: how a row compares with the rest of its group."""

import abc

import jax
import jax.numpy as jnp

from jaxrl.core.config import option
from jaxrl.llm.training.components import Component
from jaxrl.llm.training.rows import Rows

_EPSILON = 1e-6


class Advantage(Component, abc.ABC):
    """Turns rewards into what the loss weighs rows by."""

    @abc.abstractmethod
    def __call__(self, rows: Rows) -> jax.Array:
        """[rows], or one for each token. Rows that are not live must count for nothing."""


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


def total_rewards(rows: Rows) -> jax.Array:
    """[rows]."""
    return rows.rewards.reshape(len(rows.rewards), -1).sum(1)


def centered_rewards(rows: Rows) -> jax.Array:
    """Exactly 0 in a group of equal rewards, where rounding would otherwise be standardised."""
    rewards = jnp.where(rows.is_live, total_rewards(rows), -jnp.inf)
    best = jax.ops.segment_max(rewards, rows.group, len(rewards))[rows.group]
    gaps = jnp.where(rows.is_live, rewards - best, 0)
    mean = group_sum(rows, gaps) / jnp.maximum(group_sum(rows, jnp.ones_like(gaps)), 1)
    return jnp.where(rows.is_live, gaps - mean, 0)


def group_sum(rows: Rows, values: jax.Array) -> jax.Array:
    """For each row, the sum over the live rows of its group."""
    live = jnp.where(rows.is_live, values, 0)
    return jax.ops.segment_sum(live, rows.group, len(live))[rows.group]
