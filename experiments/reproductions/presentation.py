"""The cells and panels that reproductions share. They take arms as `describe_arm` stores them."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

from jaxrl.experiments.arm_scores import counted_seeds, final_values
from jaxrl.reporting.figures import draw_curve, line_style, style_step_axis, tidy
from jaxrl.reporting.statistics import Estimate, mean
from jaxrl.reporting.tables import format_estimate, format_number

Described = dict[str, Any]


def by_task(arms: Sequence[Described]) -> dict[str, list[Described]]:
    """The arms of each task, in their order."""
    return {one["task"]: [arm for arm in arms if arm["task"] == one["task"]] for one in arms}


def finished_seeds(arm: Described) -> list[dict[str, Any]]:
    """The seeds that did not diverge, to show one by one. A mean over them would flatter."""
    return [seed for seed in arm["seeds"] if seed["status"] == "ok"]


def label_cell(arm: Described) -> str:
    """The arm's name, and how many of its seeds diverged, if any."""
    return with_divergences(arm["label"], arm)


def with_divergences(text: str, arm: Described) -> str:
    """A cell's text, and how many of the arm's seeds diverged, if any."""
    failed = len(arm["seeds"]) - len(finished_seeds(arm))
    return text + (f" ({failed} of {len(arm['seeds'])} diverged)" if failed else "")


def metric_cell(arm: Described, metric: str) -> str:
    """The mean of a final metric over seeds, with its 95% interval."""
    return format_estimate(mean(final_values(arm, metric)))


def untrained_cell(arm: Described) -> str:
    """The mean return before any update."""
    return format_number(mean([one["returns"][0] for one in counted_seeds(arm)]).value)


def heading(arms: Sequence[Described]) -> str:
    """What the arms of one task share."""
    first = arms[0]
    return f"**{first['task']}**, {first['steps']:,} steps, {len(first['seeds'])} seeds"


def mean_curve(arm: Described, series: str) -> dict[float, Estimate]:
    """By step, the mean of a series over all seeds. It is NaN if a diverged one lacks it."""
    seeds = counted_seeds(arm)
    if not (having := [seed for seed in seeds if series in seed]):
        return {}
    blank = [math.nan] * len(having[0][series])
    points = [mean(x) for x in zip(*(seed.get(series, blank) for seed in seeds), strict=True)]
    return dict(zip(having[0]["steps"], points, strict=True))


def draw_returns(axes: Axes, arms: Sequence[Described]) -> None:
    """Each arm's mean learning curve, with its interval as a band."""
    for index, arm in enumerate(arms):
        if curve := mean_curve(arm, "returns"):
            draw_curve(axes, index, curve, band_opacity=0.12, label=label_cell(arm))
    axes.set_ylabel("return")
    if axes.lines:
        axes.legend(fontsize="small", frameon=False)
    style_step_axis(axes)


def draw_finals(axes: Axes, arms: Sequence[Described], metric: str) -> None:
    """Each seed's final value as a dot, beside the mean and its interval."""
    for index, arm in enumerate(arms):
        values, color = final_values(arm, metric), line_style(index)[0]
        estimate = mean(values)
        axes.plot(values, [index + 0.22] * len(values), ".", color=color, alpha=0.5)
        axes.errorbar(estimate.value, index, xerr=estimate.margin, fmt="o", color=color, capsize=3)
    axes.set_yticks(range(len(arms)), list(map(label_cell, arms)))
    axes.set_ylim(len(arms) - 0.4, -0.6)
    tidy(axes)
