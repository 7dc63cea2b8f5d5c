"""Estimates over seeds, with 95% intervals that hold for few of them."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import ndtri, stdtrit

_ROUNDING = 1e-12


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """A value and the half-width of its interval, which takes two scores and a finite value."""

    value: float
    margin: float
    limits: tuple[float, float] = (-math.inf, math.inf)
    """What no score can pass. The true mean cannot either, so the ends lose nothing by stopping."""

    @property
    def low(self) -> float:
        """The lower end of the interval, or NaN if there is none."""
        return self.value - min(self.margin, max(self.value - self.limits[0], 0))

    @property
    def high(self) -> float:
        """Its upper end."""
        return self.value + min(self.margin, max(self.limits[1] - self.value, 0))

    def within(self, limits: tuple[float, float] | None) -> "Estimate":
        """With these limits, if there are any."""
        return dataclasses.replace(self, limits=limits) if limits else self


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probability:
    """A value and the ends of its interval."""

    value: float
    low: float
    high: float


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
    if len(kept) < 2 or not np.isfinite(kept).all():
        return Estimate(value=float(kept.mean()) if len(kept) else np.nan, margin=np.nan)
    winsorized = ordered.clip(kept[0], kept[-1])
    # The mean of equal scores may round to another number.
    squares = np.sum(np.square(winsorized - winsorized.mean())) if np.ptp(kept) else 0.0
    standard_error = np.sqrt(squares / (len(kept) * (len(kept) - 1)))
    quantile = stdtrit(len(kept) - 1, 0.975)
    return Estimate(value=float(kept.mean()), margin=float(quantile * standard_error))


def interquartile_mean_of_tasks(tasks: Sequence[ArrayLike]) -> Estimate:
    """The mean of the middle half of all scores, in which every task weighs the same.

    The interval is over each task's seeds: the winsorised variances, with Welch's t.
    """
    scores = [np.asarray(one, float) for one in tasks]
    counts = np.array([len(one) for one in scores])
    order = np.argsort(pooled := np.concatenate(scores))
    edges = np.cumsum([0, *np.repeat(1 / (counts * len(counts)), counts)[order]])
    shares = 2 * np.diff(edges.clip(0.25, 0.75))
    value = float(shares @ pooled[order])
    if counts.min() < 2:
        return Estimate(value=value, margin=np.nan)
    quartiles = np.interp([0.25, 0.75], (edges[:-1] + edges[1:]) / 2, pooled[order])
    winsorized = (one.clip(*quartiles) for one in scores)
    spreads = np.array([one.var(ddof=1) if np.ptp(one) else 0.0 for one in winsorized])
    parts = spreads / counts * (2 / len(counts)) ** 2
    if not parts.any():
        return Estimate(value=value, margin=0.0)
    freedom = parts.sum() ** 2 / (parts**2 / (counts - 1)).sum()
    margin = stdtrit(freedom, 0.975) * np.sqrt(parts.sum())
    return Estimate(value=value, margin=float(margin))


def share_above(tasks: Sequence[ArrayLike], threshold: float) -> Probability:
    """A point of a performance profile: the mean over tasks of the share of seeds above it.

    The interval is Wilson's, which is wide enough even if the tasks' shares differ.
    """
    scores = [np.asarray(one, float) for one in tasks]
    value = float(np.mean([(one > threshold).mean() for one in scores]))
    runs = len(scores) ** 2 / sum(1 / len(one) for one in scores)
    return _score_interval(value, lambda p: p * (1 - p) / runs)


def probability_of_improvement(
    first: Sequence[ArrayLike], second: Sequence[ArrayLike]
) -> Probability:
    """The chance that on a random task a run of `first` beats one of `second`. Ties count half.

    The interval is Newcombe's (2006, method 5). A bootstrap's has no width where a few seeds all
    happen to win.
    """
    pairs = zip(first, second, strict=True)
    wins = [np.greater.outer(a, b) + 0.5 * np.equal.outer(a, b) for a, b in pairs]
    value = float(np.mean([one.mean() for one in wins]))
    m, n = np.array([one.shape for one in wins]).T

    def variance(p: float) -> float:
        shared = ((m + n) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))
        return float(p * (1 - p) * np.mean((1 + shared) / (m * n)) / len(wins))

    return _score_interval(value, variance)


def _score_interval(value: float, variance: Callable[[float], float]) -> Probability:
    """All probabilities under which `value` would be unsurprising."""

    def surprise(p: float) -> float:
        return float((p - value) ** 2 - ndtri(0.975) ** 2 * variance(p))

    inside = min(max(value, _ROUNDING), 1 - _ROUNDING)
    low, high = (end if end == value else brentq(surprise, end, inside) for end in (0.0, 1.0))
    return Probability(value=value, low=low, high=high)
