"""Rounds of training through the runner's own programs, for timing."""

from typing import Any

from jaxrl.algorithm import Algorithm
from jaxrl.problem import StaticProblem
from jaxrl.runner.batch_trainer import BatchTrainer
from jaxrl.runner.layout import Batch
from jaxrl.runner.progress import Progress
from jaxrl.runner.sweep import Sweep


class Rounds:
    """One run, which each call continues."""

    def __init__(self, algorithm: Algorithm, env: Any, seed: int = 0) -> None:
        batch = Batch(members=Sweep.create(algorithm, [seed], {}).members, width=1)
        self.program = batch.program(StaticProblem(env))
        self.trainer = BatchTrainer(batch, self.program, Progress(), None, algorithm.steps_on(env))

    def train(self, iterations: int) -> None:
        """Returns when they are done."""
        stop = self.trainer.progress.iteration + iterations
        while self.trainer.progress.iteration < stop:
            self.trainer.advance(stop)
