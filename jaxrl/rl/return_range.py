"""The range of a task's discounted returns, for critics whose values lie on a grid."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Algorithm, ConfigError, Record, option, trees
from jaxrl.core.batching import any_in_batch
from jaxrl.rl.collector import Transition

ENDS = ("min_value", "max_value")
"""The options that fix a range. Each that is None follows the returns."""
CHECKED_ROWS = 2048
"""The replayed transitions on which an evaluation looks for clipping."""
TOLERATED_CLIPPING = 0.02
"""The bias of the values that a fixed range may cause, as a share of its width."""

_SIDES = np.array([-1, 1], np.float32)
_HEADROOM = 1.25


class BoundedValues(Algorithm):
    """For an algorithm whose critics can represent only the returns between two ends."""

    derived_options: ClassVar[tuple[str, ...]] = ENDS

    min_value: float | None = option(None, "The critics' lowest value; or it follows the returns.")
    max_value: float | None = option(None, "The critics' highest value; or it follows the returns.")

    @classmethod
    def _is_static(cls, field: dataclasses.Field[Any]) -> bool:
        return field.name not in ENDS and super()._is_static(field)

    @property
    def follows_returns(self) -> bool:
        """Whether training finds an end."""
        return self.min_value is None or self.max_value is None

    def value_range(self, policy: Any) -> Any:
        """The lowest and the highest value of the critics in a policy, if it has any."""
        return None

    def check_start(self, problem: Any, policy: Any, options: Mapping[str, Any]) -> None:
        super().check_start(problem, policy, options)
        ends = self.value_range(policy)
        for name, found in zip(ENDS, (None, None) if ends is None else ends, strict=True):
            own = getattr(self, name)
            if name in options:
                found, fits = options[name], options[name] == own
            else:
                fits = own is None or found is None or np.float32(own) == found
            if not fits:
                raise ConfigError(
                    f"The source's critics were trained with {name}={found}, so {name}={own} "
                    "would change what their outputs mean. Set it as it was."
                )


class ReturnRange(Record):
    """Covers 0, and the discounted sum of every stretch of the episodes so far. It only widens.

    Each slot follows one stretch for each side, so one that is missed while the range widens counts
    when it recurs.

    The last axis is the side. The lower side is negated, so that both are maxima.
    """

    starts_afresh: ClassVar[tuple[str, ...]] = ("totals", "weights")

    reach: jax.Array
    limit: jax.Array
    """The most that any sequence of the rewards seen so far could sum to."""
    totals: jax.Array
    """For each slot, of the stretch under way that needs the least further return to leave."""
    weights: jax.Array
    """The discount that this stretch has reached."""

    @classmethod
    def create(cls, num_envs: int) -> Self:
        """The range before any step."""
        zeros, totals = jnp.zeros(2, jnp.float32), jnp.zeros((num_envs, 2), jnp.float32)
        return cls(reach=zeros, limit=zeros, totals=totals, weights=totals + 1)

    def covering(self, ends: Any) -> Self:
        """With a range that critics have been trained on, which must not shrink under them."""
        return self.replace(reach=jnp.maximum(jnp.asarray(ends) * _SIDES, 0))

    @property
    def ends(self) -> jax.Array:
        """The lowest and the highest return."""
        return self.reach * _SIDES

    def update(self, rollout: Transition, next_values: jax.Array, gamma: Any, horizon: Any) -> Self:
        """Adds a [time, slot] rollout, with a critic's value of what follows each step.

        Those values show what lies beyond a time limit, and what a better policy would earn. They
        count only up to `limit`, so a critic's errors cannot widen the range without end.
        """

        def add(old: Self, row: Any) -> tuple[Self, None]:
            reward, value, terminated, ended = (x[:, None] for x in row)
            reward, value = _SIDES * reward, jnp.where(terminated, 0, _SIDES * value)
            limit = jnp.maximum(old.limit, jnp.where(terminated, reward, horizon * reward).max(0))
            totals, weights = old.totals + old.weights * reward, gamma * old.weights
            seen = jnp.minimum(jnp.fmax(totals, totals + weights * value).max(0), limit)
            reach = jnp.where(seen > old.reach, _HEADROOM * seen, old.reach)
            # This stretch needs (reach - total) / weight more to leave, and a new one `reach`.
            restarts = ended | (totals <= reach * (1 - weights))
            totals, weights = jnp.where(restarts, 0, totals), jnp.where(restarts, 1, weights)
            return old.replace(reach=reach, limit=limit, totals=totals, weights=weights), None

        rows = rollout.reward, next_values, rollout.terminated | ~rollout.valid, rollout.ended
        return jax.lax.scan(add, self, rows)[0]


def horizon_of(gamma: Any, episode_length: int) -> jax.Array:
    """The discounted number of steps that a value can span."""
    return jnp.where(gamma < 1, jnp.reciprocal(jnp.float32(1) - gamma), episode_length)


def changed_if(is_due: jax.Array, change: Any, tree: trees.Tree) -> trees.Tree:
    """`change(tree)` where it is due. It is seldom due, and then costs a batch of runs nothing."""
    return jax.lax.cond(
        any_in_batch(is_due), lambda: trees.select(is_due, change(tree), tree), lambda: tree
    )


def clipping_bias(excess: jax.Array, discounts: jax.Array) -> jax.Array:
    """What values lose if each row's target loses its `excess`, since bootstrapping adds it up."""
    return excess.mean(axis=0) / jnp.maximum(1 - discounts.mean(), 1 / len(discounts))


def clipping_advice(name: str, value: float, evidence: str) -> str:
    """The message for a fixed end that the task's returns pass."""
    verb = "Lower" if name == "min_value" else "Raise"
    return (
        f"{name}={value:g} clips this task's returns: {evidence}. {verb} it, or set {name}=None "
        "so that it follows the returns."
    )
