"""From a `Plan` to a `Workload`."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.capacity import Capacity
from jaxrl.runner.compile.job import Job
from jaxrl.runner.compile.splitting import split
from jaxrl.runner.console import Console
from jaxrl.runner.plan.planning import Plan
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.storage.progress import BatchRecord


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """The jobs of all processes."""

    jobs: list[Job]
    owners: dict[int, int]
    """The process of each job that has something left to do, by the job's index."""
    capacity: Capacity
    config: dict[str, Any]
    """All of `config.json`."""


def compile_plan(plan: Plan, capacity: Capacity, group: ProcessGroup, console: Console) -> Workload:
    """The leader chooses the batches. The others compile theirs as they come to them."""
    workers = group.gather("workers", len(capacity.workers))
    jobs = _choose_jobs(plan, capacity, sum(workers), console) if group.is_leader else []
    records = [{"runs": [x.run for x in job.batch.specs], "width": job.batch.width} for job in jobs]
    pending = [job.index for job in jobs if _is_pending(job, plan)]
    records, pending = group.broadcast("batches", [records, pending])
    if not group.is_leader:
        jobs = [Job.create(i, batch, plan) for i, batch in enumerate(_batches(plan, records))]
    config = plan.config | {"batches": records}
    return Workload(jobs=jobs, owners=_deal(pending, workers), capacity=capacity, config=config)


def _choose_jobs(plan: Plan, capacity: Capacity, all_workers: int, console: Console) -> list[Job]:
    """Keeps the batches that have started, and those after them if they still fit."""
    jobs: list[Job] = []

    def add(batch: Batch) -> Job:
        jobs.append(Job.create(len(jobs), batch, plan))
        return jobs[-1]

    if plan.history:
        for batch in _batches(plan, plan.history.started):
            if not add(batch).is_finished:
                capacity.check_started(batch)
        unstarted = _batches(plan, plan.history.unstarted(plan.sweep.seeds))
        for batch in unstarted if all(map(capacity.allows, unstarted)) else ():
            add(batch)
    placed = {spec.run for job in jobs for spec in job.batch.specs}
    rest = [spec for spec in plan.sweep.specs if spec.run not in placed]
    for batch in split(rest, capacity, all_workers, console):
        add(batch)
    return jobs


def _batches(plan: Plan, records: Sequence[BatchRecord]) -> list[Batch]:
    specs = plan.sweep.specs
    return [Batch(specs=[specs[run] for run in x["runs"]], width=x["width"]) for x in records]


def _is_pending(job: Job, plan: Plan) -> bool:
    return not job.is_finished or bool(plan.history and plan.history.lacks_artifacts(job.progress))


def _deal(jobs: list[int], workers: list[int]) -> dict[int, int]:
    """The process of each job. Every process gets one before any gets a second."""
    seats = sorted((seat, process) for process, n in enumerate(workers) for seat in range(n))
    return {job: process for job, (_, process) in zip(jobs, itertools.cycle(seats))}
