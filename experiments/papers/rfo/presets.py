"""SHAC and RFO on each built-in task. docs/methods/rfo.md says how far each setting was tuned."""

from typing import Any

from jaxrl.control import RFO, SHAC
from jaxrl.core import planned
from jaxrl.experiments.presets.method import Method, Preset, Target
from jaxrl.experiments.presets.off_policy import check_continuous
from jaxrl.nn.networks import MLP, LayerNormMLP

# A step costs a CPU dozens of simulations, so it makes many updates from small windows.
_CPU: dict[str, Any] = {
    "num_envs": 16,
    "unroll_length": 16,
    "batch_size": 64,
    "num_epochs": 4,
    "critic_learning_rate": 3e-3,
    "actor": LayerNormMLP(hidden_sizes=(64, 64), activation="silu"),
    "critic": MLP(activation="silu"),
    "eval_episodes": 8,
}
_STEPS_ON_CPU, _STEPS_ON_ACCELERATOR = 1_000_000, 4_096_000
_SWING_UP = {
    "unroll_length": 32,
    "batch_size": 128,
    "learning_rate": 1e-2,
    "critic_learning_rate": 5e-3,
}
_POINT = {
    "batch_size": 128,
    "learning_rate": 3e-3,
    "critic_learning_rate": 2e-3,
    "gamma": 0.95,
    "actor": LayerNormMLP(hidden_sizes=(32, 32), activation="silu"),
    "critic": MLP(hidden_sizes=(32, 32), activation="silu"),
}

# The budget on a CPU, and what differs from `_CPU`, for the tasks that differ.
_TASKS: dict[str, tuple[int, dict[str, Any]]] = {
    "AcrobotSwingup": (1_000_000, _SWING_UP),
    "CartpoleBalance": (100_000, _SWING_UP),
    "CartpoleSwingup": (300_000, _SWING_UP),
    "CheetahRun": (300_000, {}),
    "Pendulum-v1": (200_000, _SWING_UP),
    **dict.fromkeys(("FourGoals", "Detour", "TwoHills"), (60_000, _POINT)),
}
# What then differs for one method. On TwoHills both start from the same noise.
_OWN: dict[tuple[str, str], dict[str, Any]] = {
    ("shac", "CheetahRun"): {"num_envs": 8, "unroll_length": 32, "learning_rate": 1e-3},
    ("shac", "TwoHills"): {"initial_std": 1.0},
    ("rfo", "TwoHills"): {"past_weight": 0.2, "uniform_weight": 0.2},
}


def _preset(kind: type[SHAC | RFO], target: Target) -> Preset:
    check_continuous(kind.__name__, target.task)
    steps, changes = _TASKS.get(target.task, (_STEPS_ON_CPU, {}))
    options = _CPU | changes | _OWN.get((kind.name, target.task), {})
    if not target.on_cpu:
        steps, options = _STEPS_ON_ACCELERATOR, {"eval_episodes": 128}
    return Preset(algorithm=kind(decay_steps=planned(steps, steps=steps), **options), steps=steps)


shac = Method(defaults=SHAC, preset=lambda target: _preset(SHAC, target))
rfo = Method(defaults=RFO, preset=lambda target: _preset(RFO, target))
