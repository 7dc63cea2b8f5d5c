"""SAC, TD3 and MFPO on each built-in task. Their pages say how far each setting was tuned."""

from typing import Any

from jaxrl.control import MFPO, SAC, TD3
from jaxrl.core.errors import discrete_actions
from jaxrl.experiments.accelerator_budgets import least_steps, replaying
from jaxrl.experiments.ppo_presets import OTHER_TASK
from jaxrl.nn.networks import MLP, LayerNormMLP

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
_SMALL_MFPO = {
    "time_features": 16,
    "policy_samples": 8,
    "gaussian_samples": 16,
    "num_atoms": 51,
    "clipped_double_q": False,  # The lower of two small critics is far below the true value.
}
# What differs for one method on one task. The entropy on FourGoals keeps several goals in use.
_TUNED_ON_CPU: dict[tuple[str, str], dict[str, Any]] = {
    ("td3", "CartpoleSwingup"): {
        "steps": 700_000,
        "activation": "silu",
        "learning_rate": 2e-3,
        "polyak_rate": 0.04,
        "exploration_std": 0.5,
    },
    ("mfpo", "CartpoleSwingup"): {
        "steps": 160_000,
        "learning_rate": 1e-3,
        "polyak_rate": 0.05,
        "policy_samples": 4,
        "gaussian_samples": 8,
    },
    ("sac", "FourGoals"): {"target_entropy_per_dim": 0.2},
    ("mfpo", "FourGoals"): {"target_entropy_per_dim": 0.2, "initial_temperature": 0.1},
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
    "ThinIce": (-40, 10),
    "Pendulum-v1": (-1700, 100),
    "FourGoals": (-10, 5),
    "Detour": (-30, 15),
    "TwoHills": (-5, 15),
}


def sac(task: str, on_accelerator: bool) -> tuple[SAC, int]:
    """SAC's settings, and their budget."""
    options, steps = _settings(SAC.name, task, on_accelerator, {"initial_temperature": 0.1})
    return SAC(**options), steps


def td3(task: str, on_accelerator: bool) -> tuple[TD3, int]:
    """TD3's settings, and their budget."""
    options, steps = _settings(TD3.name, task, on_accelerator, {"exploration_std": 0.2})
    return TD3(**options), steps


def mfpo(task: str, on_accelerator: bool) -> tuple[MFPO, int]:
    """MFPO's settings, and their budget."""
    own = value_support(task) | ({} if on_accelerator else _SMALL_MFPO)
    options, steps = _settings(MFPO.name, task, on_accelerator, own)
    sizes = LayerNormMLP().hidden_sizes if on_accelerator else options["actor"].hidden_sizes
    options["actor"] = options["critic"] = LayerNormMLP(hidden_sizes=sizes)
    options["batch_size"] //= 2
    return MFPO(**options), steps


def value_support(task: str) -> dict[str, Any]:
    """The ends of MFPO's atoms. For a task that is not built in, they follow its returns."""
    if task == OTHER_TASK:
        return {}
    low, high = _SUPPORTS.get(task, _UNIT_REWARD_SUPPORT)
    return {"min_value": low, "max_value": high}


def check_continuous(method: str, task: str) -> None:
    """Refuses a built-in task with discrete actions, without loading any task."""
    if task not in _TASKS:
        raise discrete_actions(method, task)


def _settings(
    name: str, task: str, on_accelerator: bool, own: dict[str, Any]
) -> tuple[dict[str, Any], int]:
    check_continuous(name.upper(), task)
    steps, changes = _TASKS[task]
    options = _CPU | own | changes
    if on_accelerator:
        options |= _ACCELERATOR
        least = least_steps(task, options["num_envs"], 2 if name == MFPO.name else 1)
        options["steps"] = max(_ACCELERATOR_BUDGET_FACTOR * steps, least)
    else:
        options |= _TUNED_ON_CPU.get((name, task), {})
    layers = MLP(hidden_sizes=(options.pop("width"),) * 2, activation=options.pop("activation"))
    steps = options.pop("steps", steps)
    return {**options, "actor": layers, "critic": layers}, steps
