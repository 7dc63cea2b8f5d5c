"""Estimates over prompts, with 95% intervals that hold near the ends of a score's range."""

import dataclasses
import math
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, stdtrit

_TAIL = 0.025


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interval:
    """A mean over prompts and the ends of its 95% interval, which are NaN if there is none."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return self.text()

    def text(self, *, signed: bool = False) -> str:
        """Such as `0.712 (0.678 to 0.744)`, with two digits of the interval's width or more."""
        sign = "+" if signed else ""
        if not self.high > self.low:
            return f"{self.value:{sign}z.4g}"
        places = max(1 - math.floor(math.log10(self.high - self.low)), 3 * (abs(self.value) <= 1))
        value, low, high = (f"{x:{sign}z.{places}f}" for x in (self.value, self.low, self.high))
        return f"{value} ({low} to {high})"


def pass_at(k: int, right: ArrayLike, samples: int) -> np.ndarray:
    """For each count of `right` samples, the chance that k drawn of them all include one.

    It is 1 - C(n - c, k) / C(n, k), the unbiased estimate of Chen et al. (2021).
    """
    ways = math.comb(samples, k)
    chances = [(ways - math.comb(samples - count, k)) / ways for count in range(samples + 1)]
    return np.array(chances)[np.asarray(right, int)]


def mean_over_prompts(
    scores: ArrayLike, groups: Sequence[Hashable], limits: tuple[float, float] | None
) -> Interval:
    """Of one score for each prompt. The prompts of a group count as one draw.

    Within `limits`, each end is a quantile of the beta distribution with the mean and variance of
    the Bayesian bootstrap of the groups and one more at that limit. For distinct prompts that score
    0 or 1, this is exactly the Clopper-Pearson interval. Without limits it is a cluster-robust t
    interval, and scores that do not vary give none.
    """
    places = {group: place for place, group in enumerate(dict.fromkeys(groups))}
    owners = [places[group] for group in groups]
    sizes = np.bincount(owners).astype(float)
    means = np.bincount(owners, np.asarray(scores, float)) / sizes
    value = float(np.average(means, weights=sizes))
    if limits:
        low, high = min(limits[0], means.min()), max(limits[1], means.max())
        shares, width = (means - low) / (high - low), high - low
        low, high = high - width * _upper(1 - shares, sizes), low + width * _upper(shares, sizes)
        return Interval(value=value, low=float(low), high=float(high))
    margin, count = math.nan, _effective_count(sizes)
    if np.ptp(means):
        margin = stdtrit(count - 1, 1 - _TAIL) * (_spread(means, sizes) / (1 - 1 / count)) ** 0.5
    return Interval(value=value, low=float(value - margin), high=float(value + margin))


def _upper(shares: np.ndarray, sizes: np.ndarray) -> float:
    """The added group stands for a kind of prompt that the sample happens to lack."""
    if shares.min() == 1:
        return 1.0
    shares, sizes = np.append(shares, 1), np.append(sizes, sizes @ sizes / sizes.sum())
    mean = np.average(shares, weights=sizes)
    variance = _spread(shares, sizes) / (1 + 1 / _effective_count(sizes))
    total = mean * (1 - mean) / variance - 1
    return float(betaincinv(mean * total, (1 - mean) * total, 1 - _TAIL))


def _spread(means: np.ndarray, sizes: np.ndarray) -> float:
    """The variance of the weighted mean, without a correction for few groups."""
    return float(np.square(sizes * (means - np.average(means, weights=sizes)) / sizes.sum()).sum())


def _effective_count(sizes: np.ndarray) -> float:
    return float(sizes.sum() ** 2 / (sizes @ sizes))
