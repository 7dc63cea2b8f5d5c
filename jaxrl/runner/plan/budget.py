"""How many iterations a run trains, and at which of them it logs and is evaluated."""

import dataclasses
import math
from typing import Any

from jaxrl.core import Algorithm, ConfigError, checked, hardware, schedules
from jaxrl.core.config import plans_of

_MAX_ITERATIONS = 2**31 - 1
_MAX_STEPS = 2**62
_FEWEST_LOGGING_POINTS = 10
# An accelerator takes about as long over a step of any width, so it is steps in sequence that cost.
TRAINING_STEPS_FOR_EACH_OF_EVALUATION = 9


@dataclasses.dataclass(frozen=True, kw_only=True)
class LogSchedule:
    """A run logs at its start, after every `period` iterations, and at its end."""

    iterations: int
    period: int
    stride: int = 1
    """It is evaluated at one of so many logging points, counted back from the last."""

    def evaluates_at(self, iteration: int) -> bool:
        """Whether a logging point has an evaluation."""
        last, own = (_iterations_for(x, self.period) for x in (self.iterations, iteration))
        return (last - own) % self.stride == 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """How long each run trains, and how often it is evaluated."""

    steps: int | None
    iterations: int | None
    eval_every: int | None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.iterations is None):
            raise ConfigError("Give the budget as either steps or iterations.")
        for name, value in dataclasses.asdict(self).items():
            value = checked(name, value, int | None, minimum=1, maximum=_MAX_STEPS)
            object.__setattr__(self, name, value)

    def total_iterations(self, steps_per_iteration: int) -> int:
        """The fewest iterations that use up the budget."""
        total = self.iterations or _iterations_for(self.steps, steps_per_iteration)
        if total > _MAX_ITERATIONS:
            raise ConfigError(
                f"The budget is {total:,} iterations; the limit is {_MAX_ITERATIONS:,}."
            )
        return total

    def fit(self, algorithm: Algorithm, problem: Any) -> Algorithm:
        """With the options that follow the budget set for this one."""
        if not plans_of(algorithm):
            return algorithm
        steps = algorithm.steps_on(problem)
        total = self.total_iterations(steps)
        return schedules.fitted(algorithm, steps=self.steps or total * steps, iterations=total)

    def schedule(self, algorithm: Algorithm, problem: Any) -> LogSchedule:
        """When to log and evaluate. `eval_every` counts in the budget's own unit.

        Without it, evaluation gets at most a tenth of an accelerator's sequential steps. The last
        policy is evaluated however short the run is.
        """
        steps = algorithm.steps_on(problem)
        total = self.total_iterations(steps)
        if self.eval_every is not None:
            period = _iterations_for(self.eval_every, 1 if self.iterations else steps)
            return LogSchedule(iterations=total, period=period)
        period = _iterations_for(total, algorithm.logging_points)
        if hardware.platform() == "cpu" or not (cost := algorithm.evaluation_cost(problem)):
            return LogSchedule(iterations=total, period=period)
        affordable = max(int(total / (TRAINING_STEPS_FOR_EACH_OF_EVALUATION * cost)), 1)
        if affordable > _FEWEST_LOGGING_POINTS:
            period = max(period, _iterations_for(total, affordable - 1))
        points = _iterations_for(total, period) + 1
        return LogSchedule(iterations=total, period=period, stride=math.ceil(points / affordable))


def _iterations_for(steps: Any, steps_per_iteration: int) -> int:
    return int(-(-steps // steps_per_iteration))
