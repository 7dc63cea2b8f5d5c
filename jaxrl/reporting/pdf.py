"""Figures for a paper: vectors with embedded TrueType fonts, one on each page."""

import io
from collections.abc import Iterator

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from jaxrl.reporting.comparison import Comparison
from jaxrl.reporting.comparison_figures import comparison_figures
from jaxrl.reporting.figures import labelled_curves
from jaxrl.reporting.groups import Group, by_task

# In inches: a column of a two-column paper.
_WIDTH = 3.25
_STYLE = {"pdf.fonttype": 42, "font.size": 8, "lines.linewidth": 1.2, "axes.linewidth": 0.6}


def render_pdf(groups: list[Group], comparison: Comparison | None) -> bytes:
    """Each task's learning curves, then the comparison across tasks."""
    content, metadata = io.BytesIO(), {"Creator": None, "Producer": None, "CreationDate": None}
    with matplotlib.rc_context(_STYLE), PdfPages(content, metadata=metadata) as pages:  # type: ignore[arg-type]
        for figure in _figures(groups, comparison):
            pages.savefig(figure)
    return content.getvalue()


def _figures(groups: list[Group], comparison: Comparison | None) -> Iterator[Figure]:
    for (task, metric), own in by_task(groups).items():
        yield labelled_curves(own, metric, task, (_WIDTH, 2.3))
    if comparison:
        yield from comparison_figures(comparison, _WIDTH).values()
