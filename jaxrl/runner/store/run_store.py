"""Keeps a sweep's results, in memory and in its directory if it has one."""

import threading
from collections.abc import Sequence
from typing import Any

from jaxrl.core import describe, files, lockstep, warning_log
from jaxrl.runner.compile.program import RunState
from jaxrl.runner.compile.workload import Job, Workload
from jaxrl.runner.plan.sweep import RunSpec
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.runner.result import Result
from jaxrl.runner.store.summary import summarize_job, summarize_timing
from jaxrl.storage.dashboard import Dashboard
from jaxrl.storage.history import History
from jaxrl.storage.outcomes import Outcomes
from jaxrl.storage.progress import Row
from jaxrl.storage.tensorboard import TensorBoardLog
from jaxrl.storage.weights_and_biases import WandbLog


class RunStore:
    """Each process writes its own jobs' checkpoints and artifacts, and the leader all else.

    In lockstep every job is the leader's, and the others only add their shards to its checkpoints.
    """

    def __init__(
        self,
        workload: Workload,
        history: History | None,
        group: ProcessGroup,
        tensorboard: bool,
        wandb: str | None = None,
    ) -> None:
        """Records the config, and takes the logs back to the checkpoints."""
        self._workload, self._jobs, self._history = workload, workload.jobs, history
        self._group, self._lock = group, threading.Lock()
        self._saved = [summarize_job(job) for job in self._jobs]
        self._already_finished = {job.index for job in self._jobs if job.is_finished}
        problems = dict.fromkeys(job.batch.problem for job in self._jobs)
        self._task_warnings = [warning_log.of(x.problem) for x in problems]
        self._outcomes = Outcomes()
        self._learned: dict[int, Any] = {}
        self.directory = history.directory if history else None
        self._logs = self.directory if group.is_leader else None
        self._dashboards: list[Dashboard] = []
        if self._logs:
            copy = TensorBoardLog(self._logs.path / "tensorboard")
            if tensorboard or copy.is_in_use():
                self._dashboards.append(copy)
            self._logs.write_config(workload.config)
            for job in self._jobs:
                self._logs.artifacts.set_aside(job.progress.failed_runs)
        if wandb and group.is_leader:
            configs = {
                spec.run: _config_of(spec, workload.config.get("init_from"))
                for job in self._jobs
                for spec in job.batch.specs
            }
            path = self._logs.path if self._logs else None
            fresh = not (history and history.config)
            self._dashboards.append(WandbLog(wandb, configs, path, fresh))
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

    def restore_kept(self, job: Job) -> Outcomes:
        """What that state does not hold: the policies of stopped runs, and the best ones."""
        if self.directory is None or not (job.progress.stops or job.progress.best):
            return Outcomes()
        if not lockstep.is_leader():  # It writes no policies.
            return Outcomes()
        kept = self.directory.checkpoints(job.index).restore_kept(job.progress.iteration)
        # A run that had no signal may have been reopened since.
        return kept.replace(last={run: kept.last[run] for run in map(int, job.progress.stops)})

    def append(self, rows: Sequence[Row], samples: Sequence[Row]) -> None:
        """Logs new rows. Those of the other processes reach the leader through `follow`."""
        with self._lock:
            if self._logs:
                self._logs.append_metrics(rows)
            if self._logs and samples:
                self._logs.append_samples(samples)
            for dashboard in self._dashboards:
                dashboard.append_metrics(rows)

    def save(self, job: Job, state: RunState, outcomes: Outcomes) -> None:
        """Adds a checkpoint. If that fails, all files stay as they were at the one before.

        A job that an earlier command finished only gets back the artifacts that it has lost.
        """
        if lockstep.is_leader():
            self._keep(job, state, outcomes)
        elif self.directory and lockstep.from_leader(None):
            self.directory.checkpoints(job.index).assist(state)
        if lockstep.is_on():  # Only the leader has the checksums, and the rewards' warnings.
            vars(job.progress).update(lockstep.from_leader(vars(job.progress)))
        self._saved[job.index] = summarize_job(job)
        self._write_summary()

    def _keep(self, job: Job, state: RunState, outcomes: Outcomes) -> None:
        stopped = {run: outcomes.last[run] for run in map(int, job.progress.stops)}
        if self._history is None:
            self._outcomes.last.update(outcomes.last)
            self._outcomes.best.update(outcomes.best)
            self._learned |= job.batch.learned(state) | {k: x.learned for k, x in stopped.items()}
        else:
            directory, progress = self._history.directory, job.progress
            has_trained = job.index not in self._already_finished
            recorded = progress.policy_checksums, progress.best_checksums
            kept = outcomes.replace(last=stopped) if stopped or outcomes.best else None
            with directory.artifacts.replacing(progress, outcomes):
                # Another version of jaxrl may rebuild a policy with other bytes.
                differs = (progress.policy_checksums, progress.best_checksums) != recorded
                if lockstep.from_leader(has_trained or differs):
                    last_whole = self._saved[job.index].iteration
                    directory.checkpoints(job.index).save(state, progress, last_whole, kept)
            directory.artifacts.set_aside(progress.failed_runs)
            if job.is_finished:
                _export_models(self._history, job, outcomes, has_trained=has_trained)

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
        return self.result()

    def close(self) -> None:
        """Ends the dashboards' runs that are still open, as after Ctrl-C."""
        with self._lock:
            for dashboard in self._dashboards:
                dashboard.close()

    def result(self) -> Result:
        """As of each job's last save."""
        summary = self._summary()
        return Result(
            config={"format_version": files.FORMAT_VERSION, **self._workload.config},
            metrics=self._rows(),
            samples=self._samples(),
            workdir=self.directory.path if self.directory else None,
            _manifest=summary.pop("manifest"),
            _outcomes=self._outcomes,
            _learned=self._learned,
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
        if self._logs:
            self._logs.write_metrics(self._rows())
            self._logs.write_samples(self._samples())
        for dashboard in self._dashboards:
            dashboard.write_metrics(self._rows())
        self._write_summary()

    def _write_summary(self) -> None:
        if self._logs or self._dashboards:
            with self._lock:
                summary = self._summary()
                if self._logs:
                    self._logs.write_summary(**summary)
                for dashboard in self._dashboards:
                    dashboard.note_runs(summary["runs"])


def _export_models(history: History, job: Job, outcomes: Outcomes, *, has_trained: bool) -> None:
    """A run that diverged has no last policy, but it may have a best one."""
    artifacts, progress = history.directory.artifacts, job.progress

    def origin(run: int, iteration: int) -> dict[str, int]:
        step = iteration * job.batch.steps_per_iteration
        return {"run": run, "step": step, "iteration": iteration}

    for run, best in outcomes.best.items():
        if artifacts.lacks_best_model(progress, run):
            iteration = progress.best[str(run)]["iteration"]
            artifacts.export_model(run, best.policy, origin(run, iteration), best=True)
    for run, last in outcomes.last.items():
        if has_trained or history.lacks_model(progress, run):
            artifacts.export_model(run, last.policy, origin(run, progress.iteration_of(run)))


def _config_of(spec: RunSpec, start: dict[str, Any] | None) -> dict[str, Any]:
    """Of a fine-tuned run's `start`, it has what all seeds share."""
    config = {
        "algorithm": {"name": spec.algorithm.label, **describe(spec.algorithm)},
        "env": spec.problem.problem.describe(),
        "overrides": spec.overrides,
        "seed": spec.seed,
    }
    if start:
        first = next(iter(start["seeds"].values()))["sha256"]
        shared = {name: start[name] for name in ("kind", "runs", "critic_warmup_steps")}
        config["init_from"] = {"source": start["source"] or first, **shared}
    return config
