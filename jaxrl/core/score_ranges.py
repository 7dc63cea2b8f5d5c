"""The lowest and the highest score that a run can have, where that is known."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.core.config import describe
from jaxrl.core.family import family_of
from jaxrl.core.problem import SCORE_RANGE

Range = tuple[float, float]

# A problem states the range of its own score, which says nothing of a loss or a discounted return.
OF_THE_PROBLEM = ("eval/return", "eval/reward")
_CONTROL_SUITE = (
    *("AcrobotSwingup", "CartpoleBalance", "CartpoleSwingup", "CheetahRun", "FingerSpin"),
    *("FingerTurnHard", "FishSwim", "HopperHop", "HopperStand", "HumanoidRun", "HumanoidStand"),
    *("PendulumSwingup", "ReacherEasy", "WalkerRun", "WalkerStand", "WalkerWalk"),
)
# By name and episode length, and not in a task's definition, which users copy to change its reward.
_BUILT_IN: dict[tuple[str, int], Range] = {
    **{(name, 1000): (0.0, 1000.0) for name in _CONTROL_SUITE},
    ("CartPole-v1", 500): (0.0, 500.0),
    ("CueRecall", 64): (0.0, 1.0),
    # These are the episode's length times the extremes of one reward, rounded outward.
    ("Pendulum-v1", 200): (-3255.0, 0.0),
    ("FourGoals", 30): (-47.5, 0.0),
    ("Detour", 30): (-81.0, 30.0),
    ("TwoHills", 30): (0.0, 30.01),
}
_TEXT_TASKS: dict[str, Range] = {
    **dict.fromkeys(
        (
            *("Arithmetic", "Sorting", "Countdown", "Sudoku", "RunningSum", "Medley"),
            *("ReasoningGym", "Wordsmith", "Guesses", "People", "Routes", "Facts", "Data"),
        ),
        (0.0, 1.0),
    ),
    "Drafts": (0.0, 5.0),
    **dict.fromkeys(("KeyDoor", "Sokoban"), (0.0, 10.0)),
}


def common_range(problems: Iterable[Any]) -> list[float] | None:
    """As JSON data, if all state the same."""
    first, *others = (describe(getattr(x, SCORE_RANGE, None)) for x in problems)
    return first if all(x == first for x in others) else None


def stated_range(config: Mapping[str, Any], metric: str) -> Range | None:
    """That of a metric, for the sweep that `config.json` describes."""
    if metric not in OF_THE_PROBLEM:
        return family_of(config["env"]).metric_ranges.get(metric)
    if stated := config.get("score_range"):
        return float(stated[0]), float(stated[1])
    return None if "score_range" in config else _range_by_name(config["env"])


def worst_of(ends: Range | None, minimized: bool) -> float:
    """Without a range, any finite score might be better than one that a stable method earned."""
    low, high = ends or (-math.inf, math.inf)
    return high if minimized else low


def _range_by_name(task: Mapping[str, Any]) -> Range | None:
    """For a sweep that recorded none."""
    if task.get("family") == "text":
        return _text_range(task["name"], task.get("options"))
    repeat, length = task.get("pixels", {}).get("action_repeat", 1), task.get("episode_length")
    for (name, own_length), ends in _BUILT_IN.items():
        if name == task["name"] and length == math.ceil(own_length / repeat):
            return ends
    return None


def _text_range(name: str, options: Mapping[str, Any] | None) -> Range | None:
    if options is None or options.get("reward_function") or options.get("environment"):
        return None  # The reward is the user's.
    return (0.0, 1.0) if options.get("solver_noise") is not None else _TEXT_TASKS.get(name)
