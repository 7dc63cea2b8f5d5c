"""Expands seeds, and a grid or a list of configurations, into runs."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax

from jaxrl.core import Algorithm, ConfigError, checked, describe, override
from jaxrl.core.behaviour.hashing import is_a_credential, without_credentials
from jaxrl.core.config import find_option, plain
from jaxrl.core.problem import TASK_PREFIX, StaticProblem, as_stored, task_options, with_options
from jaxrl.core.random_streams import MAX_SEED
from jaxrl.runner.plan.budget import Budget
from jaxrl.storage import numbering

MAX_RUNS = 100_000

GridOrList = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSpec:
    """One seed of one configuration."""

    run: int
    seed: int
    configuration: int
    """Its index in the list, or among the combinations of the grid."""
    overrides: dict[str, Any]
    algorithm: Algorithm
    problem: StaticProblem

    @property
    def program_key(self) -> tuple[Any, StaticProblem]:
        """The static options and the problem. Runs that agree in these share a program."""
        return jax.tree.structure(self.algorithm), self.problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sweep:
    """Every seed with every configuration. A fresh sweep's runs are numbered seed by seed."""

    seeds: list[int]
    grid: dict[str, list[Any]] | None
    """None for a list of configurations."""
    specs: list[RunSpec]

    @classmethod
    def create(
        cls, algorithm: Algorithm, problem: Any, seeds: Iterable[int], sweep: GridOrList
    ) -> Self:
        """Validates every configuration."""
        seeds = [
            checked("seed", seed, int, minimum=0, maximum=MAX_SEED)
            for seed in _as_list("seeds", seeds, "range(8)")
        ]
        _refuse_repeats("seeds", seeds)
        configurations = list(_configurations(algorithm, problem, entries(sweep, len(seeds))))
        labels = [one["overrides"] for one in configurations]
        _refuse_repeats("sweep", labels)
        specs = [
            RunSpec(run=run, seed=seed, **one)
            for run, (seed, one) in enumerate(itertools.product(seeds, configurations))
        ]
        # Recorded as the options took them, so that 1 and 1.0 are the same sweep.
        grid = _values_by_name(labels) if _is_mapping(sweep) else None
        return cls(seeds=seeds, grid=grid, specs=specs)

    @functools.cached_property
    def configurations(self) -> list[RunSpec]:
        """The first run of each, in the order of the runs."""
        firsts: dict[int, RunSpec] = {}
        for spec in self.specs:
            firsts.setdefault(spec.configuration, spec)
        return list(firsts.values())

    def describe(self) -> dict[str, Any]:
        """Its entries of `config.json`."""
        labels = [x.overrides for x in sorted(self.configurations, key=lambda x: x.configuration)]
        found = {
            "seeds": self.seeds,
            "sweep": as_stored(labels if self.grid is None else self.grid),
        }
        runs = [(spec.seed, spec.configuration) for spec in self.specs]
        return found if runs == numbering.runs(found) else found | {numbering.RUNS: runs}

    def beginning_with(self, runs: Sequence[tuple[int, int]]) -> Self:
        """Numbered so that these seeds and configurations come first, in this order."""
        places = {run: place for place, run in enumerate(runs)}
        order = sorted(self.specs, key=lambda x: places.get((x.seed, x.configuration), len(runs)))
        specs = [dataclasses.replace(spec, run=run) for run, spec in enumerate(order)]
        return dataclasses.replace(self, specs=specs)

    def variants(self) -> list[RunSpec]:
        """One run for each program that is compiled."""
        return list({spec.program_key: spec for spec in self.configurations}.values())

    def fitted(self, budget: Budget) -> Self:
        """With every schedule fitted to a budget."""
        fits = {
            x.configuration: budget.fit(x.algorithm, x.problem.problem) for x in self.configurations
        }
        specs = [dataclasses.replace(x, algorithm=fits[x.configuration]) for x in self.specs]
        return dataclasses.replace(self, specs=specs)

    def refreshed(self) -> Self:
        """Apart from all that was compiled before an edit of the user's code."""
        fresh = {x.problem: StaticProblem(x.problem.problem) for x in self.variants()}
        specs = [dataclasses.replace(x, problem=fresh[x.problem]) for x in self.specs]
        return dataclasses.replace(self, specs=specs)


def entries(sweep: GridOrList, seeds: int = 1) -> list[dict[str, Any]]:
    """The options that each configuration changes. Refuses too many runs for so many seeds."""
    if _is_mapping(sweep):
        grid = {x: _as_list(f"sweep of {x}", y, "[a, b]") for x, y in _by_name(sweep).items()}
        _check_size(seeds * math.prod(map(len, grid.values())))
        return numbering.configurations(grid)
    listed = _as_list("sweep", sweep, "[{'gamma': 0.9}, {'gamma': 0.99, 'num_envs': 64}]")
    _check_size(seeds * len(listed))
    return list(map(_by_name, listed))


def _is_mapping(value: Any) -> bool:
    """As `dict` decides it, so that a `ConfigDict` counts."""
    return hasattr(value, "keys")


def _by_name(options: Any) -> dict[str, Any]:
    if not _is_mapping(options) or not all(isinstance(x, str) for x in options):
        raise ConfigError(
            "A sweep is a dict of lists, or a list of dicts such as {'gamma': 0.9}, whose keys "
            f"name options. This one has {options!r:.100}."
        )
    return {name: options[name] for name in sorted(options)}


def _check_size(size: int) -> None:
    if size > MAX_RUNS:
        raise ConfigError(f"This sweep has {size:,} runs, and the limit is {MAX_RUNS:,}.")


def _values_by_name(labels: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {name: list({repr(x[name]): x[name] for x in labels}.values()) for name in labels[0]}


def _configurations(
    algorithm: Algorithm, problem: Any, listed: list[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """The index, overrides, algorithm and problem of each."""
    problems: dict[str, tuple[StaticProblem, dict[str, Any]]] = {}
    credentials: dict[str, list[str]] = collections.defaultdict(list)
    for index, entry in enumerate(listed):
        changes = {name: plain(value) for name, value in entry.items()}
        of_task = {name: changes.pop(name) for name in entry if name.startswith(TASK_PREFIX)}
        if repr(of_task) not in problems:
            problems[repr(of_task)] = _varied(problem, of_task)
        varied, labels = problems[repr(of_task)]
        configured = override(algorithm, changes).pinned()
        labels = labels | {name: _value_of(configured, name) for name in changes}
        for name, value in entry.items():
            if is_a_credential(name, value):  # Each is labelled by its place among the others.
                seen = credentials[name]
                seen += [value] * (value not in seen)
                labels[name] = without_credentials({name: seen})[name][seen.index(value)]
        yield {
            "configuration": index,
            "overrides": without_credentials({name: labels[name] for name in entry}),
            "algorithm": configured,
            "problem": varied,
        }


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
