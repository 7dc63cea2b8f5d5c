"""The built-in tasks, by name."""

import copy
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, overload

from jaxrl.config import checked
from jaxrl.environment import Environment
from jaxrl.envs.games.beach_bar import BeachBar
from jaxrl.envs.games.classic import ClassicBeachBar, RockPaperScissors, SusceptibleInfected
from jaxrl.envs.games.linear_quadratic import LinearQuadratic
from jaxrl.envs.games.macroeconomy import Macroeconomy
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.envs.physics.environment import MujocoEnv
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.tasks import classic, gymnasium_v5, locomotion, pendulums, points, reaching
from jaxrl.errors import ConfigError, unknown_name
from jaxrl.mean_field import MeanFieldGame
from jaxrl.problem import SHARED_IDENTITY

_MUJOCO_TASKS: dict[str, Callable[[str], MujocoTask]] = {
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
    "Ant-v5": gymnasium_v5.ant,
    "HalfCheetah-v5": gymnasium_v5.half_cheetah,
    "Hopper-v5": gymnasium_v5.hopper,
    "Humanoid-v5": gymnasium_v5.humanoid,
    "Reacher-v5": gymnasium_v5.reacher,
    "Walker2d-v5": gymnasium_v5.walker,
}
_PLAIN_TASKS: dict[str, Callable[[], Environment]] = {
    "CartPole-v1": classic.CartPole,
    "Pendulum-v1": classic.Pendulum,
    "FourGoals": points.FourGoals,
    "Detour": points.Detour,
    "TwoHills": points.TwoHills,
}
GAMES: dict[str, Callable[..., MeanFieldGame]] = {
    game.__name__: game
    for game in (
        LinearQuadratic,
        BeachBar,
        Macroeconomy,
        ClassicBeachBar,
        SusceptibleInfected,
        RockPaperScissors,
    )
}
GameName = Literal[
    "LinearQuadratic",
    "BeachBar",
    "Macroeconomy",
    "ClassicBeachBar",
    "SusceptibleInfected",
    "RockPaperScissors",
]
_FAMILIES = {"control": (*_MUJOCO_TASKS, *_PLAIN_TASKS), "mean_field": tuple(GAMES)}


def names(family: str = "control") -> tuple[str, ...]:
    """The names that `make` accepts: those of `control`, of `mean_field`, or `all`."""
    if family == "all":
        return sum(_FAMILIES.values(), ())
    if family not in _FAMILIES:
        raise unknown_name("family", family, (*_FAMILIES, "all"))
    return _FAMILIES[family]


def playground_names() -> tuple[str, ...]:
    """The tasks that MuJoCo Playground has too. Gymnasium's carry a version in their names."""
    return tuple(name for name in _MUJOCO_TASKS if "-v" not in name)


@overload
def make(task: GameName, **options: Any) -> MeanFieldGame: ...
@overload
def make(task: str | MujocoTask, **options: Any) -> Environment: ...
def make(
    task: str | MujocoTask,
    *,
    physics: str = "auto",
    solver: str | None = None,
    solver_iterations: int | None = None,
    **options: Any,
) -> Environment | MeanFieldGame:
    """A built-in task or one of your own as an `Environment`, or a built-in `MeanFieldGame`.

    Args:
      task: One of `names("all")`, or a `MujocoTask`.
      physics: `c` (MuJoCo's C engine), `mjx`, `warp`, or `auto` for the fastest on this device.
        Tasks in plain JAX have no engine, and ignore it.
      solver: `newton`, `cg` or `pgs`, in place of the model's own. This changes the task.
      solver_iterations: A limit in place of the model's own. This changes the task too.
      **options: The sizes and constants of a game.
    """
    engine = resolve_engine(physics)
    solver = checked("solver", solver, Literal["newton", "cg", "pgs"] | None)
    solver_iterations = checked("solver_iterations", solver_iterations, int | None, minimum=1)
    if not isinstance(task, MujocoTask) and task not in names("all"):
        raise unknown_name("task", task, names("all"))
    if options and task not in names("mean_field"):
        raise ConfigError(f"Only games have options, so {', '.join(options)} cannot be set here.")
    if isinstance(task, MujocoTask):
        if task.name in names():
            raise ConfigError(f"{task.name} is the name of a built-in task. Give yours another.")
        return MujocoEnv(task, engine, solver, solver_iterations)
    if task not in _MUJOCO_TASKS and (solver or solver_iterations):
        raise ConfigError(f"{task} is written in plain JAX, and has no solver to set.")
    if task in GAMES:
        return GAMES[task](**options)
    original = _built_in(task, engine, solver, solver_iterations)
    original.describe()  # Raises if its model was edited.
    return copy.copy(original)


@functools.cache
def _built_in(name: str, engine: str, solver: str | None, iterations: int | None) -> Environment:
    """Cached, so that all copies share their engine and their compiled programs."""
    env = (
        _PLAIN_TASKS[name]()
        if name in _PLAIN_TASKS
        else MujocoEnv(_MUJOCO_TASKS[name](name), engine, solver, iterations)
    )
    vars(env)[SHARED_IDENTITY] = object()
    return env
