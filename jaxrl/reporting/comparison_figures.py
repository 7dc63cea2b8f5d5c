"""The figures of a comparison across tasks."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from jaxrl.reporting.comparison import Comparison
from jaxrl.reporting.figures import (
    MAX_CURVES,
    add_legend,
    captions,
    line_style,
    new_figure,
    shortened,
    tidy,
)

MAX_ROWS = 28


def comparison_figures(comparison: Comparison, width: float) -> dict[str, Figure]:
    """By caption. The first two need every task's range."""
    methods, figures = list(comparison.methods), {}
    colors = {method: line_style(index % MAX_CURVES)[0] for index, method in enumerate(methods)}
    runs = list(map(comparison.groups, methods))
    shared, texts = captions([own[0].method for own in runs], runs)
    names = dict(zip(methods, texts, strict=True))
    if rows := [
        (names[method], colors[method], x.value, x.low, x.high)
        for method, x in comparison.interquartile_means().items()
    ]:
        quantity = f"normalised IQM, {len(comparison.tasks)} tasks"
        figures["Interquartile mean"] = _intervals(rows, width, quantity)
        figures["Performance profiles"] = _profiles(comparison, names, width)
    if rows := [
        (_versus(names[a], names[b]), colors[a], x.value, x.low, x.high)
        for (a, b), x in comparison.improvements().items()
    ]:
        chances = _intervals(rows, width, f"P(improvement), {len(comparison.tasks)} tasks")
        chances.axes[0].set_xlim(0, 1.02)
        chances.axes[0].axvline(0.5, color="#555555", linewidth=0.8, linestyle="dashed")
        figures["Probability of improvement"] = chances
    for figure in figures.values():
        figure.axes[0].set_title(shortened(shared), parse_math=False)
    return figures


def _versus(first: str, second: str) -> str:
    return f"{first} >\n{second}" if len(first + second) > 30 else f"{first} > {second}"


def _intervals(
    rows: Sequence[tuple[str, str, float, float, float]], width: float, quantity: str
) -> Figure:
    rows = rows[:MAX_ROWS]
    labels = [label for label, *_ in rows]
    lines = max(2, *(label.count("\n") + 1 for label in labels))
    figure, axes = new_figure((width, 0.7 + 0.17 * lines * len(rows)))
    axes.use_sticky_edges = False
    for place, (_, color, value, low, high) in enumerate(rows):
        axes.barh(place, high - low, 0.55, left=low, color=color, alpha=0.35)
        axes.vlines(value, place - 0.275, place + 0.275, color=color, linewidth=2)
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.set(xlabel=quantity, ylim=(len(rows) - 0.5, -0.5))
    tidy(axes)
    return figure


def _profiles(comparison: Comparison, names: dict[str, str], width: float) -> Figure:
    figure, axes = new_figure((width, 3.0))
    methods = list(comparison.scores)[:MAX_CURVES]
    profiles = [comparison.profile(method) for method in methods]
    first, last = min(map(min, profiles)), max(map(max, profiles))
    for index, own in enumerate(profiles):
        profile = {first: own[min(own)], **own, last: own[max(own)]}
        color, dash = line_style(index)
        value, low, high = np.array([(x.value, x.low, x.high) for x in profile.values()]).T
        axes.step(list(profile), value, where="post", color=color, linestyle=dash)
        axes.fill_between(list(profile), low, high, step="post", color=color, alpha=0.15, lw=0)
    axes.set(ylabel="share of runs above τ", ylim=(0, 1.02))
    axes.set_xlabel(f"normalised score τ, {len(comparison.tasks)} tasks")
    tidy(axes)
    add_legend(figure, [names[method] for method in methods])
    return figure
