"""The layouts and the panels of learning curves that comparisons' figures share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.experiments.comparison import cells
from jaxrl.experiments.comparison.results import Described
from jaxrl.experiments.comparison.scores import mean_curve, seconds
from jaxrl.reporting.figures import draw_curve, style_step_axis, tidy
from jaxrl.reporting.statistics import Estimate

BAND_OPACITY = 0.12


def grid(count: int, columns: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """A figure of so many panels, each of this size in inches."""
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def returns_above_a_strip(
    groups: Mapping[str, Sequence[Described]], count: int, width: float, heights: Sequence[float]
) -> tuple[Figure, list[Axes], list[Axes]]:
    """Each task's learning curves, two in a row, and below them `count` small, empty panels."""
    rows = math.ceil(len(groups) / 2)
    parts = [heights[0] * rows, heights[1]][: 2 if count else 1]
    figure = Figure(figsize=(width, sum(parts)), layout="constrained")
    top, *bottom = figure.subfigures(len(parts), 1, height_ratios=parts, squeeze=False)[:, 0]
    curves = [top.add_subplot(rows, min(2, len(groups)), x + 1) for x in range(len(groups))]
    for axes, (task, group) in zip(curves, groups.items(), strict=True):
        draw_means(axes, group, title=task)
    return figure, curves, [bottom[0].add_subplot(1, count, x + 1) for x in range(count)]


def draw_means(
    axes: Axes,
    conditions: Sequence[Described],
    series: str = "returns",
    cost: str = "steps",
    **settings: Any,
) -> None:
    """Each condition's `mean_curve`."""
    style_step_axis(axes)
    curves = {cells.label(one): mean_curve(one, series, cost) for one in conditions}
    draw_curves(axes, curves, **{"ylabel": "return", **settings})


def draw_against_time(
    axes: Axes, conditions: Sequence[Described], first: int = 0, **settings: Any
) -> None:
    """Mean `returns`, from the evaluation `first` on."""
    curves = {
        cells.label(one): {seconds(one, x): y for x, y in [*mean_curve(one).items()][first:]}
        for one in conditions
    }
    draw_curves(axes, curves, legend=None, xlabel="seconds of training for each seed", **settings)


def draw_curves(
    axes: Axes, curves: Mapping[str, Mapping[float, Estimate]], **settings: Any
) -> None:
    """Lines by label, with their intervals as bands."""
    for index, (label, curve) in enumerate(curves.items()):
        draw_curve(axes, index, curve, band_opacity=BAND_OPACITY, label=label)
    finish(axes, **settings)


def finish(axes: Axes, legend: str | None = "small", **settings: Any) -> None:
    """The house style, with a legend of this font size. `settings` go to `Axes.set`."""
    axes.set(**settings)
    if legend and axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=legend, frameon=False)
    tidy(axes)
