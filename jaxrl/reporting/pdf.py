"""Figures for a paper: vectors with embedded TrueType fonts, one on each page."""

import io
import textwrap
from collections.abc import Iterator, Sequence

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from jaxrl.reporting.comparison import Comparison
from jaxrl.reporting.comparison_figures import MAX_ROWS, comparison_figures
from jaxrl.reporting.figures import MAX_CURVES, labelled_curves
from jaxrl.reporting.groups import Group, by_task
from jaxrl.reporting.reward_terms import RewardTerms

# In inches: a column of a two-column paper.
_WIDTH = 3.25
_STYLE = {"pdf.fonttype": 42, "font.size": 8, "lines.linewidth": 1.2, "axes.linewidth": 0.6}
_CHARACTERS_A_LINE, _LINES_A_PAGE = 60, 70


def render_pdf(
    groups: Sequence[Group], comparisons: Sequence[Comparison], remarks: Sequence[str]
) -> bytes:
    """Each task's learning curves, the comparisons across tasks, reward terms, then any remarks."""
    content, metadata = io.BytesIO(), {"Creator": None, "Producer": None, "CreationDate": None}
    is_crowded = any(len(own) > MAX_CURVES for own in by_task(groups).values())
    if is_crowded or any(len(one.improvements()) > MAX_ROWS for one in comparisons):
        limit = f"A figure draws only its first {MAX_CURVES} curves or {MAX_ROWS} intervals."
        remarks = [*remarks, limit]
    with matplotlib.rc_context(_STYLE), PdfPages(content, metadata=metadata) as pages:  # type: ignore[arg-type]
        for figure in (*_figures(groups, comparisons), *_text_pages(remarks)):
            pages.savefig(figure)
    return content.getvalue()


def _figures(groups: Sequence[Group], comparisons: Sequence[Comparison]) -> Iterator[Figure]:
    for (task, metric), own in by_task(groups).items():
        yield labelled_curves(own, metric, task, (_WIDTH, 2.3))
    for comparison in comparisons:
        yield from comparison_figures(comparison, _WIDTH).values()
    for own in by_task(groups).values():
        if terms := RewardTerms.of(own[:MAX_CURVES]):
            yield from (terms.labelled_figure([group], (_WIDTH, 2.3)) for group in terms.groups)


def _text_pages(paragraphs: Sequence[str]) -> Iterator[Figure]:
    printable = ("".join(x if x.isprintable() else " " for x in text) for text in paragraphs)
    lines = [line for text in printable for line in (*textwrap.wrap(text, _CHARACTERS_A_LINE), "")]
    for first in range(0, len(lines) - 1, _LINES_A_PAGE):
        own = lines[first : first + _LINES_A_PAGE]
        page = Figure(figsize=(_WIDTH, 0.2 + 0.11 * len(own)))
        page.text(0.02, 0.5, "\n".join(own), va="center", fontsize=6, parse_math=False)
        yield page
