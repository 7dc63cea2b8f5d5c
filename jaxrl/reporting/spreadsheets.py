"""Results as rows, for CSV files and data frames."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxrl.reporting.comparison import Comparison
from jaxrl.runner.progress import Row
from jaxrl.runner.result import Result, Run

_FORMULA_STARTS = ("=", "+", "-", "@")


def final_rows(result: Result) -> Iterator[Row]:
    """One for each run."""
    for run in result.runs:
        yield _labels(result, run) | {"status": run.status, "steps": run.steps, **run.final}


def metric_rows(result: Result) -> Iterator[Row]:
    """One for each run and logging point."""
    labels = {run.run: _labels(result, run) | {"status": run.status} for run in result.runs}
    for row in sorted(result.metrics, key=lambda row: row["run"]):
        yield labels.get(row["run"], {}) | row


def comparison_rows(comparison: Comparison) -> Iterator[Row]:
    """Every number in the figures across tasks, and each task's scale."""
    for method, mean in comparison.interquartile_means().items():
        ends = {"low": mean.value - mean.margin, "high": mean.value + mean.margin}
        yield {"statistic": "iqm", "method": method, "value": mean.value, **ends}
    for (method, other), chance in comparison.improvements().items():
        yield {"statistic": "improvement", "method": method, "over": other, **vars(chance)}
    for method in comparison.scores:
        for threshold, share in comparison.profile(method).items():
            yield {"statistic": "profile", "method": method, "threshold": threshold, **vars(share)}
    for task, (worst, best) in comparison.bounds.items():
        yield {"statistic": "bounds", "task": task, "low": worst, "high": best}


def as_csv(rows: Iterable[Row]) -> bytes:
    """With a byte-order mark, without which Excel misreads other scripts."""
    rows, text = list(rows), io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines: Sequence[Iterable[Any]] = [columns, *(map(row.get, columns) for row in rows)]
    csv.writer(text).writerows(map(_cell, line) for line in lines)
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _labels(result: Result, run: Run) -> Row:
    """A swept list is text, so that rows can be grouped by it."""
    names = {"task": result.config["env"]["name"], "algorithm": result.config["algorithm"]["name"]}
    swept = {
        k: json.dumps(x) if isinstance(x, list | dict) else x for k, x in run.overrides.items()
    }
    return {**names, **swept, "run": run.run, "seed": run.seed}


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return "" if isinstance(value, float) and math.isnan(value) else value
