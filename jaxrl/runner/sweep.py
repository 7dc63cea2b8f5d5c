"""Expands seeds and a grid of options into runs, and a budget into iterations."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax

from jaxrl.core import hardware, schedules
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import checked, describe, find_option, override, plain, plans_of
from jaxrl.core.errors import ConfigError
from jaxrl.core.problem import TASK_PREFIX, StaticProblem, with_options
from jaxrl.core.random_streams import MAX_SEED

MAX_RUNS = 100_000
_MAX_ITERATIONS = 2**31 - 1
_MAX_STEPS = 2**62
_DEFAULT_LOGGING_POINTS = 20
_FEWEST_LOGGING_POINTS = 10
# An accelerator takes about as long over a step of any width, so it is steps in sequence that cost.
TRAINING_STEPS_FOR_EACH_OF_EVALUATION = 9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Member:
    """One seed of one configuration."""

    run: int
    seed: int
    overrides: dict[str, Any]
    algorithm: Algorithm
    problem: StaticProblem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """Every seed with every combination of options.

    Runs are numbered seed by seed, so more seeds leave the earlier numbers as they were.
    """

    seeds: list[int]
    grid: dict[str, list[Any]]
    members: list[Member]

    @classmethod
    def create(
        cls,
        algorithm: Algorithm,
        problem: Any,
        seeds: Iterable[int],
        grid: Mapping[str, Iterable[Any]],
    ) -> Self:
        """Validates every combination."""
        seeds = [
            checked("seed", seed, int, minimum=0, maximum=MAX_SEED)
            for seed in _as_list("seeds", seeds, "range(8)")
        ]
        _refuse_repeats("seeds", seeds)
        choices = {
            name: _as_list(f"sweep of {name}", grid[name], "[a, b]") for name in sorted(grid)
        }
        if (size := len(seeds) * math.prod(map(len, choices.values()))) > MAX_RUNS:
            raise ConfigError(f"This sweep has {size:,} runs, and the limit is {MAX_RUNS:,}.")
        configurations = list(_configurations(algorithm, problem, choices))
        labels = [one["overrides"] for one in configurations]
        _refuse_repeats("sweep", labels)
        members = [
            Member(run=run, seed=seed, **one)
            for run, (seed, one) in enumerate(itertools.product(seeds, configurations))
        ]
        # Recorded as the options took them, so that 1 and 1.0 are the same sweep.
        recorded = {
            name: list({repr(label[name]): label[name] for label in labels}.values())
            for name in choices
        }
        return cls(seeds=seeds, grid=recorded, members=members)

    def variants(self) -> list[Member]:
        """One run for each program that is compiled."""
        first = self.members[: len(self.members) // len(self.seeds)]
        return list({(jax.tree.structure(x.algorithm), x.problem): x for x in first}.values())

    def fitted(self, budget: "Budget") -> Self:
        """With every schedule fitted to a budget."""
        first = self.members[: len(self.members) // len(self.seeds)]
        fits = itertools.cycle([budget.fit(x.algorithm, x.problem.problem) for x in first])
        members = [dataclasses.replace(x, algorithm=next(fits)) for x in self.members]
        return dataclasses.replace(self, members=members)

    def refreshed(self) -> Self:
        """Apart from all that was compiled before an edit of the user's code."""
        fresh = {x.problem: StaticProblem(x.problem.problem) for x in self.variants()}
        members = [dataclasses.replace(x, problem=fresh[x.problem]) for x in self.members]
        return dataclasses.replace(self, members=members)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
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

    def schedule(self, algorithm: Algorithm, problem: Any) -> Schedule:
        """When to log and evaluate. `eval_every` counts in the budget's own unit.

        Without it, evaluation gets at most a tenth of an accelerator's sequential steps. The last
        policy is evaluated however short the run is.
        """
        steps = algorithm.steps_on(problem)
        total = self.total_iterations(steps)
        if self.eval_every is not None:
            period = _iterations_for(self.eval_every, 1 if self.iterations else steps)
            return Schedule(iterations=total, period=period)
        period = _iterations_for(total, _DEFAULT_LOGGING_POINTS)
        if hardware.platform() == "cpu" or not (cost := algorithm.evaluation_cost(problem)):
            return Schedule(iterations=total, period=period)
        affordable = max(int(total / (TRAINING_STEPS_FOR_EACH_OF_EVALUATION * cost)), 1)
        if affordable > _FEWEST_LOGGING_POINTS:
            period = max(period, _iterations_for(total, affordable - 1))
        points = _iterations_for(total, period) + 1
        return Schedule(iterations=total, period=period, stride=math.ceil(points / affordable))


def _configurations(
    algorithm: Algorithm, problem: Any, choices: Mapping[str, list[Any]]
) -> Iterator[dict[str, Any]]:
    """The overrides, algorithm and problem of each combination."""
    problems: dict[str, tuple[StaticProblem, dict[str, Any]]] = {}
    for values in itertools.product(*choices.values()):
        changes = dict(zip(choices, map(plain, values), strict=True))
        of_task = {name: changes.pop(name) for name in choices if name.startswith(TASK_PREFIX)}
        if repr(of_task) not in problems:
            problems[repr(of_task)] = _varied(problem, of_task)
        varied, labels = problems[repr(of_task)]
        configured = override(algorithm, changes).pinned()
        labels = labels | {name: _value_of(configured, name) for name in changes}
        overrides = {name: labels[name] for name in choices}
        yield {"overrides": overrides, "algorithm": configured, "problem": varied}


def _varied(problem: Any, changes: Mapping[str, Any]) -> tuple[StaticProblem, dict[str, Any]]:
    if not changes:
        return StaticProblem(problem), {}
    options = {name.removeprefix(TASK_PREFIX): value for name, value in changes.items()}
    varied = StaticProblem(with_options(problem, options))
    return varied, {name: describe(value) for name, value in changes.items()}


def _iterations_for(steps: Any, steps_per_iteration: int) -> int:
    return int(-(-steps // steps_per_iteration))


def _as_list(what: str, values: Any, example: str) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise ConfigError(f"The {what} must be a sequence, such as {example}, not {values!r}.")
    listed = list(itertools.islice(values, MAX_RUNS + 1))
    if not 0 < len(listed) <= MAX_RUNS:
        raise ConfigError(f"The {what} must have between 1 and {MAX_RUNS:,} values.")
    return listed


def _refuse_repeats(what: str, values: list[Any]) -> None:
    value, count = collections.Counter(map(repr, values)).most_common(1)[0]
    if count > 1:
        raise ConfigError(
            f"{value} appears {count} times in the {what}; those runs would be equal."
        )


def _value_of(algorithm: Algorithm, name: str) -> Any:
    value: Any = algorithm
    path = name if name in vars(algorithm) else find_option(algorithm, name).name
    for part in path.split("."):
        value = getattr(value, part)
    return describe(value)
