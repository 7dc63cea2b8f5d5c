"""What the accelerator presets of the control tasks share."""

from typing import Any

from jaxrl.runner.plan.budget import TRAINING_STEPS_FOR_EACH_OF_EVALUATION

# A GPU waits for the host a few times in each iteration, so an iteration takes many steps.
_UNROLL_LENGTH = 16
_USUAL_EPISODE_LENGTH = 1000
_EPISODE_LENGTHS = {
    "CartPole-v1": 500,
    "Quadruped": 500,
    "Pendulum-v1": 200,
    "CueRecall": 64,
    "Reacher-v5": 50,
    "ThinIce": 40,
    **dict.fromkeys(("FourGoals", "Detour", "TwoHills"), 30),
}


def least_steps(task: str, num_envs: int, episodes_in_sequence: int = 1) -> int:
    """The budget of which the last evaluation alone takes a tenth of the sequential steps."""
    length = episodes_in_sequence * _EPISODE_LENGTHS.get(task, _USUAL_EPISODE_LENGTH)
    return TRAINING_STEPS_FOR_EACH_OF_EVALUATION * length * num_envs


def replaying(num_envs: int, updates_a_step: int) -> dict[str, Any]:
    """The sizes of an iteration, for a method that learns from replay."""
    updates = _UNROLL_LENGTH * updates_a_step
    return {"num_envs": num_envs, "unroll_length": _UNROLL_LENGTH, "num_updates": updates}
