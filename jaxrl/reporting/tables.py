"""The table of final scores, as plain cells for any medium."""

import math
from collections.abc import Sequence

from jaxrl.reporting.groups import Group
from jaxrl.reporting.statistics import Estimate, interquartile_mean, mean

SCORE_COLUMNS = ("Configuration", "Seeds", "Steps", "Mean", "IQM", "Worst", "Best")


def score_row(
    label: str, scores: Sequence[float], seeds: int, steps: int, minimized: bool
) -> list[str]:
    """The cells under `SCORE_COLUMNS`."""
    count = str(seeds) if len(scores) == seeds else f"{len(scores)} of {seeds}"
    estimates = [format_estimate(mean(scores)), format_estimate(interquartile_mean(scores))]
    extremes = [format_number(pick(scores, default=math.nan)) for pick in (min, max)]
    if minimized:
        extremes.reverse()
    return [label, count, f"{steps:,}", *estimates, *extremes]


def group_row(group: Group) -> list[str]:
    """The row of a group's final scores."""
    steps = max(run.steps for run in group.runs)
    minimized = bool(group.result.config.get("minimizes_score"))
    return score_row(group.label, group.scores, len(group.runs), steps, minimized)


def format_estimate(estimate: Estimate) -> str:
    """`value ± margin`, or the value alone if it has no interval."""
    margin = "" if math.isnan(estimate.margin) else f" ± {format_number(estimate.margin)}"
    return format_number(estimate.value) + margin


def format_number(number: float) -> str:
    """At least three significant digits."""
    if math.isnan(number):
        return "-"
    return f"{number:.1f}" if 10 <= abs(number) < 1e7 else f"{number:.3g}"


def as_text(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns for a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
