"""Learning curves. Users' text is never parsed as markup."""

import io
import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from jaxrl.reporting.groups import Group, Name
from jaxrl.reporting.labels import what_differs
from jaxrl.reporting.notes import with_faults
from jaxrl.reporting.statistics import Estimate

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed", "dotted")
MAX_CURVES = len(_COLORS) * len(_DASHES)
_LONGEST_LINE, _MOST_LINES = 40, 3


def line_style(index: int) -> tuple[str, Any]:
    """A colour and a dash pattern, in words that both Matplotlib and CSS know."""
    dash, color = divmod(index, len(_COLORS))
    return _COLORS[color], _DASHES[dash]


def draw_curve(
    axes: Axes, index: int, curve: Mapping[Any, Estimate], *, band_opacity: float, label: str = ""
) -> None:
    """Estimates by step as a line in the style of `index`, with their intervals as a band."""
    steps, (color, dash) = list(curve), line_style(index)
    values = np.array([point.value for point in curve.values()])
    values = np.where(np.isfinite(values), values, np.nan)
    low, high = [x.low for x in curve.values()], [x.high for x in curve.values()]
    marker = "." if np.isfinite(values).sum() == 1 else ""
    axes.plot(steps, values, color=color, linestyle=dash, marker=marker, label=label)
    axes.fill_between(steps, low, high, color=color, alpha=band_opacity, lw=0)


def style_step_axis(axes: Axes) -> None:
    """The house style, for a panel of learning curves."""
    axes.set_xlabel("environment steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    tidy(axes)


def tidy(axes: Axes) -> None:
    """The house style."""
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


class InlineFigure(Figure):
    """A notebook shows it, although pyplot does not know of it."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png", dpi=110)
        return picture.getvalue()


def new_figure(size: tuple[float, float]) -> tuple[Figure, Axes]:
    """With one panel. The size is in inches."""
    figure = InlineFigure(figsize=size, layout="constrained")
    return figure, figure.subplots()


def shortened(label: str) -> str:
    """Printable, and in few enough lines to leave room for the plot. Its end tells the most."""
    lines = textwrap.wrap("".join(x if x.isprintable() else " " for x in label), _LONGEST_LINE)
    return "…" * (len(lines) > _MOST_LINES) + "\n".join(lines[-_MOST_LINES:])


def captions(names: Sequence[Name], runs: Sequence[Sequence[Group]]) -> tuple[str, list[str]]:
    """What the names share, and for each the rest, with all that went wrong in its runs."""
    shared, labels = what_differs(names)
    pairs = zip(map(shortened, labels), runs, strict=True)
    return shared, [with_faults(label, own, of_all=True, gap="\n") for label, own in pairs]


def add_legend(figure: Figure, texts: Sequence[str], keys: Sequence[Artist] = ()) -> None:
    """Below the panel, by default for lines in the order of `line_style`. The figure grows."""
    inches_a_line = matplotlib.rcParams["font.size"] / 50
    entry = inches_a_line * (0.42 * max(len(x) for text in texts for x in text.split("\n")) + 3)
    columns = min(max(int(figure.get_figwidth() / entry), 1), len(texts))
    styles = map(line_style, range(len(texts)))
    keys = keys or [Line2D([], [], color=color, linestyle=dash) for color, dash in styles]
    legend = figure.legend(keys, texts, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    rows = math.ceil(len(texts) / columns) + sum(text.count("\n") for text in texts)
    figure.set_figheight(figure.get_figheight() + inches_a_line * rows)


def labelled_curves(
    groups: Sequence[Group], metric: str, title: str, size: tuple[float, float]
) -> Figure:
    """`curves_figure` that stands alone."""
    figure = curves_figure(groups := groups[:MAX_CURVES], metric, size)
    shared, texts = captions([group.name for group in groups], [[group] for group in groups])
    figure.axes[0].set_title(shortened(f"{title}: {shared}" if shared else title), parse_math=False)
    figure.axes[0].set_ylabel(metric.removeprefix("eval/").replace("_", " "), parse_math=False)
    add_legend(figure, texts)
    return figure


def curves_figure(groups: Sequence[Group], metric: str, size: tuple[float, float]) -> Figure:
    """Each group's mean over seeds, with its interval as a band."""
    figure, axes = new_figure(size)
    against = (family := groups[0].family).x_axis
    curves = [group.curve(metric, against) for group in groups]
    for index, curve in enumerate(curves):
        draw_curve(axes, index, curve, band_opacity=0.15)
        _draw_remaining_seeds(axes, index, *groups[index].table(metric, against))
    style_step_axis(axes)
    axes.set_xlabel(family.x_label)
    if metric in family.log_scale:
        drawn = [x.value for curve in curves for x in curve.values()]
        seeds = (x for x in axes.collections if isinstance(x, LineCollection))
        apart = [y for x in seeds for line in x.get_segments() for y in line[:, 1]]
        scale_logarithmically(axes, drawn + apart)
    return figure


def _draw_remaining_seeds(axes: Axes, index: int, places: list[int], values: np.ndarray) -> None:
    """One by one, where some seed has no finite value: their mean would leave out its failure."""
    has_no_mean = ~np.isfinite(values).all(axis=0)
    if has_no_mean.any():
        shown = np.convolve(has_no_mean, np.ones(3))[1:-1] > 0  # With the points next to those.
        masks = np.isfinite(values) & shown
        lines = [np.c_[places, np.where(x, y, np.nan)] for x, y in zip(masks, values, strict=True)]
        axes.add_collection(LineCollection(lines, color=line_style(index)[0], lw=0.5, alpha=0.5))
        axes.autoscale_view()


def scale_logarithmically(axes: Axes, values: Sequence[float]) -> None:
    """If all values are positive. The limits follow them, since a band may reach below zero."""
    values = [x for x in values if math.isfinite(x)]
    if values and min(values) > 0:
        axes.set(yscale="log", ylim=(min(values) / 2, max(values) * 2))


def as_svg(figure: Figure) -> bytes:
    """The same bytes every time."""
    svg = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.hashsalt": "jaxrl", "svg.fonttype": "path"}),
        warnings.catch_warnings(),
    ):
        # The page's tables show the names that a figure's font cannot.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
