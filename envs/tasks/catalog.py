"""The built-in control tasks, by name."""

from collections.abc import Callable
from functools import partial

from jaxrl.core import ConfigError, Environment
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.tasks import classic, gymnasium_v5, locomotion, pendulums, points, reaching
from jaxrl.envs.tasks.cue_recall import CueRecall
from jaxrl.envs.tasks.thin_ice import thin_ice

_PLAYGROUND_TASKS: dict[str, Callable[[str], MujocoTask]] = {
    "AcrobotSwingup": pendulums.acrobot,
    "CartpoleBalance": partial(pendulums.cartpole, swing_up=False),
    "CartpoleSwingup": partial(pendulums.cartpole, swing_up=True),
    "CheetahRun": partial(locomotion.cheetah, speed=10),
    "FingerSpin": reaching.finger_spin,
    "FingerTurnHard": partial(reaching.finger_turn, target_radius=0.03),
    "FishSwim": reaching.fish_swim,
    "HopperHop": partial(locomotion.hopper, speed=2),
    "HopperStand": partial(locomotion.hopper, speed=0),
    "HumanoidRun": partial(locomotion.humanoid, speed=10),
    "HumanoidStand": partial(locomotion.humanoid, speed=0),
    "PendulumSwingup": pendulums.pendulum,
    "ReacherEasy": partial(reaching.reacher, target_radius=0.05),
    "WalkerRun": partial(locomotion.walker, speed=8),
    "WalkerStand": partial(locomotion.walker, speed=0),
    "WalkerWalk": partial(locomotion.walker, speed=1),
}
_MUJOCO_TASKS: dict[str, Callable[[str], MujocoTask]] = {
    **_PLAYGROUND_TASKS,
    "Ant-v5": gymnasium_v5.ant,
    "HalfCheetah-v5": gymnasium_v5.half_cheetah,
    "Hopper-v5": gymnasium_v5.hopper,
    "Humanoid-v5": gymnasium_v5.humanoid,
    "Reacher-v5": gymnasium_v5.reacher,
    "Walker2d-v5": gymnasium_v5.walker,
    "ThinIce": thin_ice,
}
_PLAIN_TASKS: dict[str, Callable[[], Environment]] = {
    "CartPole-v1": classic.CartPole,
    "Pendulum-v1": classic.Pendulum,
    "FourGoals": points.FourGoals,
    "Detour": points.Detour,
    "TwoHills": points.TwoHills,
    "CueRecall": CueRecall,
}
TASKS = {
    **{name: partial(define, name) for name, define in _MUJOCO_TASKS.items()},
    **_PLAIN_TASKS,
}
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
