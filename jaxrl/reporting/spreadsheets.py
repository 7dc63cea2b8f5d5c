"""Results as rows, for CSV files and data frames."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxrl.reporting.comparison import Comparison
from jaxrl.reporting.groups import Group, group_runs
from jaxrl.reporting.seeds import Seed
from jaxrl.storage.progress import Row
from jaxrl.storage.result import SweepResult

_FORMULA_STARTS = ("=", "+", "-", "@")
_START_OF_A_COMPARISON = "statistic,method,".encode("utf-8-sig")


def final_rows(result: SweepResult) -> list[Row]:
    """One for each run."""
    return _by_run(pair for group in group_runs(result) for pair in _final_rows(group))


def metric_rows(result: SweepResult) -> list[Row]:
    """One for each run and logging point."""
    return _by_run(pair for group in group_runs(result) for pair in _metric_rows(group))


def sheets(groups: Sequence[Group], comparisons: Sequence[Comparison]) -> dict[str, list[Row]]:
    """By the suffix of their file's name. A seed that several sweeps hold has one sweep's rows."""
    found = {
        suffix: [
            {"source": seed.source} | row | {"configuration": group.label}
            for group in groups
            for seed, row in make_rows(group)
        ]
        for suffix, make_rows in {"": _final_rows, "_curves": _metric_rows}.items()
    }
    return found | {"_across_tasks": [row for x in comparisons for row in _comparison_rows(x)]}


def holds_a_comparison(path: Path) -> bool:
    """Whether a file begins as a report's table across tasks does."""
    try:
        with path.open("rb") as file:
            return file.read(len(_START_OF_A_COMPARISON)) == _START_OF_A_COMPARISON
    except OSError:
        return False


def _by_run(pairs: Iterable[tuple[Seed, Row]]) -> list[Row]:
    return sorted((row for _, row in pairs), key=lambda row: row["run"])


def _final_rows(group: Group) -> Iterator[tuple[Seed, Row]]:
    """An empty cell would drop out of the reader's own mean, so a diverged run has the worst."""
    for seed in group.seeds:
        row = _labels(group, seed) | {"steps": seed.run.steps, **seed.run.final}
        if seed.status == "diverged":
            row[group.score_metric] = group.worst
        if warnings := [*seed.result.warnings, *seed.run.warnings]:
            row["warnings"] = "\n".join(warnings)
        yield seed, row


def _metric_rows(group: Group) -> Iterator[tuple[Seed, Row]]:
    """A diverged run has the worst score at every later step at which the others have one."""
    metric = group.score_metric
    scored = {row["step"]: row for x in group.seeds for row in x.rows if metric in row}
    for seed in group.seeds:
        labels, rows = _labels(group, seed), {row["step"]: row for row in seed.rows}
        if seed.status == "diverged":
            for step in scored.keys() - rows.keys():
                if seed.is_lost_at(other := scored[step]):
                    rows[step] = {x: other[x] for x in other if x in ("step", "iteration")}
        for step in sorted(rows):
            is_lost = seed.is_lost_at(rows[step]) or rows[step].get(metric, 0) is None
            yield seed, labels | rows[step] | ({metric: group.worst} if is_lost else {})


def _comparison_rows(comparison: Comparison) -> Iterator[Row]:
    """Every number in the figures across tasks, and each task's scale."""

    def row(statistic: str, method: str, **cells: Any) -> Row:
        groups = comparison.groups(method)
        counts = {
            "runs": sum(len(group.scores) for group in groups),
            **{x: _count(groups, x) for x in ("diverged", "unfinished")},
            "stopped": sum(len(group.stopped) for group in groups),
        }
        tasks = "; ".join(comparison.tasks)
        return {"statistic": statistic, "method": method, **cells, **counts, "tasks": tasks}

    # So that a method has one `iqm`, whichever others are in the report.
    subset = {
        x: "_of_subset" * (len(own) > len(comparison.tasks))
        for x, own in comparison.methods.items()
    }
    for method, mean in comparison.interquartile_means().items():
        yield row(f"iqm{subset[method]}", method, value=mean.value, low=mean.low, high=mean.high)
    for (method, other), chance in comparison.improvements().items():
        theirs = _count(comparison.groups(other), "diverged")
        yield row("improvement", method, over=other, **vars(chance)) | {"over_diverged": theirs}
    for method, rank in comparison.mean_ranks().items():
        yield row(f"rank{subset[method]}", method, value=rank)
    for method in comparison.scores:
        for threshold, share in comparison.profile(method).items():
            yield row(f"profile{subset[method]}", method, threshold=threshold, **vars(share))
    for task, (worst, best) in comparison.scales.items():
        yield {"statistic": "bounds", "task": task, "low": worst, "high": best}


def _count(groups: Sequence[Group], status: str) -> int:
    return sum(len(group.having(status)) for group in groups)


def as_csv(rows: Iterable[Row]) -> bytes:
    """With a byte-order mark, without which Excel misreads other scripts."""
    rows, text = list(rows), io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines: Sequence[Iterable[Any]] = [columns, *(map(row.get, columns) for row in rows)]
    csv.writer(text).writerows(map(_cell, line) for line in lines)
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _labels(group: Group, seed: Seed) -> Row:
    """So that rows can be grouped by them, a swept list is text and no swept option is blank."""
    config, run = seed.result.config, seed.run
    names = {"task": config["env"]["name"], "algorithm": config["algorithm"]["name"]}
    listed = config["sweep"] if isinstance(config.get("sweep"), list) else []
    options = dict.fromkeys(name for configuration in listed for name in configuration)
    values = {name: group.settings.value_of(name) for name in options} | run.overrides
    swept = {name: json.dumps(x) if isinstance(x, list | dict) else x for name, x in values.items()}
    status = "diverged" if seed.status == "diverged" else run.status
    return {**names, **swept, "run": run.run, "seed": run.seed, "status": status}


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return "" if isinstance(value, float) and math.isnan(value) else value
