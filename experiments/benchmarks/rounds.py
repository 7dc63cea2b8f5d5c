"""Rounds of training through the runner's own programs, for timing."""

import time
from collections.abc import Callable
from typing import Any

from jaxrl.core.algorithm import Algorithm
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.plan.sweep import Sweep
from jaxrl.runner.run.batch_trainer import BatchTrainer
from jaxrl.storage.progress import Progress


class Rounds:
    """One run, which each call continues."""

    def __init__(self, algorithm: Algorithm, env: Any, seed: int = 0) -> None:
        batch = Batch(specs=Sweep.create(algorithm, env, [seed], {}).specs, width=1)
        self.algorithm, self.program = algorithm, batch.program()
        self.program.wait_until_compiled()
        self.trainer = BatchTrainer(batch, self.program, Progress(), None, algorithm.steps_on(env))

    def train(self, iterations: int) -> None:
        """Returns when they are done."""
        stop = self.trainer.progress.iteration + iterations
        while self.trainer.progress.iteration < stop:
            self.trainer.advance(stop)


def time_in_turns(
    jobs: dict[str, Callable[[int], Any]], rounds: int, round_seconds: float
) -> dict[str, list[float]]:
    """The seconds that one repetition of each job took, in each round."""

    def seconds_each(job: Callable[[int], Any], count: int) -> float:
        began = time.perf_counter()
        job(count)
        return (time.perf_counter() - began) / count

    counts = {
        name: 2 * max(1, round(round_seconds / min(seconds_each(job, 2) for _ in range(3)) / 2))
        for name, job in jobs.items()  # Even, because some actors train at every other update.
    }
    timed = [{name: seconds_each(jobs[name], counts[name]) for name in jobs} for _ in range(rounds)]
    return {name: [one[name] for one in timed] for name in jobs}
