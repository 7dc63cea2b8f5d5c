"""Methods compared across tasks (Agarwal et al., 2021)."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.core.score_ranges import Range
from jaxrl.reporting import statistics
from jaxrl.reporting.groups import Group, split_by
from jaxrl.reporting.pooling import made_unique, partition
from jaxrl.reporting.settings import differing, format_overrides
from jaxrl.reporting.statistics import Estimate, Probability

# A method's experiment on each of its tasks.
Method = dict[str, Group]
# An experiment, with what may tell it from others of its algorithm.
_Entry = tuple[Group, dict[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """Some tasks, and every method that has ended on all of them."""

    tasks: list[str]
    methods: dict[str, Method]

    def groups(self, method: str) -> list[Group]:
        """One for each of these tasks."""
        return [self.methods[method][task] for task in self.tasks]

    @property
    def scores(self) -> dict[str, list[np.ndarray]]:
        """By method and task, its seeds' normalised scores, if every task has a range."""
        found = {method: self.groups(method) for method in self.methods}
        return {x: list(map(_normalized, y)) for x, y in found.items() if all(z.scale for z in y)}

    @property
    def scales(self) -> dict[str, Range]:
        """By task, the scores that count as 0 and as 1, if it has them."""
        return {x: ends for x in self.tasks for y in self.methods.values() if (ends := y[x].scale)}

    @property
    def tasks_without_range(self) -> list[str]:
        """Those that keep a method from having `scores`."""
        return [x for x in self.tasks if not all(y[x].scale for y in self.methods.values())]

    def interquartile_means(self) -> dict[str, Estimate]:
        """By method."""
        return {x: statistics.interquartile_mean_of_tasks(one) for x, one in self.scores.items()}

    def profile(self, method: str) -> dict[float, Probability]:
        """The share of runs above a score, at every score where it changes and at both ends."""
        scores = list(map(_normalized, self.groups(method)))
        pooled = np.concatenate(scores)
        thresholds = np.unique([min(pooled.min(), 0) - 0.02, max(pooled.max(), 1) + 0.02, *pooled])
        return {float(x): statistics.share_above(scores, x) for x in thresholds}

    def improvements(self) -> dict[tuple[str, str], Probability]:
        """The chance that the likelier winner wins, for the pairs that share no other tasks."""
        found = {}
        for a, b in itertools.combinations(self.methods, 2):
            if len(self.methods[a].keys() & self.methods[b].keys()) == len(self.tasks):
                pair = (a, b) if self._chance(a, b).value >= 0.5 else (b, a)
                found[pair] = self._chance(*pair)
        return found

    def mean_ranks(self) -> dict[str, float]:
        """The place that a method's run can expect among one run of each, on a random task."""
        return {
            a: 1.0 + sum(self._chance(b, a).value for b in self.methods if b != a)
            for a in self.methods
        }

    def _chance(self, *pair: str) -> Probability:
        first, second = (list(map(_merits, self.groups(method))) for method in pair)
        return statistics.probability_of_improvement(first, second)


def compare(groups: Sequence[Group]) -> list[Comparison]:
    """One for each set of several tasks that a method has, or that two share, the largest first.

    So a method with fewer tasks adds a comparison, and leaves the others' as it was.
    """
    methods = _methods([group for group in groups if group.scores])
    pairs = itertools.combinations_with_replacement(methods.values(), 2)
    shared = {tuple(sorted(a.keys() & b.keys())) for a, b in pairs}
    return [
        Comparison(
            tasks=list(tasks),
            methods={name: x for name, x in methods.items() if x.keys() >= set(tasks)},
        )
        for tasks in sorted(shared, key=lambda tasks: (-len(tasks), tasks))
        if len(tasks) > 1
    ]


def left_out(groups: Sequence[Group], comparisons: Sequence[Comparison]) -> list[Group]:
    """Those that are in no comparison."""
    used = {id(x) for one in comparisons for method in one.methods for x in one.groups(method)}
    return [group for group in groups if id(group) not in used]


def _normalized(group: Group) -> np.ndarray:
    assert group.scale
    worst, best = group.scale
    return (np.array(group.scores) - worst) / (best - worst)


def _merits(group: Group) -> np.ndarray:
    """Higher is better, and a diverged seed loses to any that finished."""
    sign, ended = -1 if group.minimizes else 1, group.having("ok", "diverged")
    return np.array([sign * seed.score if seed.status == "ok" else -np.inf for seed in ended])


def _methods(groups: Sequence[Group]) -> dict[str, Method]:
    """In alphabetical order. A name shows the settings that tell it from its namesakes."""
    found = []
    for namesakes in split_by(groups, lambda group: group.settings.method_name):
        telling = _telling(entries := _entries(namesakes))
        for matched in _matched(entries):
            for alike in partition(matched, lambda a, b: _code_changes(a[0], b[0])):
                (group, own), varying = alike[0], differing([settings for _, settings in alike])
                shown = {name: own[name] for name in telling if name in own and name not in varying}
                name = f"{group.settings.method_name} {format_overrides(shown)}".strip()
                found.append((name, {one.task: one for one, _ in alike}))
    found.sort(key=lambda pair: pair[0])
    return dict(zip(made_unique([x for x, _ in found]), (x for _, x in found), strict=True))


def _code_changes(first: Group, second: Group) -> list[str]:
    return first.settings.code_changes(second.settings)


def _entries(groups: Sequence[Group]) -> list[_Entry]:
    """Equal settings that were not pooled go by the version of their code, or by directory."""
    parts = partition(groups, _code_changes)
    versions = {id(group): number for number, part in enumerate(parts, 1) for group in part}
    entries = []
    for twins in split_by(groups, lambda group: [group.task, group.settings.method]):
        by_code = len({versions[id(group)] for group in twins}) == len(twins)
        for group in twins:
            mark = {"version": versions[id(group)]} if by_code else {"source": group.sources[0]}
            entries.append((group, group.settings.method | (mark if len(twins) > 1 else {})))
    return entries


def _telling(entries: Sequence[_Entry]) -> list[str]:
    """Presets differ from task to task, so only differences within a task tell methods apart."""
    tasks = split_by(entries, lambda entry: entry[0].task)
    return sorted({name for own in tasks for name in differing([settings for _, settings in own])})


def _matched(entries: Sequence[_Entry]) -> list[Sequence[_Entry]]:
    """The variants on the most tasks go first, so that the rest match as they would alone."""
    if not (telling := _telling(entries)):
        is_one_method = len({group.task for group, _ in entries}) == len(entries) > 0
        return [entries] if is_one_method else [[entry] for entry in entries]
    variants = split_by(entries, lambda entry: [entry[1].get(name) for name in telling])
    widest = max(map(len, variants))
    rest = [entry for variant in variants if len(variant) < widest for entry in variant]
    taken = [part for x in variants if len(x) == widest for part in _matched(x)]
    return [*taken, *_matched(rest)]
