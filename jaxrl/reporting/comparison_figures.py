"""The three figures of a comparison across tasks."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from jaxrl.reporting.comparison import Comparison
from jaxrl.reporting.figures import MAX_CURVES, add_legend, line_style, new_figure, shortened, tidy

MAX_ROWS = 28


def comparison_figures(comparison: Comparison, width: float) -> dict[str, Figure]:
    """By caption."""
    means, methods = comparison.interquartile_means(), list(comparison.scores)
    colors = {method: line_style(index % MAX_CURVES)[0] for index, method in enumerate(methods)}
    rows = [
        (name, colors[name], x.value, x.value - x.margin, x.value + x.margin)
        for name, x in means.items()
    ]
    figures = {
        "Interquartile mean": _intervals(rows, width, "normalised IQM"),
        "Performance profiles": _profiles(comparison, width),
    }
    rows = [
        (f"{shortened(a)} >\n{shortened(b)}" if len(a + b) > 30 else f"{a} > {b}", colors[a], *y)
        for (a, b), x in comparison.improvements().items()
        for y in [(x.value, x.low, x.high)]
    ]
    if rows:
        chances = _intervals(rows, width, "P(improvement)")
        chances.axes[0].set_xlim(0, 1.02)
        chances.axes[0].axvline(0.5, color="#555555", linewidth=0.8, linestyle="dashed")
        figures["Probability of improvement"] = chances
    return figures


def _intervals(
    rows: Sequence[tuple[str, str, float, float, float]], width: float, quantity: str
) -> Figure:
    rows = rows[:MAX_ROWS]
    figure, axes = new_figure((width, 0.7 + 0.34 * len(rows)))
    axes.use_sticky_edges = False
    for place, (_, color, value, low, high) in enumerate(rows):
        axes.barh(place, high - low, 0.55, left=low, color=color, alpha=0.35)
        axes.vlines(value, place - 0.275, place + 0.275, color=color, linewidth=2)
    labels = [name if "\n" in name else shortened(name) for name, *_ in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.set(xlabel=quantity, ylim=(len(rows) - 0.5, -0.5))
    tidy(axes)
    return figure


def _profiles(comparison: Comparison, width: float) -> Figure:
    figure, axes = new_figure((width, 3.0))
    methods = list(comparison.scores)[:MAX_CURVES]
    for index, method in enumerate(methods):
        profile, (color, dash) = comparison.profile(method), line_style(index)
        value, low, high = np.array([(x.value, x.low, x.high) for x in profile.values()]).T
        axes.step(list(profile), value, where="post", color=color, linestyle=dash)
        axes.fill_between(list(profile), low, high, step="post", color=color, alpha=0.15, lw=0)
    axes.set(xlabel="normalised score τ", ylabel="share of runs above τ", ylim=(0, 1.02))
    tidy(axes)
    add_legend(figure, methods)
    return figure
