"""What `summary.json` records of each run's other files, so that readers notice any loss."""

import collections
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.core import StorageError, files
from jaxrl.storage import checksums, migrations
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.paths import METRICS_FILE, SAMPLES_FILE, SUMMARY_FILE
from jaxrl.storage.progress import ROW_LABELS, BatchRecord, Progress, Row, Run

_LOGS = {"metrics": METRICS_FILE, "samples": SAMPLES_FILE}
REMEDY = "Repeating the training command rebuilds the file."

Manifest = dict[str, dict[str, Any]]
"""By run: the count and the checksum of its lines in each log, and its files' checksums."""
Logs = Mapping[str, list[Row]]


def of_batch(progress: Progress, runs: Iterable[int]) -> Manifest:
    """As of a checkpoint."""
    logs = {"metrics": by_run(progress.rows), "samples": by_run(progress.samples)}
    return {
        str(run): {
            **{name: _measured(rows[run]) for name, rows in logs.items()},
            "policy": progress.policy_checksums.get(str(run)),
            "snapshots": progress.snapshot_checksums.get(str(run)),
        }
        for run in runs
    }


def of_checkpoints(workdir: Path, batches: Sequence[BatchRecord], runs: Sequence[Run]) -> Manifest:
    """For a summary that has none: that of the runs whose checkpoints remain."""
    found = Manifest()
    for index, batch in enumerate(batches):
        checkpoints = Checkpoints.of_batch(workdir, index)
        own = [runs[run] for run in batch["runs"] if run < len(runs)]
        for progress in filter(None, map(checkpoints.progress_at, checkpoints.iterations())):
            steps, failed = {row["run"]: row["step"] for row in progress.rows}, progress.failed_runs
            matching = (
                x.run
                for x in own
                if migrations.summary_matches(
                    x.status, x.steps, steps.get(x.run, 0), x.run in failed
                )
            )
            found |= of_batch(progress, matching)
    return found


def read_rows(path: Path, *, skip_damaged: bool = False) -> list[Row]:
    """The lines of a log."""
    lines = files.read_text(path).split("\n")
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and all(isinstance(row.get(x), int) for x in ROW_LABELS):
            rows.append(row)
        # A last line may still be being written.
        elif line.strip() and number < len(lines) and not skip_damaged:
            raise StorageError(f"Line {number} of {path} is not a row of metrics. {REMEDY}")
    return rows


def by_run(rows: Iterable[Row]) -> dict[int, list[Row]]:
    """A run without rows has an empty list."""
    grouped = collections.defaultdict(list)
    for row in rows:
        grouped[row["run"]].append(row)
    return grouped


def check_logs(workdir: Path, logs: Logs, runs: Sequence[Run], manifest: Manifest) -> None:
    """Refuses logs that are not those of the summary. A run under way may be ahead of it."""
    for name, rows in logs.items():
        grouped, path = by_run(rows), workdir / _LOGS[name]
        if unknown := sorted(grouped.keys() - {run.run for run in runs}):
            raise StorageError(f"{path} has lines of an unknown run {unknown[0]}. {REMEDY}")
        for run in runs:
            own, entry = grouped[run.run], manifest.get(str(run.run))
            fault = _against_record(run, own, *entry[name]) if entry else None
            if name == "metrics":
                fault = fault or _against_summary(run, own)
            elif not entry and path.exists() and run.status == "ok":
                fault = _lacks_end(run, own)
            if fault:
                raise StorageError(f"{path} {fault}. {REMEDY}")


def check_batches(
    workdir: Path, rows: list[Row], runs: Sequence[Run], batches: Sequence[BatchRecord]
) -> None:
    """Runs of one batch log together, which shows a lost line even without a manifest."""
    grouped, finished = by_run(rows), {run.run for run in runs if run.status == "ok"}
    for batch in batches:
        counts = {run: len(grouped[run]) for run in batch["runs"] if run in finished}
        if len(set(counts.values())) > 1:
            run = min(counts, key=counts.__getitem__)
            raise StorageError(f"{workdir / METRICS_FILE} lacks lines of run {run}. {REMEDY}")


def _measured(rows: list[Row]) -> list[int]:
    return [len(rows), checksums.of_json(rows)]


def _against_record(run: Run, rows: list[Row], count: int, checksum: int) -> str | None:
    if len(rows) < count or (len(rows) > count and run.status != "unfinished"):
        return f"has {len(rows):,} lines of run {run.run}, which logged {count:,}"
    if checksums.of_json(rows[:count]) != checksum:
        return f"has lines of run {run.run} that are not those that it logged"
    return None


def _against_summary(run: Run, rows: list[Row]) -> str | None:
    iterations = [row["iteration"] for row in rows]
    if any(first >= second for first, second in itertools.pairwise(iterations)):
        return f"has lines of run {run.run} twice, or out of order"
    if run.steps and iterations[:1] != [0]:
        return f"lacks the first line of run {run.run}"
    if run.status == "unfinished":
        return None
    if fault := _lacks_end(run, rows):
        return fault
    final = {name: value for name, value in rows[-1].items() if name not in ROW_LABELS}
    if run.status == "ok" and (rows[-1]["step"], final) != (run.steps, run.final):
        return f"and {SUMMARY_FILE} disagree on the end of run {run.run}"
    return None


def _lacks_end(run: Run, rows: list[Row]) -> str | None:
    if rows and rows[-1]["step"] >= run.steps:
        return None
    return f"lacks the last lines of run {run.run}, which took {run.steps:,} steps"
