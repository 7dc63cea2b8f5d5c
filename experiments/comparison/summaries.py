"""The tables and figures of a `Study`. A `pick` makes one number of a seed's stored curves."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxrl.experiments.comparison import cells
from jaxrl.experiments.comparison.panels import draw_means, grid
from jaxrl.experiments.comparison.results import Described
from jaxrl.experiments.comparison.scores import Seed, counted_seeds, finished_seeds
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.reporting.tables import format_number

Pick = Callable[[Seed], float]

PANEL_SIZE = 4.6, 3.4


def last(series: str, factor: float = 100) -> Pick:
    """The final value, by default in percent."""
    return lambda seed: factor * seed[series][-1]


def first(series: str, factor: float = 100) -> Pick:
    """That of the starting model."""
    return lambda seed: factor * seed[series][0]


def average(series: str, factor: float = 100) -> Pick:
    """Over all of training."""
    return lambda seed: factor * float(np.mean(seed[series]))


def examined(name: str, factor: float = 100) -> Pick:
    """Of what a study measured on the final policy."""
    return lambda seed: factor * seed["examined"][name]


def teaching_groups(seed: Seed) -> float:
    """The share of groups whose rewards differ, over all of training."""
    return 100 - average("train/equal_rewards")(seed)


def drop(series: str) -> Pick:
    """From the highest value to the final one, in points."""
    return lambda seed: 100 * (max(seed[series]) - seed[series][-1])


@dataclasses.dataclass(frozen=True)
class Cost:
    """What training spends besides steps. Its name labels an axis."""

    name: str
    of_a_step: Callable[[Described, Seed], Any]
    """Between each two evaluations of a condition's seed."""

    @classmethod
    def by_iteration(cls, name: str, series: str) -> "Cost":
        """From a series that has the cost of one iteration."""
        return cls(name, lambda one, seed: np.array(seed[series]) / one["steps_per_iteration"])

    def add_to(self, conditions: Sequence[Described]) -> float:
        """Gives each seed its running total as a series, and returns what all of them reach."""
        seeds = [(one, seed) for one in conditions for seed in finished_seeds(one)]
        for one, seed in seeds:
            seed[self.name] = [0, *np.cumsum(np.diff(seed["steps"]) * self.of_a_step(one, seed))]
        return float(min(seed[self.name][-1] for _, seed in seeds))

    def at(self, spent: float, series: str, factor: float = 100) -> Pick:
        """A series between the two evaluations around a total."""
        return lambda seed: factor * float(np.interp(spent, seed[self.name], seed[series]))


def cell(condition: Described, pick: Pick) -> str:
    """The mean over seeds, with its 95% interval. There is none of what a diverged seed lacks."""
    values = [_picked(seed, pick) for seed in counted_seeds(condition)]
    return format_number(values[0]) if len(set(values)) == 1 else cells.estimate(values)


def _picked(seed: Seed, pick: Pick) -> float:
    try:
        return pick(seed)
    except KeyError:
        if seed.get("status") == "ok":
            raise
        return math.nan


def table(
    conditions: Sequence[Described],
    columns: Mapping[str, Pick],
    start: Sequence[Pick] = (),
    corner: str = "",
) -> str:
    """A row for each condition, below one for the starting model if `start` has its first cells."""
    rows = [[cells.label(one), *(cell(one, x) for x in columns.values())] for one in conditions]
    if start:
        blank = ["-"] * (len(columns) - len(start))
        rows.insert(0, ["Starting model", *(cell(conditions[0], x) for x in start), *blank])
    return markdown_table([[corner, *columns], *rows])


def examined_table(results: dict[str, Any], columns: Mapping[str, Pick], corner: str = "") -> str:
    """The same, where the starting model was examined like the conditions."""
    start = results["start"] | {"label": "Starting model"}
    return table([start, *results["conditions"]], columns, corner=corner)


def report(results: dict[str, Any], *tables: str, budget: str = "{steps:,} replies") -> str:
    """Tables below what the conditions share, and how long the whole command took."""
    conditions, minutes = results["conditions"], math.ceil(results["seconds"] / 60)
    shared = f"**{{task}}**, {budget}".format(**conditions[0])
    seeds = min(len(one["seeds"]) for one in conditions)
    return "\n\n".join([f"{shared}, {seeds} seeds, {minutes} minutes in all", *tables])


def curves(
    labels: Mapping[str, str],
    against: Sequence[str | Cost] = ("replies drawn",),
    groups: Sequence[Mapping[str, Any]] = ({},),
) -> Callable[[dict[str, Any]], Figure]:
    """A study's `figure`, with a panel for each group, each series in `labels` and each x-axis.

    An axis is a cost, or a label for the steps. A group is the conditions with some option values.
    """

    def figure(results: dict[str, Any]) -> Figure:
        shown = list(itertools.product(groups, labels, against))
        made, panels = grid(len(shown), min(len(shown), 3), PANEL_SIZE)
        for axes, (group, series, axis) in zip(panels, shown, strict=True):
            chosen = [one for one in results["conditions"] if _has(one["algorithm"], group)]
            if isinstance(axis, Cost):
                axis.add_to(chosen)
            cost, xlabel = (axis.name, axis.name) if isinstance(axis, Cost) else ("steps", axis)
            names = {"xlabel": xlabel, "ylabel": labels[series]}
            draw_means(axes, chosen, series, cost, legend="x-small", **names)
        return made

    return figure


def _has(algorithm: Described, options: Mapping[str, Any]) -> bool:
    values = (functools.reduce(dict.__getitem__, name.split("."), algorithm) for name in options)
    return list(values) == list(options.values())
