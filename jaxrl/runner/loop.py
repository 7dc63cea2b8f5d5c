"""The host loop: train a chunk, log, save."""

import contextlib
import time

from jaxrl.problem import StaticProblem
from jaxrl.runner.batch_trainer import BatchTrainer
from jaxrl.runner.console import Console
from jaxrl.runner.interrupts import deferred_interrupts
from jaxrl.runner.ledger import Job, Ledger

_MAX_SHARE_OF_TIME_SAVING = 0.05
_MAX_SECONDS_UNSAVED = 300.0


class Loop:
    """Trains the batches of a sweep one after another."""

    def __init__(
        self, problem: StaticProblem, ledger: Ledger, console: Console, began: float
    ) -> None:
        self._problem, self._ledger, self._console = problem, ledger, console
        self._began = began
        self._saved_at, self._save_seconds = time.perf_counter(), 0.0

    def run(self) -> None:
        """Finishes every job."""
        jobs = self._ledger.jobs
        pending = [job for job in jobs if not job.is_finished or self._ledger.lacks_policies(job)]
        if not pending:
            self._console.announce("This sweep is already finished.")
            return
        done = sum(job.total_steps(job.progress.iteration) for job in jobs)
        if done:
            self._console.announce(f"Continuing from {done:,} steps, counting all runs.")
        self._console.start(done, sum(job.total_steps(job.iterations) for job in jobs))
        # Start-up so far was mostly compilation. The first job bears it.
        started = self._began
        with contextlib.closing(self._console):
            for job in pending:
                self._run_job(job, started)
                started = time.perf_counter()
        self._ledger.rewrite_logs()

    def _run_job(self, job: Job, started: float) -> None:
        progress = job.progress
        program = job.batch.program(self._problem)
        compiled = time.perf_counter()
        carry = self._ledger.restore(job, program.carry)
        trainer = BatchTrainer(job.batch, program, progress, carry, job.steps_per_iteration)
        if job.is_finished:
            self._ledger.export(job, trainer)
            return
        progress.compile_seconds += compiled - started
        earlier_seconds = progress.training_seconds + progress.other_seconds
        with deferred_interrupts() as interrupted:
            if not progress.rows:
                self._log(job, trainer)
            while True:
                logged = self._advance(job, trainer)
                stopping = job.is_finished or interrupted.is_set()
                if stopping or self._is_time_to_save(logged):
                    seconds = earlier_seconds + time.perf_counter() - compiled
                    progress.other_seconds = seconds - progress.training_seconds
                    self._save(job, trainer)
                if stopping:
                    break

    def _advance(self, job: Job, trainer: BatchTrainer) -> bool:
        """Trains one chunk; returns whether it ended at a logging point."""
        progress, period = job.progress, job.logging_period
        start = progress.iteration
        logging_point = min((start // period + 1) * period, job.iterations)
        trainer.advance(logging_point)
        if progress.first_update_seconds is None:
            progress.first_update_seconds = time.perf_counter() - self._began
        self._console.advance(job.total_steps(progress.iteration - start))
        if progress.iteration < logging_point:
            return False
        self._log(job, trainer)
        return True

    def _log(self, job: Job, trainer: BatchTrainer) -> None:
        rows = trainer.log(is_last=job.progress.iteration == job.iterations)
        samples = trainer.samples(self._problem.problem)
        job.progress.samples += samples
        self._ledger.append(rows, samples)
        self._console.show(rows, job.batch.members[0].algorithm.score_metric)

    def _is_time_to_save(self, logged: bool) -> bool:
        unsaved = time.perf_counter() - self._saved_at
        is_cheap = self._save_seconds <= _MAX_SHARE_OF_TIME_SAVING * unsaved
        has_directory = self._ledger.directory is not None
        return has_directory and is_cheap and (logged or unsaved >= _MAX_SECONDS_UNSAVED)

    def _save(self, job: Job, trainer: BatchTrainer) -> None:
        began = time.perf_counter()
        self._ledger.save(job, trainer)
        self._saved_at = time.perf_counter()
        self._save_seconds = self._saved_at - began
