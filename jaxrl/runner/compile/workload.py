"""From a `Plan` to a `Workload`."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from jaxrl.core import ConfigError, lockstep
from jaxrl.core.files import format_bytes
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.capacity import Capacity
from jaxrl.runner.compile.privileged import check_policy_is_unprivileged
from jaxrl.runner.compile.program import abstract_run_state
from jaxrl.runner.console import Console
from jaxrl.runner.plan.budget import LogSchedule
from jaxrl.runner.plan.planning import Plan
from jaxrl.runner.plan.sweep import RunSpec
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.storage.progress import BatchRecord, Progress


@dataclasses.dataclass(kw_only=True)
class Job:
    """A batch, how far it must go and how far it is."""

    index: int
    batch: Batch
    schedule: LogSchedule
    progress: Progress

    @property
    def is_finished(self) -> bool:
        """Whether nothing is left to train or to log."""
        if len(self.progress.ended_runs) == len(self.batch.specs):
            return True
        last_logged = self.progress.rows[-1]["iteration"] if self.progress.rows else None
        return self.progress.iteration == last_logged == self.schedule.iterations

    def total_steps(self, iterations: int) -> int:
        """The steps of so many iterations, for all the batch's runs together."""
        return iterations * self.batch.steps_per_iteration * len(self.batch.specs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """The jobs of all processes."""

    jobs: list[Job]
    owners: dict[int, int]
    """The process of each job that has something left to do, by the job's index.

    In lockstep it is the leader, and the others assist.
    """
    capacity: Capacity
    config: dict[str, Any]
    """All of `config.json`."""


def compile_plan(plan: Plan, capacity: Capacity, group: ProcessGroup, console: Console) -> Workload:
    """The leader chooses the batches. The others compile theirs as they come to them."""
    workers = [1] if plan.spans_processes else group.gather("workers", len(capacity.workers))
    # Tracing may load weights onto the devices of all processes, which then all must do.
    chooses = group.is_leader or plan.spans_processes
    jobs = _choose_jobs(plan, capacity, sum(workers), console) if chooses else []
    records = [{"runs": [x.run for x in job.batch.specs], "width": job.batch.width} for job in jobs]
    pending = [job.index for job in jobs if group.is_leader and _is_pending(job, plan)]
    records, pending = group.broadcast("batches", [records, pending])
    if not chooses:
        jobs = [_job(i, batch, plan) for i, batch in enumerate(_batches(plan, records))]
    config = plan.config | {"batches": records}
    return Workload(jobs=jobs, owners=_deal(pending, workers), capacity=capacity, config=config)


def _choose_jobs(plan: Plan, capacity: Capacity, all_workers: int, console: Console) -> list[Job]:
    """Keeps the batches that have started, and those after them if they still fit."""
    jobs: list[Job] = []

    def add(batch: Batch) -> Job:
        jobs.append(_job(len(jobs), batch, plan))
        return jobs[-1]

    if plan.history:
        for batch in _batches(plan, plan.history.started):
            if not add(batch).is_finished:
                capacity.check_started(batch)
        unstarted = _batches(plan, plan.unstarted)
        for batch in unstarted if all(map(capacity.allows, unstarted)) else ():
            add(batch)
    placed = {spec.run for job in jobs for spec in job.batch.specs}
    rest = [spec for spec in plan.sweep.specs if spec.run not in placed]
    by_program: dict[object, list[RunSpec]] = {}
    for spec in rest:
        by_program.setdefault(spec.program_key, []).append(spec)
    for specs in by_program.values():
        state = abstract_run_state(*specs[0].program_key).state
        check_policy_is_unprivileged(specs[0].algorithm, specs[0].problem.problem, state)
        console.announce(
            f"Training state: {format_bytes(Batch(specs=specs, width=1).state_bytes())} a run, "
            f"for {len(specs)} run{'s' * (len(specs) > 1)}. Compiling..."
        )
        workers = math.ceil(len(specs) / len(rest) * all_workers)
        batches = capacity.split(specs, workers, plan.warm_start)
        own = specs[0].algorithm.describe_plan(specs[0].problem.problem)
        console.announce(own or capacity.describe(batches, all_workers))
        for batch in batches:
            add(batch)
    return jobs


def _job(index: int, batch: Batch, plan: Plan) -> Job:
    """At the batch's checkpoint, if it has one. Refuses a budget that it has exceeded."""
    schedule = plan.budget.schedule(batch.algorithm, batch.problem.problem)
    if plan.history is None:
        return Job(index=index, batch=batch, schedule=schedule, progress=Progress())
    seeds, steps = {spec.run: spec.seed for spec in batch.specs}, batch.steps_per_iteration
    # One process checks the files, so that all go back to the same checkpoint.
    found = vars(plan.history.progress(index, seeds)) if lockstep.is_leader() else None
    progress = Progress(**lockstep.from_leader(found))
    if plan.config.get("allow_no_signal"):
        progress.reopen()
    # The summary is ahead if the last checkpoint is damaged, and its results must not be lost.
    reported = (run.steps // steps for run in map(plan.history.reported.get, seeds) if run)
    if (done := max([progress.iteration, *reported])) > schedule.iterations:
        raise ConfigError(
            f"Run {batch.specs[0].run} has already taken {done * steps:,} steps ({done:,} "
            "iterations), more than this budget. Raise the budget, or use another workdir."
        )
    return Job(index=index, batch=batch, schedule=schedule, progress=progress)


def _batches(plan: Plan, records: Sequence[BatchRecord]) -> list[Batch]:
    specs = plan.sweep.specs
    return [
        Batch(specs=[specs[run] for run in x["runs"]], width=x["width"], start=plan.warm_start)
        for x in records
    ]


def _is_pending(job: Job, plan: Plan) -> bool:
    return not job.is_finished or bool(plan.history and plan.history.lacks_artifacts(job.progress))


def _deal(jobs: list[int], workers: list[int]) -> dict[int, int]:
    """The process of each job. Every process gets one before any gets a second."""
    seats = sorted((seat, process) for process, n in enumerate(workers) for seat in range(n))
    return {job: process for job, (_, process) in zip(jobs, itertools.cycle(seats))}
