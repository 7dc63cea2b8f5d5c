"""`jaxrl.report`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.core import ConfigError, checked, files
from jaxrl.core.files import PathLike
from jaxrl.storage.result import SweepResult, read_result

_logger = logging.getLogger("jaxrl")


def report(
    results: SweepResult | PathLike | Iterable[SweepResult | PathLike],
    out: PathLike = "report.html",
    *,
    bounds: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
) -> Path:
    """Writes a report on results or run directories; returns its path.

    Args:
      results: If they span several tasks, their methods are also compared across those.
      out: `NAME.html` is one self-contained page, and `NAME.pdf` has a figure on each page.
        `NAME.csv` has each run's final scores, with `NAME_curves.csv` and, if there is such a
        comparison, `NAME_across_tasks.csv` beside it.
      bounds: The lowest and the highest score, which normalise a task and give diverged seeds their
        score: one pair, or one for each task by name. By default, the range that a task states.
    """
    is_many = isinstance(results, Iterable) and not isinstance(results, str)
    sources: list[Any] = list(results) if is_many else [results]  # type: ignore[arg-type]
    if not sources:
        raise ConfigError("Name at least one run directory to report on.")
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm", ".pdf", ".csv"):
        raise ConfigError(f"out={str(out)!r} must end in .html, .pdf or .csv.")
    scales = _checked_bounds(bounds)
    loaded = [one if isinstance(one, SweepResult) else read_result(one) for one in sources]
    for target, content in _render(loaded, path, scales).items():
        if content:
            files.write_atomically(target, content)
        else:
            with files.writing(target):
                target.unlink()
    return path


def _checked_bounds(bounds: Any) -> dict[str, Any]:
    by_task = bounds if isinstance(bounds, Mapping) else {} if bounds is None else {"": bounds}
    scales = {task: checked("bounds", x, tuple[float, ...]) for task, x in by_task.items()}
    for pair in scales.values():
        if len(pair) != 2 or pair[0] == pair[1]:
            raise ConfigError(f"bounds={pair} must be two different scores: a low and a high one.")
    # The algorithm says which end is the better one.
    return {task: tuple(sorted(pair)) for task, pair in scales.items()}


def _render(
    results: list[SweepResult], path: Path, bounds: dict[str, Any]
) -> dict[Path, bytes | None]:
    """Each file's content, or None for what an earlier report left and this one lacks."""
    # Late, because SciPy and Matplotlib take seconds to import.
    from jaxrl.reporting import comparison, notes, page, pdf, pooling, spreadsheets

    sources = pooling.by_source(results)
    groups = pooling.groups_of(sources, bounds)
    compared = comparison.compare(groups)
    unscaled = sorted({task for one in compared for task in one.tasks_without_range})
    remarks = [*pooling.separations(groups), *notes.on_ranges(unscaled)]
    for remark in remarks:
        _logger.warning("%s", remark)
    if path.suffix.lower() == ".pdf":
        remarks += [*notes.on_counting(groups), *notes.stored_warnings(groups)]
        return {path: pdf.render_pdf(groups, compared, remarks)}
    if path.suffix.lower() != ".csv":
        return {path: page.render_page(sources, groups, compared).encode(errors="replace")}
    contents: dict[Path, bytes | None] = {}
    for suffix, rows in spreadsheets.sheets(groups, compared).items():
        target = path.with_stem(path.stem + suffix)
        if rows or suffix != "_across_tasks":
            contents[target] = spreadsheets.as_csv(rows)
        elif spreadsheets.holds_a_comparison(target):
            contents[target] = None
    return contents
