"""The tables and figures of a `Study`. A `pick` makes one number of a seed's stored curves."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxrl.experiments.comparison.panels import draw_means, grid
from jaxrl.experiments.comparison.results import Described
from jaxrl.experiments.comparison.scores import Seed, counted_seeds, finished_seeds
from jaxrl.experiments.comparison.tables import label_cell, markdown_table, mean_cell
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


def add_cost(conditions: Sequence[Described], name: str, of_a_step: Callable[..., Any]) -> float:
    """Adds a running total of `of_a_step(condition, seed)` as a series. Returns the least total."""
    seeds = [(condition, seed) for condition in conditions for seed in finished_seeds(condition)]
    for condition, seed in seeds:
        seed[name] = [0, *np.cumsum(np.diff(seed["steps"]) * of_a_step(condition, seed))]
    return float(min(seed[name][-1] for _, seed in seeds))


def per_step(series: str) -> Callable[[Described, Seed], np.ndarray]:
    """For `add_cost`, from a series that gives the cost of an iteration."""
    return lambda condition, seed: np.array(seed[series]) / condition["steps_per_iteration"]


def at(series: str, cost: str, spent: float, factor: float = 100) -> Pick:
    """Between the two evaluations around a cost."""
    return lambda seed: factor * float(np.interp(spent, seed[cost], seed[series]))


def cell(condition: Described, pick: Pick) -> str:
    """The mean over seeds, with its 95% interval. There is none of what a diverged seed lacks."""
    values = [_picked(seed, pick) for seed in counted_seeds(condition)]
    return format_number(values[0]) if len(set(values)) == 1 else mean_cell(values)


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
    rows = [[label_cell(one), *(cell(one, x) for x in columns.values())] for one in conditions]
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


def figure(
    groups: Sequence[Sequence[Described]],
    labels: Mapping[str, str],
    cost: str = "steps",
    xlabel: str = "replies drawn",
) -> Figure:
    """A panel for each group of conditions and each series. `labels` names the series."""
    shown = list(itertools.product(groups, labels))
    made, panels = grid(len(shown), min(len(shown), 3), PANEL_SIZE)
    for axes, (group, series) in zip(panels, shown, strict=True):
        draw_means(
            axes, group, series, cost, xlabel=xlabel, ylabel=labels[series], legend="x-small"
        )
    return made
