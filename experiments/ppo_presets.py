"""PPO's settings for each built-in task. docs/ppo.md says how far each was tuned."""

from typing import Any

from jaxrl.control import PPO, RecurrentPPO
from jaxrl.control.ppo.memory import Memory
from jaxrl.core.config import planned
from jaxrl.experiments.accelerator_budgets import least_steps
from jaxrl.nn.networks import MLP

OTHER_TASK = "other"
"""In every table of presets, whatever is not built in."""

_MILLION = 1_000_000
_SWING_UP = {"gamma": 0.995, "entropy_weight": 0.01}
_POINT = {"num_envs": 64, "batch_size": 256, "gamma": 0.95, "entropy_weight": 0.03}
# A rollout is one whole episode, so that gradients reach from the answer back to the cue.
_CUE = {
    "num_envs": 64,
    "unroll_length": 64,
    "stagger_resets": False,
    "gae_lambda": 0.0,
    "num_epochs": 1,
    "learning_rate": 3e-3,
    "entropy_weight": 0.03,
    "eval_episodes": 256,
}
_WIDE = {"actor": MLP(hidden_sizes=(128, 128)), "critic": MLP(hidden_sizes=(128, 128))}

# The budget on a CPU, and what differs from the defaults.
_TASKS: dict[str, tuple[int, dict[str, Any]]] = {
    "AcrobotSwingup": (10 * _MILLION, _SWING_UP),
    "CartpoleBalance": (_MILLION, {}),
    "CartpoleSwingup": (3 * _MILLION, _SWING_UP),
    "CheetahRun": (4 * _MILLION, {}),
    "FingerSpin": (4 * _MILLION, {"gamma": 0.95}),
    "FingerTurnHard": (10 * _MILLION, {}),
    "FishSwim": (10 * _MILLION, {}),
    "HopperHop": (10 * _MILLION, {}),
    "HopperStand": (10 * _MILLION, {}),
    "HumanoidRun": (20 * _MILLION, _WIDE),
    "HumanoidStand": (20 * _MILLION, _WIDE),
    "PendulumSwingup": (3 * _MILLION, _SWING_UP),
    "ReacherEasy": (2 * _MILLION, {}),
    "WalkerRun": (10 * _MILLION, {}),
    "WalkerStand": (2 * _MILLION, {}),
    "WalkerWalk": (4 * _MILLION, {}),
    "Ant-v5": (5 * _MILLION, {"initial_std": 0.5}),
    "HalfCheetah-v5": (2 * _MILLION, {}),
    "Hopper-v5": (_MILLION, {}),
    "Humanoid-v5": (10 * _MILLION, _WIDE),
    "Reacher-v5": (_MILLION, {}),
    "Walker2d-v5": (3 * _MILLION, {}),
    "ThinIce": (200_000, {"gamma": 0.95}),
    "CartPole-v1": (200_000, {}),
    "Pendulum-v1": (500_000, {"gamma": 0.95}),
    "FourGoals": (200_000, {"gamma": 0.9}),
    "Detour": (900_000, _POINT),
    "TwoHills": (200_000, _POINT),
    "CueRecall": (2 * _MILLION, _CUE),
    OTHER_TASK: (_MILLION, {}),
}

# An accelerator steps 2,048 simulations in little more time than 128. The rollout is 8 times as
# large, and so is the minibatch, so an iteration has as many updates.
_ACCELERATOR = {
    "num_envs": 2048,
    "unroll_length": 16,
    "batch_size": 4096,
    "actor": MLP(hidden_sizes=(128, 128)),
    "critic": MLP(hidden_sizes=(256, 256)),
    "eval_episodes": 128,
}
_RECURRENT_ON_ACCELERATOR = _ACCELERATOR | {"num_envs": 512, "unroll_length": 64}
_ACCELERATOR_BUDGET_FACTOR = 10


def for_task(task: str, on_accelerator: bool) -> tuple[PPO, int]:
    """The settings and their budget, over which the learning rate decays."""
    steps, options = _TASKS[task]
    if on_accelerator:
        steps, options = _on_accelerator(task, options | _ACCELERATOR)
    return PPO(decay_steps=planned(steps, steps=steps), **options), steps


def recurrent(memory: Memory, task: str, on_accelerator: bool) -> tuple[RecurrentPPO, int]:
    """The same for a policy with a memory, in rollouts of 64 steps."""
    steps, options = _TASKS[task]
    if on_accelerator:
        steps, options = _on_accelerator(task, options | _RECURRENT_ON_ACCELERATOR)
    return RecurrentPPO(memory=memory, decay_steps=planned(steps, steps=steps), **options), steps


def _on_accelerator(task: str, options: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    steps = _ACCELERATOR_BUDGET_FACTOR * _TASKS[task][0]
    return max(steps, least_steps(task, options["num_envs"])), options
