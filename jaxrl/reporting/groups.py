"""The seeds of one experiment, and what they score together."""

import collections
import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxrl.core.family import Family, family_of
from jaxrl.core.score_ranges import Range, stated_range, worst_of
from jaxrl.reporting.seeds import Seed, seeds_of
from jaxrl.reporting.settings import Settings, assignments
from jaxrl.reporting.statistics import Estimate, mean
from jaxrl.storage.progress import ROW_LABELS
from jaxrl.storage.result import SweepResult

# As a share of a range. A sum of rewards in float32 may overstep it by so much.
_ROUNDING = 1e-4
# These measure what a task states the range of, on other episodes.
_SHARING_A_RANGE = {
    "train/return": "eval/return",
    "eval/sampled_return": "eval/return",
    "train/reward": "eval/reward",
}
T = TypeVar("T")

Name = tuple[str, ...]
"""In parts, such as an algorithm and its settings, so that a legend can leave out shared ones."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Group:
    """Runs that differ only in their seed. None of its numbers depends on another group."""

    name: Name
    """What tells it from the others on tasks of its name."""
    task: str
    """With what tells it from other tasks of its name."""
    settings: Settings
    seeds: list[Seed]
    sources: tuple[str, ...] = ()
    bounds: Range | None = None
    """The user's, in place of the task's range."""
    variant: str = ""
    """The settings that tell its task from others of that name."""
    method: Name = ()
    """What it shares with its match on each other task."""
    place: float = math.inf
    """That of its method in the user's order."""

    @property
    def label(self) -> str:
        """Its whole name."""
        return " ".join(self.name)

    @property
    def score_metric(self) -> str:
        """The metric that ranks configurations."""
        return str(self.settings.config["score_metric"])

    @property
    def minimizes(self) -> bool:
        """Whether a lower score is better."""
        return bool(self.settings.config["minimizes_score"])

    @property
    def family(self) -> Family:
        """That of its task."""
        return family_of(self.settings.config["env"])

    @property
    def metrics(self) -> set[str]:
        """The names of what was logged."""
        return {name for seed in self.seeds for row in seed.rows for name in row} - {*ROW_LABELS}

    def having(self, *statuses: str) -> list[Seed]:
        """Its seeds of these statuses."""
        return [seed for seed in self.seeds if seed.status in statuses]

    @property
    def stopped(self) -> list[Seed]:
        """Its seeds that a callback ended."""
        return [seed for seed in self.seeds if seed.is_stopped]

    @functools.cached_property
    def stated_range(self) -> Range | None:
        """The task's, unless these runs' own scores disprove it."""
        return self._stated_range(self.score_metric)

    def limits(self, metric: str) -> Range:
        """What no interval passes: the stated range, and each of the user's bounds that holds."""
        low, high = self._stated_range(metric) or (-math.inf, math.inf)
        if self.bounds and self.score_metric in (metric, _SHARING_A_RANGE.get(metric)):
            low_holds, high_holds = self._hold(self.bounds, metric)
            low = max(low, self.bounds[0]) if low_holds else low
            high = min(high, self.bounds[1]) if high_holds else high
        if metric == self.score_metric and self.having("diverged"):
            return min(low, self.worst), max(high, self.worst)
        return low, high

    def _stated_range(self, metric: str) -> Range | None:
        stated_for = _SHARING_A_RANGE.get(metric, metric)
        stated = (stated_range(seed.result.config, stated_for) for seed in self.seeds)
        ends = next(filter(None, stated), None)
        return ends if ends and all(self._hold(ends, metric)) else None

    def _hold(self, ends: Range, metric: str) -> tuple[bool, bool]:
        """For each end, whether no logged value lies beyond it."""
        rows = [row for seed in self.seeds for row in (*seed.rows, seed.run.final)]
        values = np.array([row.get(metric) for row in rows], float)
        values, slack = values[np.isfinite(values)], _ROUNDING * (ends[1] - ends[0])
        return bool((values >= ends[0] - slack).all()), bool((values <= ends[1] + slack).all())

    @property
    def scale(self) -> Range | None:
        """The scores that count as 0 and as 1 across tasks."""
        ends = self.bounds or self.stated_range
        return ends and (ends[::-1] if self.minimizes else ends)

    @functools.cached_property
    def worst(self) -> float:
        """What a diverged seed counts as."""
        return self._worst_beside(seed.score for seed in self.having("ok"))

    @property
    def scores(self) -> list[float]:
        """The final score of each seed that has ended, the diverged ones included."""
        return [x.score if x.status == "ok" else self.worst for x in self.having("ok", "diverged")]

    def table(self, metric: str, against: str = "step") -> tuple[list[int], np.ndarray]:
        """The steps or iterations of a metric, and its values by seed and step.

        From where a seed diverged, its score is the worst and its other metrics are NaN. Once any
        seed has finished, those that have not are left out, as they are of the final scores.
        """
        has_finished = any(not seed.is_stopped for seed in self.having("ok", "unscored"))
        seeds = self.having("ok", "unscored", "diverged") if has_finished else self.seeds
        seeds = [seed for seed in seeds if seed.rows]
        is_score = metric == self.score_metric
        rows = (x for y in seeds for x in y.rows if metric in x or (is_score and y.is_lost_at(x)))
        if not (places := sorted({row[against] for row in rows})):
            return [], np.zeros((0, 0))
        found = [seed.values(metric, against, places) for seed in seeds]
        values, lost = map(np.array, zip(*found, strict=True))
        if is_score:
            values = np.where(lost, [self._worst_beside(x[~np.isnan(x)]) for x in values.T], values)
        return places, values

    def curve(self, metric: str, against: str = "step") -> dict[int, Estimate]:
        """The mean over seeds, wherever every one of them has a value."""
        places, values = self.table(metric, against)
        columns = zip(places, values.T, strict=True)
        limits = self.limits(metric)
        return {place: mean(x).within(limits) for place, x in columns if not np.isnan(x).any()}

    def _worst_beside(self, scores: Iterable[float]) -> float:
        """The user's bounds need not hold every score."""
        ranges: list[Any] = [x for x in (self.stated_range, self.bounds) if x] or [None]
        ends = [worst_of(x, self.minimizes) for x in ranges]
        return float((max if self.minimizes else min)([*ends, *scores]))


def split_by(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Those whose keys are equal as JSON."""
    found = collections.defaultdict(list)
    for item in items:
        found[json.dumps(key(item), sort_keys=True)].append(item)
    return list(found.values())


def partition(items: Sequence[T], differ: Callable[[T, T], Any]) -> list[list[T]]:
    """Those that differ from the same others.

    A run without a fingerprint is not known to differ from either of two that differ from each
    other. Putting it with the first one would let order matter, so it joins neither.
    """
    others: list[list[int]] = [[] for _ in items]
    for (i, first), (j, second) in itertools.combinations(enumerate(items), 2):
        if differ(first, second):
            others[i].append(j)
            others[j].append(i)
    return [[items[i] for i in part] for part in split_by(range(len(items)), others.__getitem__)]


def made_unique(names: Sequence[Name]) -> list[Name]:
    """Numbers the names that occur more than once."""
    counts, numbers = collections.Counter(names), collections.Counter[Name]()
    unique = []
    for name in names:
        numbers[name] += 1
        unique.append((*name[:-1], f"{name[-1]} #{numbers[name]}") if counts[name] > 1 else name)
    return unique


def group_runs(result: SweepResult, source: str = "") -> list[Group]:
    """One group for each configuration of a sweep."""
    return [
        Group(
            name=(settings.algorithm, *assignments(settings.overrides)),
            task=result.config["env"]["name"],
            settings=settings,
            seeds=seeds,
            sources=(source,),
        )
        for seeds in split_by(seeds_of(result, source), lambda seed: seed.run.overrides)
        for settings in [Settings.of(result, seeds[0].run.overrides)]
    ]


def by_task(groups: Sequence[Group]) -> dict[tuple[str, str], list[Group]]:
    """By the task's name and the score, in alphabetical order."""
    found = collections.defaultdict(list)
    for group in groups:
        found[group.settings.task_name, group.score_metric].append(group)
    return dict(sorted(found.items()))
