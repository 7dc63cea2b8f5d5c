"""Turns the progress of batches into the runs and timing of `summary.json`."""

import collections
import dataclasses
from collections.abc import Sequence

from jaxrl.core.warning_log import Warnings
from jaxrl.runner.compile.workload import Job
from jaxrl.storage import manifest
from jaxrl.storage.progress import ROW_LABELS, Progress, Row, Run, Status, Stop

_FAULT_PREFIX = "nonfinite/"


@dataclasses.dataclass(frozen=True)
class JobSummary:
    """A job as of its last save, which is all that the summary may claim."""

    iteration: int
    runs: list[Run]
    manifest: manifest.Manifest
    warnings: Warnings


def summarize_job(job: Job) -> JobSummary:
    """A copy, which further training leaves as it is."""
    progress, runs = job.progress, _runs_of(job)
    recorded = manifest.of_batch(progress, (run.run for run in runs))
    for run, checksums in progress.best_checksums.items():
        recorded[run]["best"] = dict(checksums)
    return JobSummary(progress.iteration, runs, recorded, dict(progress.sweep_warnings))


def _runs_of(job: Job) -> list[Run]:
    progress, finished = job.progress, job.is_finished
    failures = {failure["run"]: failure for failure in progress.failures}
    last_rows = {row["run"]: row for row in progress.rows}
    faults: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for row in progress.rows:
        for name, count in row.items():
            if name.startswith(_FAULT_PREFIX):
                faults[row["run"]][name.removeprefix(_FAULT_PREFIX)] += count or 0

    runs = []
    for spec in job.batch.specs:
        failure = failures.get(spec.run, {})
        stop, best = progress.stops.get(str(spec.run)), progress.best.get(str(spec.run))
        final = stop["final"] if stop else last_rows[spec.run] if finished and not failure else {}
        steps = job.batch.steps_per_iteration
        own_faults = dict(faults[spec.run])
        warnings = [
            spec.algorithm.budget_warning(job.schedule.iterations),
            *progress.warnings.get(str(spec.run), {}).values(),
            None if failure else _fault_warning(own_faults, final),
        ]
        runs.append(
            Run(
                run=spec.run,
                seed=spec.seed,
                overrides=spec.overrides,
                status=_status(bool(failure), stop, finished),
                steps=failure.get("step", progress.iteration_of(spec.run) * steps),
                final={name: value for name, value in final.items() if name not in ROW_LABELS},
                nonfinite=own_faults,
                error=stop.get("no_signal") if stop else failure.get("error"),
                warnings=list(dict.fromkeys(filter(None, warnings))),
                best_step=best["iteration"] * steps if best else None,
                best=dict(best["scores"]) if best else {},
            )
        )
    return runs


def _status(has_diverged: bool, stop: Stop | None, is_finished: bool) -> Status:
    if has_diverged:
        return "diverged"
    if stop:
        return "no_signal" if "no_signal" in stop else "stopped"
    return "ok" if is_finished else "unfinished"


def _fault_warning(faults: dict[str, int], final: Row) -> str | None:
    counts = faults | {"episodes of the last evaluation": final.get("eval/nonfinite_episodes")}
    kinds = ", ".join(name for name, count in counts.items() if count)
    return f"NaN or infinite values came up in: {kinds}." if kinds else None


def summarize_timing(progresses: Sequence[Progress], steps: int) -> dict[str, float | None]:
    """Totals over all batches, and over every command that worked on them."""
    training = sum(progress.training_seconds for progress in progresses)
    other = sum(progress.other_seconds for progress in progresses)
    return {
        "first_update_seconds": progresses[0].first_update_seconds,
        "compile_seconds": sum(progress.compile_seconds for progress in progresses),
        "run_seconds": training + other,
        "steps_per_second": steps / (training + other) if training else None,
        "training_steps_per_second": steps / training if training else None,
    }
