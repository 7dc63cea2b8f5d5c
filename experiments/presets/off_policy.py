"""The settings that off-policy methods share on each built-in task with continuous actions."""

from collections.abc import Mapping
from typing import Any

from jaxrl.core.errors import discrete_actions
from jaxrl.experiments.presets.accelerator import least_steps, replaying
from jaxrl.experiments.presets.method import OTHER_TASK, Target
from jaxrl.nn.networks import MLP

_SWING_UP = {"learning_rate": 3e-3, "polyak_rate": 0.03}
_SHORT = {"num_envs": 8, "num_updates": 4, "warmup_steps": 1000, "replay_size": 100_000}
_LOCOMOTION = {"width": 128, "batch_size": 256, "polyak_rate": 0.01, "replay_size": 1_000_000}
_POINT = {
    "num_updates": 1,
    "warmup_steps": 16_000,
    "gamma": 0.9,
    "learning_rate": 3e-3,
    "polyak_rate": 0.05,
    "normalize_observations": False,
}

# The budget on a CPU, and what differs from `_CPU`.
_TASKS: dict[str, tuple[int, dict[str, Any]]] = {
    "AcrobotSwingup": (1_000_000, _SWING_UP),
    "CartpoleBalance": (100_000, {}),
    "CartpoleSwingup": (300_000, _SWING_UP),
    "CheetahRun": (800_000, {}),
    "FingerSpin": (500_000, {}),
    "FingerTurnHard": (1_000_000, _LOCOMOTION),
    "FishSwim": (1_000_000, _LOCOMOTION),
    "HopperHop": (2_000_000, _LOCOMOTION),
    "HopperStand": (1_000_000, _LOCOMOTION),
    "HumanoidRun": (4_000_000, _LOCOMOTION),
    "HumanoidStand": (4_000_000, _LOCOMOTION),
    "PendulumSwingup": (500_000, _SWING_UP),
    "ReacherEasy": (300_000, {}),
    "WalkerRun": (1_000_000, _LOCOMOTION),
    "WalkerStand": (300_000, {}),
    "WalkerWalk": (500_000, {}),
    "Ant-v5": (2_000_000, _LOCOMOTION),
    "HalfCheetah-v5": (1_000_000, _LOCOMOTION),
    "Hopper-v5": (1_000_000, _LOCOMOTION),
    "Humanoid-v5": (2_000_000, _LOCOMOTION | {"replay_size": 500_000}),
    "Reacher-v5": (200_000, {}),
    "Walker2d-v5": (1_000_000, _LOCOMOTION),
    "Quadruped": (1_000_000, _LOCOMOTION | {"gamma": 0.97}),
    "ThinIce": (100_000, {"gamma": 0.95}),
    "Pendulum-v1": (20_000, _SHORT),
    **dict.fromkeys(("FourGoals", "Detour", "TwoHills"), (48_000, _SHORT | _POINT)),
    OTHER_TASK: (300_000, {}),
}
_CPU: dict[str, Any] = {
    "width": 64,
    "activation": "relu",
    "num_envs": 16,
    "num_updates": 2,
    "batch_size": 128,
    "warmup_steps": 8000,
    "replay_size": 500_000,
    "learning_rate": 1e-3,
    "polyak_rate": 0.02,
    "normalize_observations": True,
}
_ACCELERATOR = {
    "width": 256,
    **replaying(num_envs=128, updates_a_step=8),
    "batch_size": 512,
    "warmup_steps": 10_000,
    "replay_size": 1_000_000,
    "learning_rate": 1e-3,
    "polyak_rate": 0.005,
    "eval_episodes": 128,
}
_ACCELERATOR_BUDGET_FACTOR = 5

# The range of rewards over 1 - γ, with room for the entropy term.
_UNIT_REWARD_SUPPORT = (-20, 120)
_SUPPORTS = {
    **dict.fromkeys(("Ant-v5", "HalfCheetah-v5", "Humanoid-v5"), (-1600, 1600)),
    **dict.fromkeys(("Hopper-v5", "Walker2d-v5"), (-100, 1000)),
    "Reacher-v5": (-150, 20),
    "Quadruped": (-50, 300),
    "ThinIce": (-40, 10),
    "Pendulum-v1": (-1700, 100),
    "FourGoals": (-10, 5),
    "Detour": (-30, 15),
    "TwoHills": (-5, 15),
}


def settings(
    method: str,
    target: Target,
    own: Mapping[str, Any],
    tuned_on_cpu: Mapping[str, dict[str, Any]],
    episodes_in_sequence: int = 1,
) -> tuple[dict[str, Any], int]:
    """Options and their budget. A method has its `own` on every task, and more on some."""
    check_continuous(method, target.task)
    steps, changes = _TASKS[target.task]
    options = {**_CPU, **own, **changes}
    if target.on_cpu:
        options |= tuned_on_cpu.get(target.task, {})
    else:
        options |= _ACCELERATOR
        least = least_steps(target.task, options["num_envs"], episodes_in_sequence)
        steps = max(_ACCELERATOR_BUDGET_FACTOR * steps, least)
    layers = MLP(hidden_sizes=(options.pop("width"),) * 2, activation=options.pop("activation"))
    steps = options.pop("steps", steps)
    return {**options, "actor": layers, "critic": layers}, steps


def value_support(task: str) -> dict[str, Any]:
    """The range of a critic's values. On a task that is not built in, it follows the returns."""
    if task == OTHER_TASK:
        return {}
    low, high = _SUPPORTS.get(task, _UNIT_REWARD_SUPPORT)
    return {"min_value": low, "max_value": high}


def check_continuous(method: str, task: str) -> None:
    """Refuses a built-in task with discrete actions, without loading any task."""
    if task not in _TASKS:
        raise discrete_actions(method, task)
