"""Grids of budgets. A policy's place on one is its `position`, counted in grid points."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Record, static
from jaxrl.risk.objective import negative_part

MAX_GRID_SIZE = 1_000_001
# Relative to the grid's reach: more than float32's error in one step of the budget.
_SNAP, _LARGEST_SNAP = 2.0**-21, 2.0**-10


def symmetric_budgets(limit: float, size: int) -> np.ndarray:
    """Evenly from -limit to limit, in float64. An even size gains a point, so that 0 is one."""
    half = size // 2
    return np.arange(-half, half + 1) * (limit / half)


class RoundedBudgetGrid(Record):
    """The points of `symmetric_budgets`, to which every new budget is rounded.

    Rounding towards zero can only lower a value, and rounding outward can only raise it. A policy
    must round exactly as its table did, in any program on any device. So each step is two float32
    products and exact operations, which no compiler can fuse into something else.
    """

    spacing: jax.Array
    gamma: jax.Array
    ticks_per_reward: jax.Array
    growth: jax.Array
    """1 / γ, nudged so that a budget within rounding error of a point lands on it."""
    size: int = static()
    outward: bool = static(default=False)

    @classmethod
    def create(cls, limit: float, gamma: float, size: int, *, outward: bool = False) -> Self:
        """The grid for returns between -limit and limit."""
        size |= 1
        spacing, snap = limit / (size // 2), min(_SNAP / gamma, _LARGEST_SNAP)
        constants: dict[str, Any] = {
            "spacing": spacing,
            "gamma": gamma,
            "ticks_per_reward": _ticks_per_point(size) / spacing,
            "growth": min((1 - snap if outward else 1 + snap) / gamma, 1e30),
        }
        constants = {name: np.float32(value) for name, value in constants.items()}
        return cls(**constants, size=size, outward=outward)

    @property
    def positions(self) -> jax.Array:
        """Those of all points."""
        return jnp.arange(self.size, dtype=jnp.float32)

    @property
    def budgets(self) -> jax.Array:
        """The budget at each point."""
        return (self.positions - self.size // 2) * self.spacing

    def advance(self, position: jax.Array, reward: Any) -> jax.Array:
        """The position of (r + z) / γ."""
        half = self.size // 2
        ticks = jnp.round(jnp.asarray(reward, jnp.float32) * self.ticks_per_reward)
        exact = (position - half + ticks / _ticks_per_point(self.size)) * self.growth
        exact = exact.clip(-half, half)
        rounded = jnp.sign(exact) * jnp.ceil(abs(exact)) if self.outward else jnp.trunc(exact)
        return rounded + half

    def next_points(self, reward: Any) -> jax.Array:
        """The index that each point moves to."""
        return self.advance(self.positions, reward).astype(jnp.uint32)


def _ticks_per_point(size: int) -> float:
    """As many as leave the sum of a position and a reward exact in float32."""
    return float(2 ** (24 - size.bit_length()))


class InterpolatedBudgetGrid(Record):
    """Evenly spaced budgets from `lowest` to `highest`, between which values are interpolated."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("gamma",)

    lowest: jax.Array
    highest: jax.Array
    gamma: jax.Array
    size: int = static()

    @property
    def positions(self) -> jax.Array:
        """Those of all points."""
        return jnp.arange(self.size, dtype=jnp.float32)

    @property
    def budgets(self) -> jax.Array:
        """The budget at each point."""
        return self.budget_at(self.positions)

    def budget_at(self, position: jax.Array) -> jax.Array:
        """The budget at a position, which may lie between points."""
        return self.lowest + position * self._spacing

    def advance(self, position: jax.Array, reward: Any) -> jax.Array:
        """The position of (r + z) / γ."""
        return self.position_of((reward + self.budget_at(position)) / self.gamma)

    def position_of(self, budget: jax.Array) -> jax.Array:
        """That of a budget, or of the nearest end."""
        return jnp.clip((budget - self.lowest) / self._spacing, 0, self.size - 1)

    def interpolate(self, values: jax.Array, position: jax.Array) -> jax.Array:
        """Reads values, whose last axis is the grid, between points.

        It interpolates V - z⁻, which lacks V's kink at z = 0.
        """
        below = jnp.floor(position).astype(jnp.int32)
        smooth = values - negative_part(self.budgets)
        left, right = (jnp.take(smooth, k, axis=-1, mode="clip") for k in (below, below + 1))
        mixed = left + (position - below) * (right - left)
        return jnp.asarray(mixed + negative_part(self.budget_at(position)))

    @property
    def _spacing(self) -> jax.Array:
        return (self.highest - self.lowest) / max(self.size - 1, 1)
