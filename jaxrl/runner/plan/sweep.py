"""Expands seeds and a grid of options into runs."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax

from jaxrl.core import Algorithm, ConfigError, checked, describe, override
from jaxrl.core.behaviour.hashing import is_a_credential, without_credentials
from jaxrl.core.config import find_option, plain
from jaxrl.core.problem import TASK_PREFIX, StaticProblem, task_options, with_options
from jaxrl.core.random_streams import MAX_SEED
from jaxrl.runner.plan.budget import Budget

MAX_RUNS = 100_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSpec:
    """One seed of one configuration."""

    run: int
    seed: int
    overrides: dict[str, Any]
    algorithm: Algorithm
    problem: StaticProblem

    @property
    def program_key(self) -> tuple[Any, StaticProblem]:
        """The static options and the problem. Runs that agree in these share a program."""
        return jax.tree.structure(self.algorithm), self.problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """Every seed with every combination of options.

    Runs are numbered seed by seed, so more seeds leave the earlier numbers as they were.
    """

    seeds: list[int]
    grid: dict[str, list[Any]]
    specs: list[RunSpec]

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
        specs = [
            RunSpec(run=run, seed=seed, **one)
            for run, (seed, one) in enumerate(itertools.product(seeds, configurations))
        ]
        # Recorded as the options took them, so that 1 and 1.0 are the same sweep.
        recorded = {
            name: list({repr(label[name]): label[name] for label in labels}.values())
            for name in choices
        }
        return cls(seeds=seeds, grid=recorded, specs=specs)

    @property
    def configurations(self) -> list[RunSpec]:
        """The runs of the first seed."""
        return self.specs[: len(self.specs) // len(self.seeds)]

    def variants(self) -> list[RunSpec]:
        """One run for each program that is compiled."""
        return list({spec.program_key: spec for spec in self.configurations}.values())

    def fitted(self, budget: Budget) -> Self:
        """With every schedule fitted to a budget."""
        fits = [budget.fit(x.algorithm, x.problem.problem) for x in self.configurations]
        specs = [dataclasses.replace(x, algorithm=fits[x.run % len(fits)]) for x in self.specs]
        return dataclasses.replace(self, specs=specs)

    def refreshed(self) -> Self:
        """Apart from all that was compiled before an edit of the user's code."""
        fresh = {x.problem: StaticProblem(x.problem.problem) for x in self.variants()}
        specs = [dataclasses.replace(x, problem=fresh[x.problem]) for x in self.specs]
        return dataclasses.replace(self, specs=specs)


def _configurations(
    algorithm: Algorithm, problem: Any, choices: Mapping[str, list[Any]]
) -> Iterator[dict[str, Any]]:
    """The overrides, algorithm and problem of each combination."""
    problems: dict[str, tuple[StaticProblem, dict[str, Any]]] = {}
    hidden = without_credentials(dict(choices))
    for values in itertools.product(*choices.values()):
        changes = dict(zip(choices, map(plain, values), strict=True))
        of_task = {name: changes.pop(name) for name in choices if name.startswith(TASK_PREFIX)}
        if repr(of_task) not in problems:
            problems[repr(of_task)] = _varied(problem, of_task)
        varied, labels = problems[repr(of_task)]
        configured = override(algorithm, changes).pinned()
        labels = labels | {name: _value_of(configured, name) for name in changes}
        for name, value in zip(choices, values, strict=True):
            if is_a_credential(name, value):
                labels[name] = hidden[name][choices[name].index(value)]
        overrides = without_credentials({name: labels[name] for name in choices})
        yield {"overrides": overrides, "algorithm": configured, "problem": varied}


def _varied(problem: Any, changes: Mapping[str, Any]) -> tuple[StaticProblem, dict[str, Any]]:
    if not changes:
        return StaticProblem(problem), {}
    varied = StaticProblem(with_options(problem, task_options(changes)))
    return varied, {name: describe(value) for name, value in changes.items()}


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
    is_own = name in vars(algorithm)  # It may be a whole nested config, which is no option.
    return describe(getattr(algorithm, name) if is_own else find_option(algorithm, name).value)
