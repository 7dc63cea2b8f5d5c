"""Methods compared across tasks (Agarwal et al., 2021)."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from jaxrl.core.score_ranges import Range
from jaxrl.reporting import statistics
from jaxrl.reporting.groups import Group
from jaxrl.reporting.statistics import Estimate, Probability

# A method's experiment on each of its tasks.
Method = dict[str, Group]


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
        return {
            method: statistics.interquartile_mean_of_tasks(scores).within(self._limits(method))
            for method, scores in self.scores.items()
        }

    def profile(self, method: str) -> dict[float, Probability]:
        """The share of runs above a score, at every score where it changes and at both ends."""
        scores = list(map(_normalized, self.groups(method)))
        pooled = np.concatenate(scores)
        thresholds = np.unique([min(pooled.min(), 0) - 0.02, max(pooled.max(), 1) + 0.02, *pooled])
        low, high = self._limits(method)
        profile = {}
        for x in np.union1d(thresholds, [end for end in (low, high) if np.isfinite(end)]):
            share = statistics.share_above(scores, x)
            # Past the limits of a score, the share is not in doubt.
            is_certain = x < low or x >= high
            ends = {"low": share.value, "high": share.value} if is_certain else {}
            profile[float(x)] = dataclasses.replace(share, **ends)
        return profile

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

    def _limits(self, method: str) -> Range:
        """What none of its normalised scores can pass."""
        ends = [_normalized(x, x.limits(x.score_metric)) for x in self.groups(method)]
        return float(np.min(ends)), float(np.max(ends))

    def _chance(self, *pair: str) -> Probability:
        first, second = (list(map(_merits, self.groups(method))) for method in pair)
        return statistics.probability_of_improvement(first, second)


def compare(groups: Sequence[Group]) -> list[Comparison]:
    """One for each set of several tasks that a method has, or that two share, the largest first.

    So a method with fewer tasks adds a comparison, and leaves the others' as it was.
    """
    methods: dict[str, Method] = {}
    for group in sorted(groups, key=lambda group: (group.place, group.method)):
        if group.scores:
            methods.setdefault(" ".join(group.method), {})[group.task] = group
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


def _normalized(group: Group, values: Sequence[float] | None = None) -> np.ndarray:
    """Its scores, or other values."""
    assert group.scale
    worst, best = group.scale
    return (np.array(values or group.scores) - worst) / (best - worst)


def _merits(group: Group) -> np.ndarray:
    """Higher is better, and a diverged seed loses to any that finished."""
    sign, ended = -1 if group.minimizes else 1, group.having("ok", "diverged")
    return np.array([sign * seed.score if seed.status == "ok" else -np.inf for seed in ended])
