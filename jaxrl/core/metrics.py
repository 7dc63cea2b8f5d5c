"""How an iteration's metrics add up over a logging interval."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.record import Record


class Mean(Record):
    """Logged as `total / weight` over the interval, and left out while the weight is zero."""

    total: jax.Array
    weight: jax.Array


class Faults(Record):
    """`count` of `attempts` went wrong. Logged as the count over the interval.

    A run whose attempts mostly go wrong, iteration after iteration, is marked as diverged.
    """

    count: jax.Array
    attempts: jax.Array | int


class Snapshot(Record):
    """An array that an evaluation shows. It is not logged, and a run keeps only its latest."""

    array: jax.Array


# A bare scalar is a `Mean` of weight 1.
Metrics = Mapping[str, jax.Array | Mean | Faults | Snapshot]
Tallies = dict[str, Mean | Faults]


def finite_mean(values: jax.Array) -> Mean:
    """The mean of the values that are finite. The others are counted as faults elsewhere."""
    finite = jnp.isfinite(values)
    return Mean(total=values.sum(where=finite), weight=finite.sum())


def as_tallies(metrics: Metrics) -> Tallies:
    """The metrics in a form that adds up leaf by leaf."""
    tallies = {
        name: value if isinstance(value, Mean | Faults) else Mean(total=value, weight=jnp.ones(()))
        for name, value in metrics.items()
        if not isinstance(value, Snapshot)
    }
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), tallies)


def summed(stacked: Metrics) -> Metrics:
    """The total of the `Mean`s and `Faults` that a `scan` has stacked."""
    return jax.tree.map(lambda x: x.sum(axis=0), dict(stacked))


def add_tallies(first: Tallies, second: Tallies) -> Tallies:
    """All names of both, with the sum where they share one."""
    shared = sorted(first.keys() & second.keys())
    return first | second | {x: jax.tree.map(jnp.add, first[x], second[x]) for x in shared}


def is_faulty(tally: Mean | Faults) -> jax.Array:
    """Whether one iteration's tally is a sign of divergence."""
    if isinstance(tally, Faults):
        return 2 * tally.count > tally.attempts
    return ~jnp.isfinite(tally.total)


def to_numbers(tallies: Tallies) -> dict[str, Any]:
    """The numbers to log."""
    numbers: dict[str, Any] = {}
    for name, tally in tallies.items():
        if isinstance(tally, Faults):
            numbers[name] = int(tally.count)
        elif tally.weight > 0:
            numbers[name] = float(tally.total) / float(tally.weight)
    return numbers
