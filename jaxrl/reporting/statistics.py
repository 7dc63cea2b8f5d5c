"""Estimates over seeds, with 95% intervals that hold for few of them."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """A value and the half-width of its interval, which is NaN for fewer than two scores."""

    value: float
    margin: float


def mean(scores: ArrayLike) -> Estimate:
    """The mean with Student's t interval. A percentile bootstrap is too narrow for few seeds."""
    return _trimmed_mean(scores, 0.0)


def interquartile_mean(scores: ArrayLike) -> Estimate:
    """The mean without the best and worst quarter, with Tukey and McLaughlin's t interval."""
    return _trimmed_mean(scores, 0.25)


def _trimmed_mean(scores: ArrayLike, share: float) -> Estimate:
    ordered = np.sort(np.asarray(scores, float))
    cut = int(share * len(ordered))
    kept = ordered[cut : len(ordered) - cut]
    if len(kept) < 2:
        return Estimate(value=float(kept[0]) if len(kept) else np.nan, margin=np.nan)
    winsorized = ordered.clip(kept[0], kept[-1])
    squares = np.sum(np.square(winsorized - winsorized.mean()))
    standard_error = np.sqrt(squares / (len(kept) * (len(kept) - 1)))
    quantile = stdtrit(len(kept) - 1, 0.975)
    return Estimate(value=float(kept.mean()), margin=float(quantile * standard_error))
