"""The numbers of a stored condition, with its diverged seeds among them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl.core.score_ranges import Range, stated_range, worst_of
from jaxrl.experiments.comparison.results import Described
from jaxrl.reporting.statistics import Estimate, mean

Seed = dict[str, Any]

# The metrics that have a better direction. Any other has no worst value, and so no mean.
_IS_MINIMIZED = {
    **dict.fromkeys(("eval/return", "eval/sampled_return", "eval/reward", "eval/cvar"), False),
    **dict.fromkeys(("eval/exploitability", "eval/loss"), True),
}


def by_task(conditions: Sequence[Described]) -> dict[str, list[Described]]:
    """The conditions of each task, in their order."""
    return {one["task"]: [x for x in conditions if x["task"] == one["task"]] for one in conditions}


def finished_seeds(condition: Described) -> list[Seed]:
    """The seeds that did not diverge, to show one by one. A mean over them would flatter."""
    return [seed for seed in condition["seeds"] if seed["status"] == "ok"]


def seconds(condition: Described, steps: float) -> float:
    """What so many steps take one seed, if `training_steps_per_second` was stored."""
    return float(steps / (condition["training_steps_per_second"] or math.nan))


def worst_value(condition: Described, metric: str) -> float:
    """What a diverged seed counts as."""
    if metric not in _IS_MINIMIZED:
        return math.nan
    return worst_of(range_of(condition, metric), _IS_MINIMIZED[metric])


def range_of(condition: Described, metric: str) -> Range | None:
    """The stated range of a metric, where intervals end."""
    return stated_range({"score_range": None, "env": {}} | condition, metric)


def seed_values(
    condition: Described, pick: Callable[[Seed], float], worst: float = math.nan
) -> list[float]:
    """A number of each seed that finished, and `worst` for each that diverged."""
    return [pick(seed) if seed["status"] == "ok" else worst for seed in condition["seeds"]]


def final_values(condition: Described, metric: str = "eval/return") -> list[float]:
    """One final metric, for each seed."""
    worst = worst_value(condition, metric)
    if metric == condition.get("metric"):
        return seed_values(condition, lambda seed: seed["returns"][-1], worst)
    return seed_values(condition, lambda seed: seed["final"].get(metric, math.nan), worst)


def counted_seeds(condition: Described) -> list[Seed]:
    """A diverged seed has only `steps` and `returns`, which go on at the worst to the end."""
    seeds, finished = condition["seeds"], finished_seeds(condition)
    if len(finished) == len(seeds):
        return finished
    steps = max((seed["steps"] for seed in seeds), key=len)
    if not finished:
        steps = [*(x for x in steps if x < condition["steps"]), condition["steps"]]
    worst = worst_value(condition, condition.get("metric", "eval/return"))

    def completed(seed: Seed) -> Seed:
        known = [worst if x is None else x for x in seed["returns"][: len(steps) - 1]]
        return {"steps": steps, "returns": known + [worst] * (len(steps) - len(known))}

    return [seed if seed["status"] == "ok" else completed(seed) for seed in seeds]


def mean_curve(
    condition: Described, series: str = "returns", cost: str = "steps"
) -> dict[float, Estimate]:
    """The mean of a series over all seeds, by their mean cost. NaN if a diverged one lacks it."""
    seeds = counted_seeds(condition)
    if not (having := [seed for seed in seeds if series in seed and cost in seed]):
        return {}
    blank = [math.nan] * len(having[0][series])
    curves = (seed.get(series, blank) if cost in seed else blank for seed in seeds)
    spent = having[0][cost] if cost == "steps" else np.mean([seed[cost] for seed in having], 0)
    ends = range_of(
        condition, condition.get("metric", "eval/return") if series == "returns" else series
    )
    means = (mean(values).within(ends) for values in zip(*curves, strict=True))
    # A metric of training has no value before it begins.
    return dict(zip(spent[-len(blank) :], means, strict=True))
