"""The host loop: train a chunk, log, save. It is the same for every algorithm."""

import contextlib
import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

from jaxrl.core import activity, hardware, lockstep, warning_log
from jaxrl.core.family import family_of
from jaxrl.runner.compile.host_program import HostProgram
from jaxrl.runner.compile.program import Program
from jaxrl.runner.compile.workload import Job, Workload
from jaxrl.runner.console import Console
from jaxrl.runner.interrupts import deferred_interrupts
from jaxrl.runner.plan.monitoring import Callback
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.runner.run import signal_checks
from jaxrl.runner.run.batch_trainer import BatchTrainer
from jaxrl.runner.run.best import BestKeeper
from jaxrl.runner.run.callback import CallbackCaller
from jaxrl.runner.run.clock import SharedClock
from jaxrl.runner.run.forecast import Forecast
from jaxrl.runner.run.workers import WorkerPool
from jaxrl.runner.store.run_store import RunStore
from jaxrl.storage.progress import Row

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
        callback: Callback | None = None,
    ) -> None:
        self._workload, self._store, self._group, self._console = workload, store, group, console
        self._began, self._warnings, self._stop = began, warnings, threading.Event()
        self._clock = SharedClock(len(set(workload.owners.values())) or 1)
        self._lock, self._saved = threading.Lock(), dict[int, tuple[int, int]]()
        self._saving, self._save_seconds, self._may_save = threading.Lock(), 0.0, True
        self._callback = CallbackCaller(callback, self._stop)
        own = (i for i, x in workload.owners.items() if x == group.index or lockstep.is_on())
        self._own = [workload.jobs[index] for index in own]
        self._forecast, self._advanced = Forecast(self._own), -1
        self._best = BestKeeper(self._own) if workload.config.get("keep_best") else None

    def run(self) -> None:
        """Returns once the jobs of all processes are finished."""
        jobs, owners, group = self._workload.jobs, self._workload.owners, self._group
        if not owners:
            self._console.announce("This sweep is already finished.")
            return
        done = sum(job.total_steps(job.progress.iteration) for job in jobs)
        if done:
            self._console.announce(f"Continuing from {done:,} steps, counting all runs.")
        total = sum(job.total_steps(job.schedule.iterations) - _dropped_steps(job) for job in jobs)
        self._console.start(done, total, lambda: self._forecast.seconds_left(self._clock.batches))
        if not (first := jobs[min(owners)]).is_finished:  # Start-up was mostly compilation.
            first.progress.compile_seconds += time.perf_counter() - self._began
        own, workers = self._own, self._workload.capacity.workers
        with contextlib.closing(self._console):
            if len(workers) > 1 and len(own) > 1 and all(job.batch.is_compiled for job in own):
                self._run_side_by_side(own, workers[0])
                self._raise_callback_error()
            else:
                for job in own:
                    group.raise_any_failure()
                    self._run_job(job, self._clock(), job.batch.program(workers[0]))
                    self._raise_callback_error()
            group.raise_any_failure()
            group.gather("trained", meanwhile=self._follow_others)
            group.wait_until(self._follow_others)

    def _raise_callback_error(self) -> None:
        """Every batch has been saved by now. Without a directory, only the error can carry them."""
        if (error := self._callback.error) is not None:
            if self._store.directory:
                error.add_note("Training was saved, and the same command continues it.")
            else:
                vars(error)["jaxrl_result"] = self._store.result()
                error.add_note("This error's attribute jaxrl_result has the runs so far.")
            raise error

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
            lockstep.gather()  # None begins a run alone, as when another was stopped in the last.
            compiled = clock()
            saved, steps = self._store.restore(job, program.shapes), batch.steps_per_iteration
            kept = self._store.restore_kept(job)
            trainer = BatchTrainer(batch, program, progress, saved, steps, clock, kept)
            if job.is_finished:  # It has only lost some of its files.
                self._store.save(job, trainer.run_state, trainer.outcomes())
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
                self._show(job, self._log(job, trainer), steps=0)
            while True:
                logged = job.is_finished or self._advance(job, trainer)
                if not self._stop.is_set() and self._group.has_failed():
                    self._stop.set()
                stopping = job.is_finished or self._stop.is_set()
                saving = self._is_time_to_save(logged, time.perf_counter() - saved_at)
                wishes = lockstep.gather([stopping, saving])
                stopping, saving = any(stops for stops, _ in wishes), wishes[0][1]
                if stopping or saving:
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
        is_first, self._advanced = job.index != self._advanced, job.index
        with _shown(job, "The first iteration") if is_first else contextlib.nullcontext():
            trainer.advance(min(logging_point, signal_checks.next_check(trainer) or logging_point))
        if progress.first_update_seconds is None:
            progress.first_update_seconds = time.perf_counter() - self._began
        rows = self._log(job, trainer) if progress.iteration == logging_point else []
        rows += self._stop_without_signal(job, trainer, rows)
        self._forecast.note(job)
        self._show(job, rows, job.total_steps(progress.iteration - start))
        return bool(rows)

    def _log(self, job: Job, trainer: BatchTrainer) -> list[Row]:
        evaluates = job.schedule.evaluates_at(job.progress.iteration)
        is_last = job.progress.iteration == job.schedule.iterations
        with _shown(job, "Evaluating"):
            rows = trainer.log(is_last=is_last, evaluates=evaluates)
        samples = trainer.samples() if evaluates else []
        job.progress.samples += samples
        self._store.append(rows, samples)
        if evaluates and self._best:
            self._best.update(trainer)
        if (stopping := self._callback.runs_to_stop(rows, job.batch.specs)) and not is_last:
            trainer.stop([row for row in rows if row["run"] in stopping])
            for row in (x for x in rows if str(x["run"]) in job.progress.stops):
                self._console.announce(f"Run {row['run']} was stopped at step {row['step']:,}.")
        return rows

    def _stop_without_signal(self, job: Job, trainer: BatchTrainer, logged: list[Row]) -> list[Row]:
        """Returns the last rows of those runs, unless they have just been `logged`."""
        is_last = job.progress.iteration == job.schedule.iterations
        is_allowed = "allow_no_signal" in self._workload.config
        if not (reasons := signal_checks.runs_to_stop(trainer, is_last, is_allowed)):
            return []
        rows: list[Row] = []
        if not logged:
            places = [index for index, spec in trainer.alive() if spec.run in reasons]
            with _shown(job, "Evaluating"):
                rows = trainer.log(is_last=False, evaluates=True, only=places)
            samples = [sample for sample in trainer.samples() if sample["run"] in reasons]
            job.progress.samples += samples
            self._store.append(rows, samples)
            self._callback.runs_to_stop(rows, job.batch.specs)
        trainer.stop([row for row in logged or rows if row["run"] in reasons], reasons)
        for run, reason in reasons.items():
            self._console.announce(f"Run {run} has no signal, and is stopped. {reason}")
        return rows

    def _show(self, job: Job, rows: Sequence[Row], steps: int) -> None:
        self._console.advance(steps, dropped=_dropped_steps(job))
        if rows:
            evaluates = job.schedule.evaluates_at(job.progress.iteration)
            metric = job.batch.algorithm.score_metric if evaluates else "train/return"
            logged = {name for row in rows for name in row}
            beside = family_of(self._workload.config["env"]).companion(metric, logged)
            self._console.show(rows, job.batch.specs, metric, job.progress.failed_runs, beside)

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
            self._store.save(job, trainer.run_state, trainer.outcomes())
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
                    before, dropped = job.progress.iteration, _dropped_steps(job)
                    is_current &= self._store.follow(job, iteration, rows)
                    steps = job.total_steps(job.progress.iteration - before)
                    self._console.advance(steps, dropped=_dropped_steps(job) - dropped)
        return is_current


def _shown(job: Job, label: str) -> contextlib.AbstractContextManager[Any]:
    """A run that is stepped from Python compiles its parts as it comes to them."""
    return contextlib.nullcontext() if job.batch.is_compiled else activity.working(label)


def _dropped_steps(job: Job) -> int:
    """Those of its budget that a job will not take, because all its runs have ended."""
    left = job.schedule.iterations - job.progress.iteration
    return job.total_steps(left) if job.is_finished else 0
