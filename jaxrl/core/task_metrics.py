"""How a task's reward terms and metrics add up over an episode, and then over episodes."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Mean, finite_mean

# They become columns of tables and names of files in checkpoints.
MAX_NAMES, MAX_NAME_BYTES = 256, 100
_NAME = re.compile(r"\w[\w ./+-]*")

Totals = dict[str, Mean]
"""Under `reward/NAME` and `metric/NAME`: the sum so far, and the steps that gave a value."""


def total_reward(terms: Mapping[str, Any]) -> jax.Array:
    """Their sum, whatever order they were written in."""
    return sum(jax.tree.leaves(dict(terms)), jnp.zeros(()))


def as_means(metrics: Mapping[str, Any]) -> dict[str, Mean]:
    """One step's metrics in a form that adds up. A NaN says that the step has no such value."""

    def as_mean(value: Any) -> Mean:
        return value if isinstance(value, Mean) else finite_mean(jnp.asarray(value, jnp.float32))

    means = {name: as_mean(value) for name, value in metrics.items()}
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), means)


def of_step(reward_terms: Mapping[str, Any], metrics: Mapping[str, Any]) -> Totals:
    """What one step adds. It has no gradient: that of a norm at 0 would spread NaN."""
    named = {f"reward/{name}": x for name, x in reward_terms.items()}
    named |= {f"metric/{name}": x for name, x in metrics.items()}
    totals: Totals = jax.lax.stop_gradient(as_means(named))
    return totals


def of_episodes(totals: Totals, counts: Any) -> dict[str, jax.Array]:
    """`reward/NAME`, `total/NAME` and `mean/NAME` of each episode; NaN unless it `counts`."""
    values = {}
    for key, tally in totals.items():
        kind, _, name = key.partition("/")
        if kind == "reward":
            values[key] = tally.total
        else:
            values |= {f"total/{name}": tally.total, f"mean/{name}": tally.total / tally.weight}
    return {name: jnp.where(counts, x, jnp.nan) for name, x in values.items()}


def averaged(prefix: str, by_episode: Mapping[str, jax.Array]) -> dict[str, Mean]:
    """Over the episodes that have a value."""
    return {f"{prefix}/{name}": finite_mean(values) for name, values in by_episode.items()}


def check_named_scalars(what: str, values: Any) -> None:
    """Refuses terms or metrics that cannot be logged. They may be abstract."""
    if not isinstance(values, Mapping):
        raise ConfigError(f'{what} must be a dict, such as {{"speed": ...}}.')
    if len(values) > MAX_NAMES:
        raise ConfigError(f"{what} has {len(values)} names, and the limit is {MAX_NAMES}.")
    for name, value in values.items():
        is_name = isinstance(name, str) and _NAME.fullmatch(name)
        if not is_name or len(name.encode()) > MAX_NAME_BYTES:
            raise ConfigError(
                f"{what} has the name {name!r}. A name starts with a letter or a digit, and has up "
                f"to {MAX_NAME_BYTES} bytes of letters, digits, spaces and any of _ . / + -"
            )
        number = value.total if isinstance(value, Mean) else value
        shape = () if isinstance(number, int | float) else getattr(number, "shape", None)
        if shape != ():
            got = type(value).__name__ if shape is None else f"an array of shape {shape}"
            raise ConfigError(f"In {what}, {name!r} must be a scalar, not {got}.")
