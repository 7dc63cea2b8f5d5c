"""The cells that the tables of comparisons share."""

import statistics
from collections.abc import Sequence

from jaxrl.experiments.comparison import scores
from jaxrl.experiments.comparison.results import Described
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate, format_number


def label(condition: Described, text: str | None = None) -> str:
    """The condition's label or another text, and how many of its seeds diverged, if any."""
    count = len(condition["seeds"])
    failed = count - len(scores.finished_seeds(condition))
    return (text or condition["label"]) + (f" ({failed} of {count} diverged)" if failed else "")


def estimate(values: Sequence[float]) -> str:
    """The mean over seeds, with its 95% interval."""
    return format_estimate(mean(values))


def final(condition: Described, metric: str = "eval/return") -> str:
    """The same of a final metric."""
    return estimate(scores.final_values(condition, metric))


def untrained(condition: Described) -> str:
    """The mean return before any update."""
    return format_number(mean([x["returns"][0] for x in scores.counted_seeds(condition)]).value)


def median(condition: Described, metric: str = "eval/return") -> str:
    """That of a final metric over seeds."""
    return format_number(statistics.median(scores.final_values(condition, metric)))
