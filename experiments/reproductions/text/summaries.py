"""The tables and figures of a `Study`. A `pick` makes one number of a seed's stored curves."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.experiments.arm_scores import counted_seeds
from jaxrl.experiments.benchmarks import markdown_table
from jaxrl.experiments.reproductions.presentation import Described, finished_seeds, label_cell
from jaxrl.reporting.figures import draw_curve, style_step_axis
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate, format_number

Seed = dict[str, Any]
Pick = Callable[[Seed], float]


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


def drop(series: str) -> Pick:
    """From the highest value to the final one, in points."""
    return lambda seed: 100 * (max(seed[series]) - seed[series][-1])


def add_cost(arms: Sequence[Described], name: str, of_a_step: Callable[..., Any]) -> float:
    """Adds a running total of `of_a_step(arm, seed)` as a series. Returns what all seeds reach."""
    seeds = [(arm, seed) for arm in arms for seed in finished_seeds(arm)]
    for arm, seed in seeds:
        seed[name] = [0, *np.cumsum(np.diff(seed["steps"]) * of_a_step(arm, seed))]
    return float(min(seed[name][-1] for _, seed in seeds))


def at(series: str, cost: str, spent: float, factor: float = 100) -> Pick:
    """Between the two evaluations around a cost."""
    return lambda seed: factor * float(np.interp(spent, seed[cost], seed[series]))


def cell(arm: Described, pick: Pick) -> str:
    """The mean over seeds, with its 95% interval. There is none of what a diverged seed lacks."""
    values = [_picked(seed, pick) for seed in counted_seeds(arm)]
    return format_number(values[0]) if len(set(values)) == 1 else format_estimate(mean(values))


def _picked(seed: Seed, pick: Pick) -> float:
    try:
        return pick(seed)
    except KeyError:
        if seed.get("status") == "ok":
            raise
        return math.nan


def table(
    arms: Sequence[Described], columns: Mapping[str, Pick], start: Sequence[Pick], corner: str = ""
) -> str:
    """A row for each arm, below one for the starting model, which fills the first columns."""
    blank = ["-"] * (len(columns) - len(start))
    rows = [
        [corner, *columns],
        ["Starting model", *(cell(arms[0], pick) for pick in start), *blank],
        *([label_cell(arm), *(cell(arm, pick) for pick in columns.values())] for arm in arms),
    ]
    return markdown_table(rows)


def examined_table(results: dict[str, Any], columns: Mapping[str, Pick], corner: str = "") -> str:
    """The same, where the starting model was examined like the arms."""
    start = results["start"] | {"label": "Starting model"}
    return plain_table([start, *results["arms"]], columns, corner)


def plain_table(arms: Sequence[Described], columns: Mapping[str, Pick], corner: str = "") -> str:
    """A row for each arm, and no other."""
    rows = ([label_cell(arm), *(cell(arm, pick) for pick in columns.values())] for arm in arms)
    return markdown_table([[corner, *columns], *rows])


def heading(results: dict[str, Any], budget: str | None = None) -> str:
    """What the arms share, and how long the whole command took."""
    one, minutes = results["arms"][0], math.ceil(results["seconds"] / 60)
    spent = budget or f"{one['steps']:,} replies"
    seeds = min(len(arm["seeds"]) for arm in results["arms"])
    return f"**{one['task']}**, {spent}, {seeds} seeds, {minutes} minutes in all"


def panels(count: int, rows: int = 1) -> tuple[Figure, Any]:
    """Side by side."""
    columns = math.ceil(count / rows)
    made = Figure(figsize=(4.6 * columns, 3.4 * rows), layout="constrained")
    return made, [made.add_subplot(rows, columns, place + 1) for place in range(count)]


def draw(
    axes: Axes, arms: Sequence[Described], series: str, cost: str = "steps", **labels: str
) -> None:
    """Each arm's mean curve against its mean cost."""
    for index, arm in enumerate(arms):
        curve, seeds = {}, counted_seeds(arm)
        if all(series in seed and cost in seed for seed in seeds):
            # A metric of training has no value before it begins.
            spent = np.mean([seed[cost] for seed in seeds], 0)[-len(seeds[0][series]) :]
            points = map(mean, zip(*(seed[series] for seed in seeds), strict=True))
            curve = dict(zip(spent, points, strict=True))
        draw_curve(axes, index, curve, band_opacity=0.1, label=label_cell(arm))
    style_step_axis(axes)
    axes.set(**{"xlabel": "replies drawn", **labels})
    if axes.lines:
        axes.legend(fontsize="x-small", frameon=False)
