"""The built-in control tasks, by name."""

from collections.abc import Callable
from functools import partial

from jaxrl.core import ConfigError, Environment
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.tasks import classic, gymnasium_v5, locomotion, pendulums, points, reaching
from jaxrl.envs.tasks.cue_recall import CueRecall
from jaxrl.envs.tasks.quadruped import quadruped
from jaxrl.envs.tasks.thin_ice import thin_ice

# What defines a task of a given name, and its line in `jaxrl list`.
_Definition = tuple[Callable[[str], MujocoTask], str]

_PLAYGROUND_TASKS: dict[str, _Definition] = {
    "AcrobotSwingup": (pendulums.acrobot, "Swing up a double pendulum with a motor at its elbow."),
    "CartpoleBalance": (
        partial(pendulums.cartpole, swing_up=False),
        "Keep a pole upright on a cart.",
    ),
    "CartpoleSwingup": (
        partial(pendulums.cartpole, swing_up=True),
        "Swing up a pole on a cart, and keep it there.",
    ),
    "CheetahRun": (partial(locomotion.cheetah, speed=10), "Run with a planar cheetah."),
    "FingerSpin": (reaching.finger_spin, "Keep a body spinning with a finger."),
    "FingerTurnHard": (
        partial(reaching.finger_turn, target_radius=0.03),
        "Turn a body to a small target with a finger.",
    ),
    "FishSwim": (reaching.fish_swim, "Swim to a target in three dimensions."),
    "HopperHop": (partial(locomotion.hopper, speed=2), "Hop forward on one leg."),
    "HopperStand": (partial(locomotion.hopper, speed=0), "Stand up on one leg."),
    "HumanoidRun": (partial(locomotion.humanoid, speed=10), "Run with a humanoid of 21 motors."),
    "HumanoidStand": (partial(locomotion.humanoid, speed=0), "Stand with a humanoid of 21 motors."),
    "PendulumSwingup": (pendulums.pendulum, "Swing up a pendulum with a weak motor."),
    "ReacherEasy": (
        partial(reaching.reacher, target_radius=0.05),
        "Reach a large target with an arm of two links.",
    ),
    "WalkerRun": (partial(locomotion.walker, speed=8), "Run with a planar biped."),
    "WalkerStand": (partial(locomotion.walker, speed=0), "Stand up with a planar biped."),
    "WalkerWalk": (partial(locomotion.walker, speed=1), "Walk with a planar biped."),
}
_MUJOCO_TASKS: dict[str, _Definition] = {
    **_PLAYGROUND_TASKS,
    "Ant-v5": (gymnasium_v5.ant, "Run on four legs without falling."),
    "HalfCheetah-v5": (gymnasium_v5.half_cheetah, "Run with Gymnasium's planar cheetah."),
    "Hopper-v5": (gymnasium_v5.hopper, "Hop forward without falling."),
    "Humanoid-v5": (gymnasium_v5.humanoid, "Run with a humanoid of 17 motors without falling."),
    "Reacher-v5": (gymnasium_v5.reacher, "Reach a target with an arm, within 50 steps."),
    "Walker2d-v5": (gymnasium_v5.walker, "Run with a planar biped without falling."),
    "Quadruped": (quadruped, "Follow velocity commands on four legs, with noise and pushes."),
    "ThinIce": (thin_ice, "Push a puck across ice that may break if it rushes."),
}
_PLAIN_TASKS: dict[str, Callable[[], Environment]] = {
    "CartPole-v1": classic.CartPole,
    "Pendulum-v1": classic.Pendulum,
    "FourGoals": points.FourGoals,
    "Detour": points.Detour,
    "TwoHills": points.TwoHills,
    "CueRecall": CueRecall,
}


def _factory(name: str) -> Callable[[], MujocoTask]:
    define, summary = _MUJOCO_TASKS[name]
    factory = partial(define, name)
    factory.__doc__ = summary
    return factory


TASKS = {**{name: _factory(name) for name in _MUJOCO_TASKS}, **_PLAIN_TASKS}
# Not in the tasks' definitions, which users copy to change a reward.
SCORE_RANGES = dict.fromkeys(_PLAYGROUND_TASKS, (0.0, 1000.0))


def playground_names() -> tuple[str, ...]:
    """The tasks that MuJoCo Playground has too."""
    return tuple(_PLAYGROUND_TASKS)


def mujoco_names() -> tuple[str, ...]:
    """The tasks that have a MuJoCo model."""
    return tuple(_MUJOCO_TASKS)


def check_has_camera(task: str) -> None:
    """Refuses a built-in task that cannot be rendered, without loading it."""
    if task not in _MUJOCO_TASKS:
        raise ConfigError(
            f"{task} is no MuJoCo task of jaxrl's, so it has no pixels. Try CartpoleSwingup."
        )
