"""Rounds of training through the runner's own programs, for timing."""

import time
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.core import Algorithm
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.plan.sweep import Sweep
from jaxrl.runner.run.batch_trainer import BatchTrainer
from jaxrl.storage.progress import Progress

Job = Callable[[int], Any]
"""Does its work so many times, and returns when that is done."""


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


def repeating(call: Callable[..., Any], *arguments: Any) -> Job:
    """The job that waits for the result of each call."""

    def repeat(count: int) -> None:
        for _ in range(count):
            jax.block_until_ready(call(*arguments))

    return repeat


def seconds_of(job: Job, count: int = 1) -> float:
    """What so many repetitions take."""
    began = time.perf_counter()
    job(count)
    return time.perf_counter() - began


def time_in_turns(
    jobs: dict[str, Job], rounds: int, round_seconds: float
) -> dict[str, list[float]]:
    """The seconds that one repetition of each job took, in each round."""
    counts = [
        2 * max(1, round(round_seconds / min(seconds_of(job, 2) for _ in range(3))))
        for job in jobs.values()  # Even, because some actors train at every other update.
    ]
    return dict(zip(jobs, time_counts_in_turns([*jobs.values()], counts, rounds), strict=True))


def time_counts_in_turns(jobs: list[Job], counts: list[int], rounds: int) -> list[list[float]]:
    """The same, with so many repetitions of each job in a round."""
    turns = list(zip(jobs, counts, strict=True))
    timed = [[seconds_of(job, count) / count for job, count in turns] for _ in range(rounds)]
    return [list(seconds) for seconds in zip(*timed, strict=True)]
