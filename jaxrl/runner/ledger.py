"""Keeps a sweep's results, in memory and in its directory if it has one."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl import archive, files
from jaxrl.errors import ConfigError, StorageError
from jaxrl.policy import Policy
from jaxrl.runner.batch_trainer import BatchTrainer
from jaxrl.runner.directory import RunDirectory
from jaxrl.runner.layout import Batch
from jaxrl.runner.program import Carry
from jaxrl.runner.progress import Progress, Row
from jaxrl.runner.result import Result, Run, Snapshots, model_path, policy_path, snapshots_path
from jaxrl.runner.summary import summarize_batch, summarize_timing
from jaxrl.runner.sweep import Budget, Schedule
from jaxrl.runner.tensorboard import TensorBoardLog


@dataclasses.dataclass(kw_only=True)
class Job:
    """A batch, how far it must go and how far it is."""

    index: int
    batch: Batch
    iterations: int
    steps_per_iteration: int
    """Of one run."""
    schedule: Schedule
    progress: Progress
    runs: list[Run] = dataclasses.field(default_factory=list)
    """As of the last save."""

    @property
    def is_finished(self) -> bool:
        """Whether nothing is left to train or to log."""
        return self.progress.is_finished(self.iterations, len(self.batch.members))

    def total_steps(self, iterations: int) -> int:
        """The steps of so many iterations, for all the batch's runs together."""
        return iterations * self.steps_per_iteration * len(self.batch.members)

    def summarize(self) -> None:
        """Brings `runs` up to date."""
        self.runs = summarize_batch(
            self.batch, self.progress, self.iterations, self.steps_per_iteration
        )


class Ledger:
    """Reads where each batch stands. It writes nothing before `open`.

    Of the processes that share a directory, only the one that opens it writes logs.
    """

    def __init__(self, directory: RunDirectory | None, budget: Budget) -> None:
        self.directory, self._budget, self._lock = directory, budget, threading.Lock()
        self.jobs: list[Job] = []
        self._policies: dict[int, Policy] = {}
        self._snapshots: dict[int, dict[str, np.ndarray]] = {}
        self._logs: list[RunDirectory | TensorBoardLog] = []
        self._trained_runs = directory.trained_runs() if directory else set()

    def add(self, batch: Batch) -> Job:
        """Takes on the next batch, from its checkpoint if it has one."""
        index, steps = len(self.jobs), batch.members[0].algorithm.steps_on(batch.problem.problem)
        job = Job(
            index=index,
            batch=batch,
            iterations=self._budget.total_iterations(steps),
            steps_per_iteration=steps,
            schedule=self._budget.schedule(batch.members[0].algorithm, batch.problem.problem),
            progress=self._saved_progress(index, batch) or Progress(),
        )
        if (done := job.progress.iteration) > job.iterations:
            raise ConfigError(
                f"Run {batch.members[0].run} has already taken "
                f"{done * steps:,} steps ({done:,} iterations), more than "
                "this budget. Raise the budget, or use another workdir."
            )
        job.summarize()
        self.jobs.append(job)
        return job

    def open(self, config: dict[str, Any], tensorboard: bool) -> None:
        """Records the config, and takes the logs back to the checkpoints."""
        if self.directory:
            self.directory.write_config(config)
            self._logs.append(self.directory)
            if tensorboard:
                self._logs.append(TensorBoardLog(self.directory.path / "tensorboard"))
        self.rewrite_logs()

    def rewrite_logs(self) -> None:
        """Rewrites the metrics, batch by batch, and the summary."""
        for log in self._logs:
            log.write_metrics(self._rows())
        if self.directory and self._logs:
            self.directory.write_samples(self._samples())
        self._write_summary()

    def append(self, rows: Sequence[Row], samples: Sequence[Row]) -> None:
        """Logs new rows."""
        with self._lock:
            for log in self._logs:
                log.append_metrics(rows)
            if self.directory and self._logs and samples:
                self.directory.append_samples(samples)

    def pending(self) -> list[Job]:
        """The jobs that have something left to do."""
        return [job for job in self.jobs if not job.is_finished or self._lacks_policies(job)]

    def follow(self, job: Job, iteration: int, rows: int) -> bool:
        """Catches up with a checkpoint of another process, and returns whether it could."""
        if self.directory is None or (job.progress.iteration, len(job.progress.rows)) >= (
            iteration,
            rows,
        ):
            return True
        saved = self.directory.checkpoints(job.index).progress_at(iteration)
        if saved is None or len(saved.rows) < rows:
            return False
        known, job.progress = job.progress, saved
        self.append(saved.rows[len(known.rows) :], saved.samples[len(known.samples) :])
        job.summarize()
        self._write_summary()
        return True

    def _lacks_policies(self, job: Job) -> bool:
        """Whether a policy file is missing, or is not the one of the batch's checkpoint."""
        directory = self.directory
        return directory is not None and any(
            files.checksum(policy_path(directory.path, int(run))) != checksum
            for run, checksum in job.progress.policy_checksums.items()
        )

    def restore(self, job: Job, abstract: Carry) -> Carry | None:
        """The saved state of a batch, if it has one."""
        if self.directory is None or not job.progress.rows:
            return None
        return self.directory.checkpoints(job.index).restore(job.progress.iteration, abstract)

    def save(self, job: Job, trainer: BatchTrainer) -> None:
        """Policies go first, so that a last checkpoint means that nothing is left to do."""
        self.export(job, trainer)
        if self.directory:
            self.directory.checkpoints(job.index).save(trainer.carry, job.progress)
        job.summarize()
        self._write_summary()

    def export(self, job: Job, trainer: BatchTrainer) -> None:
        """Keeps a batch's current policies, and the snapshots of their evaluation."""
        if self.directory is None:
            self._policies |= trainer.policies()
            self._snapshots |= trainer.snapshots()
            return
        for run, arrays in trainer.snapshots().items():
            archive.save(snapshots_path(self.directory.path, run), Snapshots(arrays=arrays))
        trainer.progress.policy_checksums.clear()
        for run, policy in trainer.policies().items():
            policy.save(path := policy_path(self.directory.path, run))
            trainer.progress.policy_checksums[str(run)] = files.checksum(path)
            if job.is_finished:
                policy._export(model_path(self.directory.path, run))

    def result(self, config: dict[str, Any]) -> Result:
        """The sweep as it stands."""
        runs, timing = self._summary()
        return Result(
            runs=runs,
            config={"format_version": files.FORMAT_VERSION, **config},
            metrics=self._rows(),
            samples=self._samples(),
            timing=timing,
            workdir=self.directory.path if self.directory else None,
            _policies=self._policies,
            _snapshots=self._snapshots,
        )

    def _saved_progress(self, index: int, batch: Batch) -> Progress | None:
        if self.directory is None:
            return None
        checkpoints = self.directory.checkpoints(index)
        progress = checkpoints.latest_progress()
        if progress is None and batch.members[0].run in self._trained_runs:
            raise StorageError(
                f"{checkpoints.directory} has no whole checkpoint, so this run cannot continue, "
                "and starting again would overwrite its results. Use another workdir."
            )
        return progress

    def _rows(self) -> list[Row]:
        return [row for job in self.jobs for row in job.progress.rows]

    def _samples(self) -> list[Row]:
        return [row for job in self.jobs for row in job.progress.samples]

    def _summary(self) -> tuple[list[Run], dict[str, float | None]]:
        runs = sorted((run for job in self.jobs for run in job.runs), key=lambda run: run.run)
        progresses = [job.progress for job in self.jobs]
        return runs, summarize_timing(progresses, steps=sum(run.steps for run in runs))

    def _write_summary(self) -> None:
        if self.directory and self._logs:
            with self._lock:
                self.directory.write_summary(*self._summary())
