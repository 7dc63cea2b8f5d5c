"""The host loop: train a chunk, log, save. It is the same for every algorithm."""

import contextlib
import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

from jaxrl.core import hardware, warning_log
from jaxrl.runner.compile.host_program import HostProgram
from jaxrl.runner.compile.program import Program
from jaxrl.runner.compile.workload import Job, Workload
from jaxrl.runner.console import Console
from jaxrl.runner.interrupts import deferred_interrupts
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.runner.run.batch_trainer import BatchTrainer
from jaxrl.runner.run.clock import SharedClock
from jaxrl.runner.run.workers import WorkerPool
from jaxrl.runner.store.run_store import RunStore

_MAX_SHARE_OF_TIME_SAVING = 0.05
_MAX_SECONDS_UNSAVED = 300.0


class Loop:
    """Trains this process's batches, and follows those of the others through their checkpoints."""

    def __init__(
        self,
        workload: Workload,
        store: RunStore,
        group: ProcessGroup,
        console: Console,
        began: float,
        warnings: warning_log.Warnings,
    ) -> None:
        self._workload, self._store, self._group, self._console = workload, store, group, console
        self._began, self._warnings, self._stop = began, warnings, threading.Event()
        self._clock = SharedClock(len(set(workload.owners.values())) or 1)
        self._lock, self._saved = threading.Lock(), dict[int, tuple[int, int]]()
        self._saving, self._save_seconds, self._may_save = threading.Lock(), 0.0, True

    def run(self) -> None:
        """Returns once the jobs of all processes are finished."""
        jobs, owners, group = self._workload.jobs, self._workload.owners, self._group
        if not owners:
            self._console.announce("This sweep is already finished.")
            return
        done = sum(job.total_steps(job.progress.iteration) for job in jobs)
        if done:
            self._console.announce(f"Continuing from {done:,} steps, counting all runs.")
        self._console.start(done, sum(job.total_steps(job.schedule.iterations) for job in jobs))
        if not (first := jobs[min(owners)]).is_finished:  # Start-up was mostly compilation.
            first.progress.compile_seconds += time.perf_counter() - self._began
        own = [jobs[index] for index, owner in owners.items() if owner == group.index]
        workers = self._workload.capacity.workers
        with contextlib.closing(self._console):
            if len(workers) > 1 and len(own) > 1 and all(job.batch.is_compiled for job in own):
                self._run_side_by_side(own, workers[0])
            else:
                for job in own:
                    group.raise_any_failure()
                    self._run_job(job, self._clock(), job.batch.program(workers[0]))
            group.raise_any_failure()
            group.gather("trained", meanwhile=self._follow_others)
            group.wait_until(self._follow_others)

    def _run_side_by_side(self, jobs: Sequence[Job], first_device: Any) -> None:
        """Only this thread traces, since tracing reads its settings and is not thread-safe."""
        # Until something has trained there is nothing to save, so a signal need not wait.
        started = self._clock()
        jobs[0].batch.program(first_device).wait_until_compiled()
        jobs[0].progress.compile_seconds += (self._clock() - started) * (not jobs[0].is_finished)
        with deferred_interrupts(self._stop), WorkerPool(self._workload.capacity) as pool:
            try:
                for job in jobs:
                    device = pool.wait_for_room(job.batch)
                    if self._stop.is_set():
                        break
                    started, program = self._clock(), job.batch.program(device)
                    pool.start(job.batch, functools.partial(self._run_job, job, started, program))
                pool.wait_for_all()
            except BaseException as error:
                self._may_save = not isinstance(error, KeyboardInterrupt)  # It is the second.
                self._stop.set()
                raise

    def _run_job(self, job: Job, started: float, program: Program | HostProgram) -> None:
        batch, progress, clock = job.batch, job.progress, self._clock
        with clock.training(), hardware.sharing_cores(), warning_log.collecting() as heard:
            program.wait_until_compiled()
            compiled = clock()
            saved, steps = self._store.restore(job, program.shapes), batch.steps_per_iteration
            trainer = BatchTrainer(batch, program, progress, saved, steps, clock)
            if job.is_finished:  # It has only lost some of its files.
                self._store.save(job, trainer.run_state, trainer.policies(), trainer.snapshots())
                return
            progress.compile_seconds += compiled - started
            origin = compiled - progress.training_seconds - progress.other_seconds
            try:
                self._train(job, trainer, origin, heard)
            finally:
                if not batch.is_compiled:
                    batch.algorithm.release(batch.problem.problem)

    def _train(
        self, job: Job, trainer: BatchTrainer, origin: float, heard: warning_log.Warnings
    ) -> None:
        """Until the job ends or is stopped. Without a break it would have begun at `origin`."""
        saved_at = time.perf_counter()
        with deferred_interrupts(self._stop):
            if not job.progress.rows:
                self._log(job, trainer)
            while True:
                logged = self._advance(job, trainer)
                if not self._stop.is_set() and self._group.has_failed():
                    self._stop.set()
                stopping = job.is_finished or self._stop.is_set()
                if stopping or self._is_time_to_save(logged, time.perf_counter() - saved_at):
                    seconds = self._clock() - origin
                    job.progress.other_seconds = seconds - job.progress.training_seconds
                    self._note_warnings(job, heard)
                    self._save(job, trainer)
                    saved_at = time.perf_counter()
                if stopping:
                    break

    def _advance(self, job: Job, trainer: BatchTrainer) -> bool:
        """Trains one chunk; returns whether it ended at a logging point."""
        progress, period = job.progress, job.schedule.period
        start = progress.iteration
        logging_point = min((start // period + 1) * period, job.schedule.iterations)
        trainer.advance(logging_point)
        if progress.first_update_seconds is None:
            progress.first_update_seconds = time.perf_counter() - self._began
        self._console.advance(job.total_steps(progress.iteration - start))
        if progress.iteration < logging_point:
            return False
        self._log(job, trainer)
        return True

    def _log(self, job: Job, trainer: BatchTrainer) -> None:
        evaluates = job.schedule.evaluates_at(job.progress.iteration)
        is_last = job.progress.iteration == job.schedule.iterations
        rows = trainer.log(is_last=is_last, evaluates=evaluates)
        samples = trainer.samples() if evaluates else []
        job.progress.samples += samples
        self._store.append(rows, samples)
        shown = job.batch.algorithm.score_metric if evaluates else "train/return"
        self._console.show(rows, shown, diverged=len(job.progress.failures))

    def _note_warnings(self, job: Job, heard: warning_log.Warnings) -> None:
        """What a run that is stepped from Python logs is its own. The rest is the sweep's."""
        shared = job.progress.sweep_warnings
        shared |= self._warnings.copy() | shared
        for topic, text in heard.items():
            if job.batch.is_compiled:
                shared.setdefault(topic, text)
            elif topic not in shared:
                job.progress.warn(job.batch.specs[0].run, topic, text)

    def _is_time_to_save(self, logged: bool, unsaved: float) -> bool:
        # Saving holds Python's lock, which the other batches need too.
        is_cheap = self._save_seconds * self._clock.batches <= _MAX_SHARE_OF_TIME_SAVING * unsaved
        has_directory = self._store.directory is not None
        return has_directory and is_cheap and (logged or unsaved >= _MAX_SECONDS_UNSAVED)

    def _save(self, job: Job, trainer: BatchTrainer) -> None:
        with self._saving:
            if not self._may_save:
                return
            began = time.perf_counter()
            self._store.save(job, trainer.run_state, trainer.policies(), trainer.snapshots())
            self._save_seconds = time.perf_counter() - began
        with self._lock:
            self._saved[job.index] = job.progress.iteration, len(job.progress.rows)
            self._group.post("saved", list(self._saved.items()))
        self._follow_others()

    def _follow_others(self) -> bool:
        """Takes in what other processes have saved. Returns whether all of it could be read."""
        is_current = True
        with self._lock:
            for process, saved in self._group.read("saved").items():
                for index, (iteration, rows) in saved if process != self._group.index else ():
                    job = self._workload.jobs[index]
                    before = job.progress.iteration
                    is_current &= self._store.follow(job, iteration, rows)
                    self._console.advance(job.total_steps(job.progress.iteration - before))
        return is_current
