"""Repeated and conditional updates, and what they tell the log."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrl.core import Faults, Mean, Metrics, Record, host_waits, trees
from jaxrl.core.metrics import finite_mean

Loss = tuple[jax.Array, dict[str, jax.Array]]
"""What an optimiser descends, and the values to log."""


class UpdateReport(Record):
    """What one update tells the log. A value that is not finite is left out of its mean."""

    values: dict[str, jax.Array]
    skipped: jax.Array
    """Whether any of its gradients was not finite, so that this part was not applied."""

    def __or__(self, other: "UpdateReport") -> "UpdateReport":
        return UpdateReport(values=self.values | other.values, skipped=self.skipped | other.skipped)

    def metrics(self) -> Metrics:
        """The mean of each value and the count of skipped updates, of one report or a stack."""
        faults = Faults(count=self.skipped.sum(), attempts=self.skipped.size)
        means = {name: finite_mean(values) for name, values in self.values.items()}
        return {**means, "nonfinite/updates": faults}


def repeat_update(
    update: Callable[[jax.Array, Any, bool | None], tuple[Any, UpdateReport]],
    learner: Any,
    times: int,
    is_due: jax.Array,
    *,
    period: int = 1,
    is_usually_due: bool = False,
) -> tuple[Any, Metrics]:
    """Applies `update(index, learner, ends_period)` so many times, if that is due.

    `ends_period` says whether `index + 1` is a multiple of `period`, or is None. It spares a GPU
    the wait at `update_if`, where `period` divides `times`. `is_usually_due` spares it the wait at
    `is_due`, by computing the updates anyway, and a CPU a loop of unknown length.
    """
    # So that finding the report's names does not trace it again.
    jitted = jax.jit(update, static_argnums=2)
    knows_periods = host_waits.branches_wait() and times % period == 0

    def update_and_tally(index: jax.Array, carry: Any, ends_period: bool | None = None) -> Any:
        learner, totals, weights, skipped = carry
        learner, report = jitted(index, learner, ends_period)
        values = ravel_pytree(report.values)[0].astype(jnp.float32)
        finite = jnp.isfinite(values)
        totals += jnp.where(finite, values, 0)
        return learner, totals, weights + finite, skipped + report.skipped

    def whole_period(number: jax.Array, carry: Any) -> Any:
        first = number * period
        if period > 1:
            carry = _count_to(period - 1, lambda i, x: update_and_tally(first + i, x, False), carry)
        return update_and_tally(first + period - 1, carry, True)

    def all_updates(carry: Any) -> Any:
        if not knows_periods:
            return _count_to(times, update_and_tally, carry)
        return _count_to(times // period, whole_period, carry)

    zero, count = jnp.zeros((), jnp.int32), jnp.where(is_due, times, 0)
    names = sorted(jitted.eval_shape(zero, learner, knows_periods or None)[1].values)
    blank = jnp.zeros(len(names), jnp.float32)
    start = learner, blank, blank, zero
    if host_waits.branches_wait() and is_usually_due:
        end = trees.select(is_due, all_updates(start), start)
    elif host_waits.branches_wait() or is_usually_due:
        end = jax.lax.cond(is_due, all_updates, lambda same: same, start)
    else:
        end = jax.lax.fori_loop(zero, count.astype(jnp.int32), update_and_tally, start)
    learner, totals, weights, skipped = end
    means = {name: Mean(total=totals[i], weight=weights[i]) for i, name in enumerate(names)}
    return learner, {**means, "nonfinite/updates": Faults(count=skipped, attempts=count)}


def update_if(is_due: jax.Array | bool, update: Any, learner: Any) -> tuple[Any, UpdateReport]:
    """Runs `update(learner)`, or else reports nothing."""
    update = jax.jit(update)  # As above.
    names = update.eval_shape(learner)[1].values
    values = {name: jnp.full((), jnp.nan, value.dtype) for name, value in names.items()}
    nothing = UpdateReport(values=values, skipped=jnp.array(False))
    if isinstance(is_due, bool):
        return update(learner) if is_due else (learner, nothing)
    return jax.lax.cond(is_due, update, lambda x: (x, nothing), learner)


def _count_to(stop: int, body: Callable[[jax.Array, Any], Any], start: Any) -> Any:
    indices = jnp.arange(stop, dtype=jnp.int32)
    return jax.lax.scan(lambda carry, index: (body(index, carry), None), start, indices)[0]
