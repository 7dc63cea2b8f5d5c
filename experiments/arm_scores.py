"""The numbers of an arm as `describe_arm` stores it, with its diverged seeds among them."""

import math
from collections.abc import Callable
from typing import Any

from jaxrl.core.score_ranges import stated_range, worst_of

Described = dict[str, Any]
Seed = dict[str, Any]

# The metrics that have a better direction. Any other has no worst value, and so no mean.
_IS_MINIMIZED = {
    **dict.fromkeys(("eval/return", "eval/sampled_return", "eval/reward", "eval/cvar"), False),
    **dict.fromkeys(("eval/exploitability", "eval/loss"), True),
}


def worst_value(arm: Described, metric: str) -> float:
    """What a diverged seed counts as."""
    if metric not in _IS_MINIMIZED:
        return math.nan
    return worst_of(stated_range(arm, metric) if "env" in arm else None, _IS_MINIMIZED[metric])


def seed_values(
    arm: Described, pick: Callable[[Seed], float], worst: float = math.nan
) -> list[float]:
    """A number of each seed that finished, and `worst` for each that diverged."""
    return [pick(seed) if seed["status"] == "ok" else worst for seed in arm["seeds"]]


def final_values(arm: Described, metric: str) -> list[float]:
    """One final metric, for each seed."""
    return seed_values(arm, lambda x: x["final"].get(metric, math.nan), worst_value(arm, metric))


def counted_seeds(arm: Described) -> list[Seed]:
    """A diverged seed has only `steps` and `returns`, which go on at the worst to the arm's end."""
    if all(seed["status"] == "ok" for seed in arm["seeds"]):
        return list(arm["seeds"])
    steps = max((seed["steps"] for seed in arm["seeds"]), key=len)
    if not any(seed["status"] == "ok" for seed in arm["seeds"]):
        steps = [*(x for x in steps if x < arm["steps"]), arm["steps"]]
    worst = worst_value(arm, arm.get("metric", "eval/return"))

    def completed(seed: Seed) -> Seed:
        known = [worst if x is None else x for x in seed["returns"][: len(steps) - 1]]
        return {"steps": steps, "returns": known + [worst] * (len(steps) - len(known))}

    return [seed if seed["status"] == "ok" else completed(seed) for seed in arm["seeds"]]
