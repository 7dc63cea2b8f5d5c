"""Keeps a sweep's results in memory."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.core import files, warning_log
from jaxrl.core.policy import Policy
from jaxrl.runner.compile.job import Job
from jaxrl.runner.compile.program import RunState
from jaxrl.runner.compile.workload import Workload
from jaxrl.runner.result import Result
from jaxrl.runner.store.summary import summarize_job, summarize_timing
from jaxrl.storage.progress import Row


class RunStore:
    """That of a sweep without a directory. `DirectoryStore` adds the files."""

    workdir: Path | None = None

    def __init__(self, workload: Workload) -> None:
        self._jobs, self._config = workload.jobs, workload.config
        self._saved = [summarize_job(job) for job in self._jobs]
        problems = dict.fromkeys(job.batch.problem for job in self._jobs)
        self._task_warnings = [warning_log.of(x.problem) for x in problems]
        self._policies: dict[int, Policy] = {}
        self._snapshots: dict[int, Any] = {}

    def restore(self, job: Job, shapes: RunState) -> RunState | None:
        """The saved state of a job, if it has one."""
        return None

    def append(self, rows: Sequence[Row], samples: Sequence[Row]) -> None:
        """Logs rows that a job's progress has gained."""

    def save(
        self,
        job: Job,
        state: RunState,
        policies: Mapping[int, Policy],
        snapshots: Mapping[int, Any],
    ) -> None:
        """Keeps a job as it stands."""
        self._policies |= policies
        self._snapshots |= snapshots
        self._saved[job.index] = summarize_job(job)

    def follow(self, job: Job, iteration: int, rows: int) -> bool:
        """Catches up with a checkpoint of another process, and returns whether it could."""
        return True

    def finish(self) -> Result:
        """The sweep, once no job has anything left to do."""
        summary = self._summary()
        return Result(
            config={"format_version": files.FORMAT_VERSION, **self._config},
            metrics=self._rows(),
            samples=self._samples(),
            workdir=self.workdir,
            _manifest=summary.pop("manifest"),
            _policies=self._policies,
            _snapshots=self._snapshots,
            **summary,
        )

    def _rows(self) -> list[Row]:
        return [row for job in self._jobs for row in job.progress.rows]

    def _samples(self) -> list[Row]:
        return [row for job in self._jobs for row in job.progress.samples]

    def _summary(self) -> dict[str, Any]:
        """The sections of `summary.json`."""
        saved, texts = list(self._saved), warning_log.Warnings()  # Other threads go on saving.
        runs = sorted((run for job in saved for run in job.runs), key=lambda run: run.run)
        for found in (*self._task_warnings, *(job.warnings for job in saved)):
            texts |= found | texts
        progresses = [job.progress for job in self._jobs]
        return {
            "runs": runs,
            "timing": summarize_timing(progresses, steps=sum(run.steps for run in runs)),
            "warnings": list(dict.fromkeys([*texts.values(), *self._config.get("warnings", ())])),
            "manifest": {run: entry for job in saved for run, entry in job.manifest.items()},
        }
