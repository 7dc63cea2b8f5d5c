"""From run directories to pages, figures and spreadsheets."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl import files
from jaxrl.config import checked
from jaxrl.errors import ConfigError
from jaxrl.files import PathLike
from jaxrl.runner.result import Result, load_result


def report(
    results: Result | PathLike | Iterable[Result | PathLike],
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
      bounds: The scores that count as 0 and 1 across tasks: one pair, or one for each task by name.
        By default, the worst and the best of a task's scores before and after training.
    """
    is_many = isinstance(results, Iterable) and not isinstance(results, str)
    sources: list[Any] = list(results) if is_many else [results]  # type: ignore[arg-type]
    if not sources:
        raise ConfigError("Name at least one run directory to report on.")
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm", ".pdf", ".csv"):
        raise ConfigError(f"out={str(out)!r} must end in .html, .pdf or .csv.")
    scales = _checked_bounds(bounds)
    loaded = [one if isinstance(one, Result) else load_result(one) for one in sources]
    distinct = {result.workdir or id(result): result for result in loaded}
    for target, content in _render(list(distinct.values()), path, scales).items():
        files.write_atomically(target, content)
    return path


def _checked_bounds(bounds: Any) -> dict[str, Any]:
    by_task = bounds if isinstance(bounds, Mapping) else {} if bounds is None else {"": bounds}
    scales = {task: checked("bounds", x, tuple[float, ...]) for task, x in by_task.items()}
    for pair in scales.values():
        if len(pair) != 2 or pair[0] == pair[1]:
            raise ConfigError(f"bounds={pair} must be two different scores: for 0 and for 1.")
    return scales


def _render(results: list[Result], path: Path, bounds: dict[str, Any]) -> dict[Path, bytes]:
    # Late, because SciPy and Matplotlib take seconds to import.
    from jaxrl.reporting import comparison, groups, page, pdf, spreadsheets

    found = groups.groups_of(results)
    compared = comparison.compare(found, bounds)
    if path.suffix.lower() == ".pdf":
        return {path: pdf.render_pdf(found, compared)}
    if path.suffix.lower() != ".csv":
        return {path: page.render_page(results, found, compared).encode(errors="replace")}

    def rows_by(make_rows: Any) -> Any:
        named = zip(groups.source_names(results), results, strict=True)
        return ({"source": name} | row for name, one in named for row in make_rows(one))

    sheets = {"": rows_by(spreadsheets.final_rows), "_curves": rows_by(spreadsheets.metric_rows)}
    if compared:
        sheets["_across_tasks"] = spreadsheets.comparison_rows(compared)
    return {path.with_stem(path.stem + x): spreadsheets.as_csv(y) for x, y in sheets.items()}
