"""The table of final scores, as plain cells for any medium."""

import math
from collections.abc import Sequence

from jaxrl.reporting import notes
from jaxrl.reporting.groups import Group
from jaxrl.reporting.statistics import Estimate, interquartile_mean, mean

SCORE_COLUMNS = ("Configuration", "Seeds", "Steps", "Mean", "IQM", "Worst", "Best")


def group_row(group: Group) -> list[str]:
    """The cells under `SCORE_COLUMNS`."""
    scores, most = group.scores, max(seed.run.steps for seed in group.seeds)
    steps = sorted({min((seed.run.steps for seed in group.stopped), default=most), most})
    estimates = [format_estimate(mean(scores)), format_estimate(interquartile_mean(scores))]
    extremes = [format_number(pick(scores, default=math.nan)) for pick in (min, max)]
    if group.minimizes:
        extremes.reverse()
    budget = " to ".join(f"{x:,}" for x in steps)
    return [group.label, seeds_cell([group]), budget, *estimates, *extremes]


def seeds_cell(groups: Sequence[Group]) -> str:
    """How many runs the numbers beside it count, and what went wrong with any."""
    counted, total = sum(len(x.scores) for x in groups), sum(len(x.seeds) for x in groups)
    count = str(total) if counted == total else f"{counted} of {total}"
    return notes.with_faults(count, groups)


def scores_as_text(groups: Sequence[Group]) -> str:
    """The table for a terminal, with how it counts failed seeds, and the stored warnings."""
    rows = [list(SCORE_COLUMNS), *map(group_row, groups)]
    finals = [[seed.run.final for seed in group.having("ok")] for group in groups]
    logged = {name for own in finals for final in own for name in final}
    if name := groups and groups[0].family.companion(groups[0].score_metric, logged):
        # A failed seed has no such score, and a mean without it would flatter the others.
        values = [
            [final.get(name, math.nan) for final in own] + [math.nan] * len(x.having("diverged"))
            for x, own in zip(groups, finals, strict=True)
        ]
        cells = [name, *(format_estimate(mean(own)) for own in values)]
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    table = as_text(rows)
    warnings = (f"Warning: {text}" for text in notes.stored_warnings(groups))
    return "\n".join([table, *notes.on_counting(groups), *warnings])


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
