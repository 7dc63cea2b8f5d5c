"""Keeps a sweep's results in its directory."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.core.policy import Policy
from jaxrl.runner.compile.job import Job
from jaxrl.runner.compile.program import RunState
from jaxrl.runner.compile.workload import Workload
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.runner.result import Result
from jaxrl.runner.store.run_store import RunStore
from jaxrl.runner.store.summary import summarize_job
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.history import History
from jaxrl.storage.progress import Row
from jaxrl.storage.tensorboard import TensorBoardLog


class DirectoryStore(RunStore):
    """Each process writes its own jobs' checkpoints and artifacts, and the leader all else."""

    def __init__(
        self, workload: Workload, history: History, group: ProcessGroup, tensorboard: bool
    ) -> None:
        """Records the config, and takes the logs back to the checkpoints."""
        super().__init__(workload)
        self._history, self._directory, self._group = history, history.directory, group
        self.workdir, self._lock = self._directory.path, threading.Lock()
        self._has_work = bool(workload.owners)
        self._already_finished = {job.index for job in self._jobs if job.is_finished}
        copy = TensorBoardLog(self.workdir / "tensorboard")
        self._logs: list[RunDirectory | TensorBoardLog] = [self._directory]
        if tensorboard or copy.is_in_use():
            self._logs.append(copy)
        if group.is_leader:
            self._directory.write_config(self._config)
            for job in self._jobs:
                self._directory.artifacts.set_aside(job.progress.failed_runs)
            self._rewrite_logs()
        group.gather("written")
        if not group.is_leader:
            self._directory.wait_for_config(self._config)
        group.gather("ready")

    def restore(self, job: Job, shapes: RunState) -> RunState | None:
        """From the checkpoint of its progress."""
        checkpoints = self._directory.checkpoints(job.index)
        return checkpoints.restore(job.progress.iteration, shapes) if job.progress.rows else None

    def append(self, rows: Sequence[Row], samples: Sequence[Row]) -> None:
        """Those of the other processes reach the leader through `follow`."""
        if self._group.is_leader:
            with self._lock:
                for log in self._logs:
                    log.append_metrics(rows)
                if samples:
                    self._directory.append_samples(samples)

    def save(
        self,
        job: Job,
        state: RunState,
        policies: Mapping[int, Policy],
        snapshots: Mapping[int, Any],
    ) -> None:
        """Adds a checkpoint. If that fails, all files stay as they were at the one before.

        A job that an earlier command finished only gets back the artifacts that it has lost.
        """
        artifacts, progress = self._directory.artifacts, job.progress
        has_trained, recorded = job.index not in self._already_finished, progress.policy_checksums
        with artifacts.replacing(progress, policies, snapshots):
            # Another version of jaxrl may rebuild a policy with other bytes.
            if has_trained or progress.policy_checksums != recorded:
                last_whole = self._saved[job.index].iteration
                self._directory.checkpoints(job.index).save(state, progress, last_whole)
        artifacts.set_aside(progress.failed_runs)
        steps = progress.iteration * job.steps_per_iteration
        for run, policy in policies.items() if job.is_finished else ():
            if has_trained or self._history.lacks_model(progress, run):
                origin = {"run": run, "step": steps, "iteration": progress.iteration}
                artifacts.export_model(run, policy, origin)
        self._saved[job.index] = summarize_job(job)
        self._write_summary()

    def follow(self, job: Job, iteration: int, rows: int) -> bool:
        """A network disk may not show that checkpoint yet."""
        known = job.progress
        if (known.iteration, len(known.rows)) >= (iteration, rows):
            return True
        saved = self._directory.checkpoints(job.index).progress_at(iteration)
        if saved is None or len(saved.rows) < rows:
            return False
        job.progress = saved
        self.append(saved.rows[len(known.rows) :], saved.samples[len(known.samples) :])
        self._saved[job.index] = summarize_job(job)
        self._write_summary()
        return True

    def finish(self) -> Result:
        """Jobs log side by side, so only this gives the logs an order that repeats."""
        if self._group.is_leader and self._has_work:
            self._rewrite_logs()
        self._group.gather("finished")
        return super().finish()

    def _rewrite_logs(self) -> None:
        for log in self._logs:
            log.write_metrics(self._rows())
        self._directory.write_samples(self._samples())
        self._write_summary()

    def _write_summary(self) -> None:
        if self._group.is_leader:
            with self._lock:
                self._directory.write_summary(**self._summary())
