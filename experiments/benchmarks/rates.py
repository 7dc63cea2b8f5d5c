"""Times, rates and ratios over rounds, as the benchmarks' tables show them."""

import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def format_rate(steps_per_second: float) -> str:
    """Three significant digits."""
    return f"{float(f'{steps_per_second:.3g}'):,.0f}"


def rate_cell(steps: float, round_seconds: Sequence[float]) -> str:
    """The rate of the median round."""
    return format_rate(steps / statistics.median(round_seconds))


def ratio_cell(above: ArrayLike, below: ArrayLike, digits: int) -> str:
    """The median and the range of the rounds' own ratios."""
    ratios = np.divide(above, below)
    middle, low, high = (f"{pick(ratios):.{digits}f}" for pick in (np.median, np.min, np.max))
    return f"{middle}× ({low} to {high})"
