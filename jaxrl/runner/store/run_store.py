"""Keeps a sweep's results, in memory and in its directory if it has one."""

import threading
from collections.abc import Sequence
from typing import Any

from jaxrl.core import Policy, files, warning_log
from jaxrl.runner.compile.program import RunState
from jaxrl.runner.compile.workload import Job, Workload
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.runner.result import Result
from jaxrl.runner.store.summary import summarize_job, summarize_timing
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.history import History
from jaxrl.storage.progress import Row
from jaxrl.storage.tensorboard import TensorBoardLog


class RunStore:
    """Each process writes its own jobs' checkpoints and artifacts, and the leader all else."""

    def __init__(
        self, workload: Workload, history: History | None, group: ProcessGroup, tensorboard: bool
    ) -> None:
        """Records the config, and takes the logs back to the checkpoints."""
        self._workload, self._jobs, self._history = workload, workload.jobs, history
        self._group, self._lock = group, threading.Lock()
        self._saved = [summarize_job(job) for job in self._jobs]
        self._already_finished = {job.index for job in self._jobs if job.is_finished}
        problems = dict.fromkeys(job.batch.problem for job in self._jobs)
        self._task_warnings = [warning_log.of(x.problem) for x in problems]
        self._policies: dict[int, Policy] = {}
        self._snapshots: dict[int, Any] = {}
        self.directory = history.directory if history else None
        self._logs: list[RunDirectory | TensorBoardLog] = []
        if self.directory and group.is_leader:
            copy = TensorBoardLog(self.directory.path / "tensorboard")
            self._logs.append(self.directory)
            if tensorboard or copy.is_in_use():
                self._logs.append(copy)
            self.directory.write_config(workload.config)
            for job in self._jobs:
                self.directory.artifacts.set_aside(job.progress.failed_runs)
            self._rewrite_logs()
        group.gather("written")
        if self.directory and not group.is_leader:
            self.directory.wait_for_config(workload.config)
        group.gather("ready")

    def restore(self, job: Job, shapes: RunState) -> RunState | None:
        """The saved state of a job, if it has one."""
        if self.directory is None or not job.progress.rows:
            return None
        return self.directory.checkpoints(job.index).restore(job.progress.iteration, shapes)

    def append(self, rows: Sequence[Row], samples: Sequence[Row]) -> None:
        """Logs new rows. Those of the other processes reach the leader through `follow`."""
        with self._lock:
            for log in self._logs:
                log.append_metrics(rows)
            if self.directory and self._logs and samples:
                self.directory.append_samples(samples)

    def save(
        self, job: Job, state: RunState, policies: dict[int, Policy], snapshots: dict[int, Any]
    ) -> None:
        """Adds a checkpoint. If that fails, all files stay as they were at the one before.

        A job that an earlier command finished only gets back the artifacts that it has lost.
        """
        if self._history is None:
            self._policies |= policies
            self._snapshots |= snapshots
        else:
            directory, progress = self._history.directory, job.progress
            has_trained = job.index not in self._already_finished
            recorded, last_whole = progress.policy_checksums, self._saved[job.index].iteration
            with directory.artifacts.replacing(progress, policies, snapshots):
                # Another version of jaxrl may rebuild a policy with other bytes.
                if has_trained or progress.policy_checksums != recorded:
                    directory.checkpoints(job.index).save(state, progress, last_whole)
            directory.artifacts.set_aside(progress.failed_runs)
            steps = progress.iteration * job.batch.steps_per_iteration
            for run, policy in policies.items() if job.is_finished else ():
                if has_trained or self._history.lacks_model(progress, run):
                    origin = {"run": run, "step": steps, "iteration": progress.iteration}
                    directory.artifacts.export_model(run, policy, origin)
        self._saved[job.index] = summarize_job(job)
        self._write_summary()

    def follow(self, job: Job, iteration: int, rows: int) -> bool:
        """Catches up with a checkpoint of another process, and returns whether it could."""
        known = job.progress
        if self.directory is None or (known.iteration, len(known.rows)) >= (iteration, rows):
            return True
        saved = self.directory.checkpoints(job.index).progress_at(iteration)
        if saved is None or len(saved.rows) < rows:
            return False
        job.progress = saved
        self.append(saved.rows[len(known.rows) :], saved.samples[len(known.samples) :])
        self._saved[job.index] = summarize_job(job)
        self._write_summary()
        return True

    def finish(self) -> Result:
        """Jobs log side by side, so only this gives the logs an order that repeats."""
        if self._workload.owners:
            self._rewrite_logs()
        self._group.gather("finished")
        summary = self._summary()
        return Result(
            config={"format_version": files.FORMAT_VERSION, **self._workload.config},
            metrics=self._rows(),
            samples=self._samples(),
            workdir=self.directory.path if self.directory else None,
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
        assumed = self._workload.config.get("warnings", ())
        progresses = [job.progress for job in self._jobs]
        return {
            "runs": runs,
            "timing": summarize_timing(progresses, steps=sum(run.steps for run in runs)),
            "warnings": list(dict.fromkeys([*texts.values(), *assumed])),
            "manifest": {run: entry for job in saved for run, entry in job.manifest.items()},
        }

    def _rewrite_logs(self) -> None:
        for log in self._logs:
            log.write_metrics(self._rows())
        if self.directory and self._logs:
            self.directory.write_samples(self._samples())
        self._write_summary()

    def _write_summary(self) -> None:
        if self.directory and self._logs:
            with self._lock:
                self.directory.write_summary(**self._summary())
