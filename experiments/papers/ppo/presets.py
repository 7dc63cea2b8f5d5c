"""PPO's settings for each built-in task. docs/methods/ppo.md says how far each was tuned."""

from typing import Any

from jaxrl.control import PPO
from jaxrl.core import planned
from jaxrl.experiments.presets.accelerator import least_steps
from jaxrl.experiments.presets.method import OTHER_TASK, Method, Preset, Target
from jaxrl.nn.networks import MLP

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
_LEGGED = {
    "gamma": 0.97,
    "batch_size": 1024,
    "initial_std": 0.3,
    "entropy_weight": 0.005,
    "gae_lambda": 0.9,
    "eval_episodes": 32,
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
    "Quadruped": (3 * _MILLION, _WIDE | _LEGGED),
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
_ACCELERATOR: dict[str, Any] = {
    "num_envs": 2048,
    "unroll_length": 16,
    "batch_size": 4096,
    "actor": MLP(hidden_sizes=(128, 128)),
    "critic": MLP(hidden_sizes=(256, 256)),
    "eval_episodes": 128,
}
_ACCELERATOR_BUDGET_FACTOR = 10


def tuned(untuned: PPO, target: Target, **on_accelerator: Any) -> Preset:
    """The learning rate decays over the budget."""
    steps, options = _TASKS[target.task]
    if not target.on_cpu:
        options = options | _ACCELERATOR | on_accelerator
        least = least_steps(target.task, options["num_envs"])
        steps = max(_ACCELERATOR_BUDGET_FACTOR * steps, least)
    algorithm = untuned.replace(decay_steps=planned(steps, steps=steps), **options)
    return Preset(algorithm=algorithm, steps=steps)


ppo = Method(defaults=PPO, preset=lambda target: tuned(PPO(), target))
