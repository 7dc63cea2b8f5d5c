"""A batch, how far it must go and how far it is."""

import dataclasses
from typing import Self

from jaxrl.core.errors import ConfigError
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.plan.budget import LogSchedule
from jaxrl.runner.plan.planning import Plan
from jaxrl.storage.progress import Progress


@dataclasses.dataclass(kw_only=True)
class Job:
    """The work of one worker at a time."""

    index: int
    batch: Batch
    steps_per_iteration: int
    """Of one run."""
    schedule: LogSchedule
    score_metric: str
    budget_warnings: dict[int, str | None]
    """By run."""
    progress: Progress

    @classmethod
    def create(cls, index: int, batch: Batch, plan: Plan) -> Self:
        """At the batch's checkpoint, if it has one. Refuses a budget that it has exceeded."""
        algorithm, problem, history = batch.specs[0].algorithm, batch.problem.problem, plan.history
        steps, schedule = algorithm.steps_on(problem), plan.budget.schedule(algorithm, problem)
        seeds = {spec.run: spec.seed for spec in batch.specs}
        progress = history.progress(index, seeds) if history else Progress()
        # The summary is ahead if the last checkpoint is damaged, and its results must not be lost.
        reported = filter(None, map(history.reported.get, seeds)) if history else ()
        done = max([progress.iteration, *(run.steps // steps for run in reported)])
        if done > schedule.iterations:
            raise ConfigError(
                f"Run {batch.specs[0].run} has already taken {done * steps:,} steps ({done:,} "
                "iterations), more than this budget. Raise the budget, or use another workdir."
            )
        warnings = {x.run: x.algorithm.budget_warning(schedule.iterations) for x in batch.specs}
        return cls(
            index=index,
            batch=batch,
            steps_per_iteration=steps,
            schedule=schedule,
            score_metric=algorithm.score_metric,
            budget_warnings=warnings,
            progress=progress,
        )

    @property
    def is_finished(self) -> bool:
        """Whether nothing is left to train or to log."""
        return self.progress.is_finished(self.schedule.iterations, len(self.batch.specs))

    def total_steps(self, iterations: int) -> int:
        """The steps of so many iterations, for all the batch's runs together."""
        return iterations * self.steps_per_iteration * len(self.batch.specs)
