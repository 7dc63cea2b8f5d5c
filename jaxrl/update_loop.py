"""An iteration's updates on replayed minibatches, and what they tell the log."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrl.metrics import Faults, Mean, Metrics
from jaxrl.record import Record


class UpdateReport(Record):
    """What one update tells the log. A value that is not finite is left out of its mean."""

    values: dict[str, jax.Array]
    skipped: jax.Array
    """Whether any of its gradients was not finite, so that this part was not applied."""

    def __or__(self, other: "UpdateReport") -> "UpdateReport":
        return UpdateReport(values=self.values | other.values, skipped=self.skipped | other.skipped)


def repeat_update(
    update: Callable[[jax.Array, Any], tuple[Any, UpdateReport]], learner: Any, count: jax.Array
) -> tuple[Any, Metrics]:
    """Applies `update(index, learner)` so many times, which may be none."""
    jitted = jax.jit(update)  # So that finding the report's names does not trace it again.

    def update_and_tally(index: jax.Array, carry: Any) -> Any:
        learner, totals, weights, skipped = carry
        learner, report = jitted(index, learner)
        values = ravel_pytree(report.values)[0].astype(jnp.float32)
        finite = jnp.isfinite(values)
        return (
            learner,
            totals + jnp.where(finite, values, 0),
            weights + finite,
            skipped + report.skipped,
        )

    zero = jnp.zeros((), jnp.int32)
    names = sorted(jitted.eval_shape(zero, learner)[1].values)
    blank = jnp.zeros(len(names), jnp.float32)
    learner, totals, weights, skipped = jax.lax.fori_loop(
        zero, count.astype(jnp.int32), update_and_tally, (learner, blank, blank, zero)
    )
    means = {name: Mean(total=totals[i], weight=weights[i]) for i, name in enumerate(names)}
    return learner, {**means, "nonfinite/updates": Faults(count=skipped, attempts=count)}


def update_if(is_due: jax.Array, update: Any, learner: Any) -> tuple[Any, UpdateReport]:
    """Runs `update(learner)`, or else reports nothing."""
    update = jax.jit(update)  # As above.
    names = update.eval_shape(learner)[1].values
    values = {name: jnp.full((), jnp.nan, value.dtype) for name, value in names.items()}
    nothing = UpdateReport(values=values, skipped=jnp.array(False))
    result: tuple[Any, UpdateReport] = jax.lax.cond(is_due, update, lambda x: (x, nothing), learner)
    return result
