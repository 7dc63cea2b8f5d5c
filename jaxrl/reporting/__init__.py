"""From run directories to tables and figures."""

from collections.abc import Iterable
from pathlib import Path

from jaxrl import files
from jaxrl.errors import ConfigError
from jaxrl.files import PathLike
from jaxrl.runner.result import Result, load_result


def report(
    results: Result | PathLike | Iterable[Result | PathLike], out: PathLike = "report.html"
) -> Path:
    """Writes one self-contained HTML page on results or run directories; returns its path."""
    # Late, because SciPy and Matplotlib take seconds to import.
    from jaxrl.reporting.page import render_page

    sources = (
        list(results)
        if isinstance(results, Iterable) and not isinstance(results, str)
        else [results]
    )
    if not sources:
        raise ConfigError("Name at least one run directory to report on.")
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"The report is a web page, so out={str(out)!r} must end in .html.")
    loaded = [one if isinstance(one, Result) else load_result(one) for one in sources]
    distinct = {result.workdir or id(result): result for result in loaded}
    files.write_atomically(path, render_page(list(distinct.values())).encode(errors="replace"))
    return path
