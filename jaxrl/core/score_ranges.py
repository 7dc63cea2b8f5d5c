"""The lowest and the highest score that a run can have, where that is known."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.core.config import describe
from jaxrl.core.family import family_of
from jaxrl.core.problem import SCORE_RANGE

Range = tuple[float, float]

# A problem states the range of its own score, which says nothing of a loss or a discounted return.
OF_THE_PROBLEM = ("eval/return", "eval/reward")


def common_range(problems: Iterable[Any]) -> list[float] | None:
    """As JSON data, if all state the same."""
    first, *others = (describe(getattr(x, SCORE_RANGE, None)) for x in problems)
    return first if all(x == first for x in others) else None


def stated_range(config: Mapping[str, Any], metric: str) -> Range | None:
    """That of a metric, for the sweep that `config.json` describes."""
    if metric not in OF_THE_PROBLEM:
        return family_of(config["env"]).metric_ranges.get(metric)
    stated = config["score_range"]
    return (float(stated[0]), float(stated[1])) if stated else None


def worst_of(ends: Range | None, minimized: bool) -> float:
    """Without a range, any finite score might be better than one that a stable method earned."""
    low, high = ends or (-math.inf, math.inf)
    return high if minimized else low
