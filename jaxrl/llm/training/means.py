"""Means from which nothing drops out, neither an unscored completion nor an unread example."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.metrics import Mean
from jaxrl.llm.training.dataset import TokenizedDataset


def mean_of_all(values: jax.Array, counts: jax.Array, worst: float | None) -> Mean:
    """The mean where `counts` holds, with the worst score in place of each that is not finite.

    If the worst is unknown, one such value keeps the mean from being logged at all.
    """
    failed = counts & ~jnp.isfinite(values)
    total = jnp.where(counts, jnp.where(failed, worst or 0.0, values), 0.0).sum()
    weight = counts.sum(dtype=jnp.float32)
    # Whatever is added to this weight until the next logging point, it stays below 0.
    return Mean(total=total, weight=jnp.where(failed.any() & (worst is None), -jnp.inf, weight))


def lowest(score_range: tuple[float, float] | None) -> float | None:
    """The worst reward, if it is known."""
    return None if score_range is None else score_range[0]


def with_skipped(
    metrics: Mapping[str, Any],
    dataset: TokenizedDataset,
    count: int,
    worst: Mapping[str, float | None],
    completions: int = 1,
) -> dict[str, Any]:
    """Counts each held-out example that was too long as so many rows with the `worst` scores.

    A metric that has no worst score stays that of the examples that fit.
    """
    skipped, found = dataset.held_out_sample(count)[1], dict(metrics)
    for name, score in worst.items() if skipped else ():
        if name in found and score is not None:
            mean, weight = found[name], skipped * completions
            found[name] = Mean(total=mean.total + weight * score, weight=mean.weight + weight)
    counts = {"eval/skipped": skipped, "eval/trained_on": dataset.trained_on}
    return found | {name: jnp.float32(x) for name, x in counts.items() if x}


def token_mean(values: jax.Array, mask: jax.Array | np.ndarray) -> Mean:
    """To log the mean where the mask holds."""
    return Mean(total=jnp.where(mask, values, 0.0).sum(), weight=mask.sum(dtype=jnp.float32))
