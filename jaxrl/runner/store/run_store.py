"""Keeps a sweep's results, in memory and in its directory if it has one."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.core import files, warning_log
from jaxrl.core.errors import ConfigError, StorageError
from jaxrl.core.policy import Policy
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.program import RunState
from jaxrl.runner.plan.budget import Budget, LogSchedule
from jaxrl.runner.result import Result
from jaxrl.runner.run.batch_trainer import BatchTrainer
from jaxrl.runner.store.summary import summarize_batch, summarize_timing
from jaxrl.storage import manifest
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.progress import Progress, Row
from jaxrl.storage.result import Run
from jaxrl.storage.tensorboard import TensorBoardLog


@dataclasses.dataclass(kw_only=True)
class Job:
    """A batch, how far it must go and how far it is."""

    index: int
    batch: Batch
    iterations: int
    steps_per_iteration: int
    """Of one run."""
    schedule: LogSchedule
    progress: Progress
    runs: list[Run] = dataclasses.field(default_factory=list)
    """As of the last save, like the fields below."""
    saved_iteration: int = 0
    stored: manifest.Manifest = dataclasses.field(default_factory=dict)
    sweep_warnings: warning_log.Warnings = dataclasses.field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        """Whether nothing is left to train or to log."""
        return self.progress.is_finished(self.iterations, len(self.batch.specs))

    def total_steps(self, iterations: int) -> int:
        """The steps of so many iterations, for all the batch's runs together."""
        return iterations * self.steps_per_iteration * len(self.batch.specs)

    def summarize(self) -> None:
        """Notes that `progress` is what has been saved."""
        self.runs = summarize_batch(
            self.batch, self.progress, self.iterations, self.steps_per_iteration
        )
        self.saved_iteration = self.progress.iteration
        self.stored = manifest.of_batch(self.progress, (run.run for run in self.runs))
        self.sweep_warnings = dict(self.progress.sweep_warnings)


class RunStore:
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
        self._reported = directory.reported_runs() if directory else {}
        self._config: dict[str, Any] = {}
        self._task_warnings: dict[Any, warning_log.Warnings] = {}

    def add(self, batch: Batch) -> Job:
        """Takes on the next batch, from its checkpoint if it has one."""
        index, steps = len(self.jobs), batch.specs[0].algorithm.steps_on(batch.problem.problem)
        job = Job(
            index=index,
            batch=batch,
            iterations=self._budget.total_iterations(steps),
            steps_per_iteration=steps,
            schedule=self._budget.schedule(batch.specs[0].algorithm, batch.problem.problem),
            progress=self._saved_progress(index, batch) or Progress(),
        )
        # The summary is ahead if the last checkpoint is damaged, and its results must not be lost.
        reported = (self._reported[x.run].steps for x in batch.specs if x.run in self._reported)
        if (
            done := max([job.progress.iteration, *(x // steps for x in reported)])
        ) > job.iterations:
            raise ConfigError(
                f"Run {batch.specs[0].run} has already taken "
                f"{done * steps:,} steps ({done:,} iterations), more than "
                "this budget. Raise the budget, or use another workdir."
            )
        if batch.problem not in self._task_warnings:
            self._task_warnings[batch.problem] = warning_log.of(batch.problem.problem)
        job.summarize()
        self.jobs.append(job)
        return job

    def open(self, config: dict[str, Any], tensorboard: bool) -> None:
        """Records the config, and takes the logs back to the checkpoints."""
        self._config = config
        if self.directory:
            self.directory.write_config(config)
            self._logs.append(self.directory)
            copy = TensorBoardLog(self.directory.path / "tensorboard")
            if tensorboard or copy.is_in_use():
                self._logs.append(copy)
            for job in self.jobs:
                self.directory.artifacts.set_aside(job.progress.failed_runs)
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
        return [job for job in self.jobs if not job.is_finished or self._lacks_products(job)]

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
        with self._lock:
            job.summarize()
        self._write_summary()
        return True

    def _lacks_products(self, job: Job) -> bool:
        """Whether any of its files is missing, or is not the one of the batch's checkpoint."""
        return self.directory is not None and (
            self.directory.artifacts.lacks_files(job.progress)
            or any(self._lacks_model(job, int(run)) for run in job.progress.policy_checksums)
        )

    def _lacks_model(self, job: Job, run: int) -> bool:
        if self.directory is None or not job.is_finished:
            return False
        was_finished = run in self._reported and self._reported[run].status == "ok"
        return self.directory.artifacts.lacks_model(job.progress, run, was_finished)

    def restore(self, job: Job, abstract: RunState) -> RunState | None:
        """The saved state of a batch, if it has one."""
        if self.directory is None or not job.progress.rows:
            return None
        return self.directory.checkpoints(job.index).restore(job.progress.iteration, abstract)

    def save(self, job: Job, trainer: BatchTrainer) -> None:
        """Adds a checkpoint. If that fails, all files stay as they were at the one before."""
        self._keep(job, trainer, checkpoint=True)

    def export(self, job: Job, trainer: BatchTrainer) -> None:
        """Rebuilds a finished batch's policies, snapshots and models."""
        self._keep(job, trainer, checkpoint=False)

    def _keep(self, job: Job, trainer: BatchTrainer, *, checkpoint: bool) -> None:
        policies, snapshots, progress = trainer.policies(), trainer.snapshots(), job.progress
        if self.directory is None:
            self._policies |= policies
            self._snapshots |= snapshots
        else:
            artifacts, checkpoints = self.directory.artifacts, self.directory.checkpoints(job.index)
            recorded = progress.policy_checksums
            with artifacts.replacing(progress, policies, snapshots):
                # Another version of jaxrl may rebuild a policy with other bytes.
                if checkpoint or progress.policy_checksums != recorded:
                    checkpoints.save(trainer.run_state, progress, job.saved_iteration)
            artifacts.set_aside(progress.failed_runs)
            steps = progress.iteration * job.steps_per_iteration
            for run, policy in policies.items():
                if job.is_finished and (checkpoint or self._lacks_model(job, run)):
                    origin = {"run": run, "step": steps, "iteration": progress.iteration}
                    artifacts.export_model(run, policy, origin)
        with self._lock:  # Another thread's summary must not see half of this.
            job.summarize()
        self._write_summary()

    def result(self, config: dict[str, Any]) -> Result:
        """The sweep as it stands."""
        self._config, (runs, timing) = config, self._summary()
        return Result(
            runs=runs,
            config={"format_version": files.FORMAT_VERSION, **config},
            metrics=self._rows(),
            samples=self._samples(),
            timing=timing,
            workdir=self.directory.path if self.directory else None,
            warnings=self._warnings(),
            _manifest=self._manifest(),
            _policies=self._policies,
            _snapshots=self._snapshots,
        )

    def _saved_progress(self, index: int, batch: Batch) -> Progress | None:
        if self.directory is None:
            return None
        checkpoints = self.directory.checkpoints(index)
        progress = checkpoints.latest_progress(self.directory.contradicts)
        runs = {(spec.run, spec.seed) for spec in batch.specs}
        if progress and {(row["run"], row["seed"]) for row in progress.rows} != runs:
            raise StorageError(f"{checkpoints.directory} holds the checkpoints of other runs.")
        if progress is None and any(run in self._trained_runs for run, _ in runs):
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

    def _warnings(self) -> list[str]:
        texts = warning_log.Warnings()
        for found in (*self._task_warnings.values(), *(job.sweep_warnings for job in self.jobs)):
            texts |= found | texts
        return list(dict.fromkeys([*texts.values(), *self._config.get("warnings", ())]))

    def _manifest(self) -> manifest.Manifest:
        return {run: entry for job in self.jobs for run, entry in job.stored.items()}

    def _write_summary(self) -> None:
        if self.directory and self._logs:
            with self._lock:
                runs, timing = self._summary()
                self.directory.write_summary(
                    runs, timing=timing, warnings=self._warnings(), manifest=self._manifest()
                )
