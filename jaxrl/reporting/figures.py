"""Learning curves. Names are left to the page, so users' text is never parsed as markup."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxrl.reporting.groups import Group
from jaxrl.reporting.statistics import Estimate

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed", "dotted")
MAX_CURVES = len(_COLORS) * len(_DASHES)


def line_style(index: int) -> tuple[str, str]:
    """A colour and a dash pattern, in words that both Matplotlib and CSS know."""
    dash, color = divmod(index, len(_COLORS))
    return _COLORS[color], _DASHES[dash]


def draw_curve(
    axes: Axes, index: int, curve: Mapping[Any, Estimate], *, band_opacity: float, label: str = ""
) -> None:
    """Estimates by step as a line in the style of `index`, with their intervals as a band."""
    steps, (color, dash) = list(curve), line_style(index)
    values = np.array([point.value for point in curve.values()])
    margins = np.array([point.margin for point in curve.values()])
    marker = "." if len(steps) == 1 else ""
    axes.plot(steps, values, color=color, linestyle=dash, marker=marker, label=label)
    axes.fill_between(
        steps, values - margins, values + margins, color=color, alpha=band_opacity, lw=0
    )


def style_step_axis(axes: Axes) -> None:
    """The house style, for a panel of learning curves."""
    axes.set_xlabel("environment steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    tidy(axes)


def tidy(axes: Axes) -> None:
    """The house style."""
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def curves_svg(groups: Sequence[Group], metric: str, size: tuple[float, float]) -> bytes:
    """Each group's mean over seeds, with its interval as a band."""
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    against = x_axis(groups)
    curves = [group.curve(metric, against) for group in groups]
    for index, curve in enumerate(curves):
        draw_curve(axes, index, curve, band_opacity=0.15)
    style_step_axis(axes)
    if against == "iteration":
        axes.set_xlabel("iterations")
    if metric == "eval/exploitability":
        scale_logarithmically(axes, [x.value for curve in curves for x in curve.values()])
    return as_svg(figure)


def x_axis(groups: Sequence[Group]) -> str:
    """In a game, some methods count steps of the population and others those of one agent."""
    return "iteration" if groups[0].is_of_a_game else "step"


def scale_logarithmically(axes: Axes, values: Sequence[float]) -> None:
    """If all values are positive. The limits follow them, since a band may reach below zero."""
    if values and min(values) > 0:
        axes.set(yscale="log", ylim=(min(values) / 2, max(values) * 2))


def as_svg(figure: Figure) -> bytes:
    """The same bytes every time."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "jaxrl", "svg.fonttype": "path"}):
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
