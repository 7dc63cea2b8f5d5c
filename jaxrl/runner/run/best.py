"""Keeps each run's best policy. Logged scores choose it, and other episodes score it."""

import math
from collections.abc import Sequence

from jaxrl.core.metrics import to_numbers
from jaxrl.core.problem import StaticProblem
from jaxrl.runner.compile.workload import Job
from jaxrl.runner.plan.monitoring import unseen_problem
from jaxrl.runner.run.batch_trainer import BatchTrainer, faulty_names
from jaxrl.storage.outcomes import Outcome, on_host


class BestKeeper:
    """Of equal scores it keeps the first."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        variants = {job.batch.specs[0].program_key: job.batch.specs[0] for job in jobs}
        self._unseen = {
            key: StaticProblem(problem)
            for key, spec in variants.items()
            if (problem := unseen_problem(spec)) is not spec.problem.problem
        }

    def update(self, trainer: BatchTrainer) -> None:
        """Call it at each logging point that has an evaluation."""
        batch, progress, improved = trainer.batch, trainer.progress, _improved(trainer)
        unseen = self._unseen.get(batch.specs[0].program_key)
        for index, policy in trainer.policies(improved).items():
            run = batch.specs[index].run
            scores, snapshots = trainer.fresh_evaluation(index, unseen)
            numbers = {name: x for name, x in to_numbers(scores).items() if math.isfinite(x)}
            if faulty_names(scores):  # As at the end of a run, that is no score.
                numbers.pop(batch.algorithm.score_metric, None)
            trainer.kept.best[run] = on_host(Outcome(policy=policy, snapshots=snapshots))
            progress.best[str(run)] = {
                "iteration": progress.iteration,
                "logged": improved[index],
                "scores": numbers,
            }


def _improved(trainer: BatchTrainer) -> dict[int, float]:
    """The scores that are their runs' best yet, by the runs' places in the batch."""
    algorithm, progress, improved = trainer.batch.algorithm, trainer.progress, {}
    metric, sign = algorithm.score_metric, -1 if algorithm.minimizes_score else 1
    for index, spec in trainer.alive():
        scores, best = trainer.scores(index), progress.best.get(str(spec.run))
        score = None if faulty_names(scores) else to_numbers(scores).get(metric)
        if metric not in scores:
            text = f"No best policy was kept, because evaluating gives no {metric}."
            progress.warn(spec.run, "keep_best", text)
        elif score is not None and (best is None or sign * score > sign * best["logged"]):
            improved[index] = score
    return improved
