"""Measures whether a network's grid of budgets holds the task's returns, and resolves them."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Metrics, Record
from jaxrl.risk.network_policy import NetworkCVaRPolicy
from jaxrl.rl.collector import Transition
from jaxrl.rl.experience import Experience
from jaxrl.rl.return_range import TOLERATED_CLIPPING, clipping_advice, clipping_bias

# The episodes' returns must spread over so many spacings, or else over this share of the grid.
_SPACINGS_TO_RESOLVE, _SHARE_TO_RESOLVE = 4, 1 / 16
# As a share of the grid, more than the noise of untrained values.
_VALUE_NOISE = 0.05


class ReturnSpread(Record):
    """The lowest and the highest discounted return of the training episodes."""

    lowest: jax.Array
    highest: jax.Array
    totals: jax.Array
    """Of each slot's episode under way."""
    weights: jax.Array
    is_first: jax.Array
    """A slot's first episode is staggered, so its time limit is not the task's."""

    @classmethod
    def create(cls, num_envs: int) -> Self:
        """The spread of no episodes."""
        zeros, largest = jnp.zeros(num_envs, jnp.float32), jnp.finfo(jnp.float32).max / 4
        return cls(
            lowest=jnp.asarray(largest),
            highest=jnp.asarray(-largest),
            totals=zeros,
            weights=zeros + 1,
            is_first=jnp.ones(num_envs, bool),
        )

    @property
    def width(self) -> jax.Array:
        """0 until two episodes have differed."""
        return jnp.maximum(self.highest - self.lowest, 0)

    def update(self, rollout: Transition, gamma: Any) -> Self:
        """Adds a [time, slot] rollout. Values pass a time limit, so a cut episode repeats."""

        def add(old: Self, row: Any) -> tuple[Self, None]:
            reward, terminated, ended, valid = row
            totals, weights = old.totals + old.weights * reward, gamma * old.weights
            returns = totals / jnp.where(terminated | (weights == 1), 1, 1 - weights)
            counts = valid & (terminated | (ended & ~old.is_first))
            return old.replace(
                lowest=jnp.minimum(old.lowest, returns.min(where=counts, initial=jnp.inf)),
                highest=jnp.maximum(old.highest, returns.max(where=counts, initial=-jnp.inf)),
                totals=jnp.where(ended, 0, totals),
                weights=jnp.where(ended, 1, weights),
                is_first=old.is_first & ~ended,
            ), None

        rows = rollout.reward, rollout.terminated, rollout.ended, rollout.valid
        return jax.lax.scan(add, self, rows)[0]


def value_metrics(online: NetworkCVaRPolicy, rows: Experience, starts: Any, gamma: Any) -> Metrics:
    """The ends of the grid's returns, and how far the learnt values pass each."""
    low, high = -online.grid.highest, -online.grid.lowest
    discounts = jnp.where(rows.terminated, 0, gamma)
    targets = rows.reward + discounts * jax.vmap(online.mean_value)(rows.next_observation)
    mean = jnp.nanmean(jax.vmap(online.mean_value)(starts))
    return {
        "eval/min_value": low,
        "eval/max_value": high,
        "eval/clipped_below": jnp.maximum(low - mean, 0),
        "eval/clipped_above": clipping_bias((targets - high).clip(0), discounts),
    }


def return_metrics(policy: NetworkCVaRPolicy, returns: jax.Array) -> Metrics:
    """The shares of episodes' discounted returns that lie beyond the grid."""
    low, high = -policy.grid.highest, -policy.grid.lowest
    margin = 0.01 * (high - low)
    below, above = returns < low - margin, returns > high + margin
    return {
        "eval/returns_off_grid": (below | above).mean(),
        "eval/returns_above_grid": above.mean(),
    }


def clipped_above(logged: Mapping[str, float], alpha: float) -> str | None:
    """Why a fixed `max_value` is too low, if those metrics show that it is."""
    high, above = logged["eval/max_value"], logged["eval/returns_above_grid"]
    if above > alpha / 2:
        return clipping_advice("max_value", high, f"{above:.0%} of them lie above it")
    if (bias := logged["eval/clipped_above"]) > TOLERATED_CLIPPING * _width(logged):
        return clipping_advice("max_value", high, f"the values lose about {bias:.3g}")
    return None


def clipped_below(logged: Mapping[str, float], alpha: float) -> str | None:
    """Why a fixed `min_value` is too high, if it is."""
    low, noise = logged["eval/min_value"], _VALUE_NOISE * _width(logged)
    below = logged["eval/returns_off_grid"] - logged["eval/returns_above_grid"]
    # An untrained policy may do worse than any that the grid is meant for.
    if below > alpha / 2 and logged["eval/predicted_cvar"] < low + noise:
        return clipping_advice("min_value", low, f"{below:.0%} of them lie below it")
    if (gap := logged["eval/clipped_below"]) > noise:
        return clipping_advice("min_value", low, f"their learnt mean is {low - gap:.3g}")
    return None


def unresolved(logged: Mapping[str, float], grid_size: int) -> str | None:
    """Why the grid is too coarse, if it is."""
    spread = logged.get("eval/return_spread", 0)
    share = spread / _width(logged)
    if not (0 < share < _SHARE_TO_RESOLVE and 0 < share * (grid_size - 1) < _SPACINGS_TO_RESOLVE):
        return None
    return (
        f"All episodes' returns lay within {spread:.3g} of each other, which grid_size={grid_size} "
        f"cannot resolve between {logged['eval/min_value']:.3g} and "
        f"{logged['eval/max_value']:.3g}. Take any large constant out of the rewards, or set "
        f"grid_size to at least {math.ceil(1.5 * _SPACINGS_TO_RESOLVE / share):,}."
    )


def _width(logged: Mapping[str, float]) -> float:
    return logged["eval/max_value"] - logged["eval/min_value"]
