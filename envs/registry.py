"""The built-in tasks, by name."""

import copy
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, overload

from jaxrl.config import Config, checked
from jaxrl.environment import Environment
from jaxrl.envs.games.beach_bar import BeachBar
from jaxrl.envs.games.classic import ClassicBeachBar, RockPaperScissors, SusceptibleInfected
from jaxrl.envs.games.linear_quadratic import LinearQuadratic
from jaxrl.envs.games.macroeconomy import Macroeconomy
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.envs.physics.environment import MujocoEnv
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.pixels.environment import PixelEnv, Pixels
from jaxrl.envs.tabular import RECIPES
from jaxrl.envs.tasks import classic, gymnasium_v5, locomotion, pendulums, points, reaching
from jaxrl.envs.tasks.cue_recall import CueRecall
from jaxrl.envs.tasks.thin_ice import thin_ice
from jaxrl.envs.text.gym_tasks import ReasoningGym
from jaxrl.envs.text.puzzles import Arithmetic, Countdown, Sorting
from jaxrl.envs.text.recipe import TextRecipe
from jaxrl.envs.text.user_data import Data
from jaxrl.errors import ConfigError, unknown_name
from jaxrl.llm import TextTask
from jaxrl.mean_field import MeanFieldGame
from jaxrl.problem import SHARED_IDENTITY
from jaxrl.risk.mdp import TabularMDP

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
TabularName = Literal[
    "CraterWalk",
    "FrozenLake-v1",
    "FrozenLake8x8-v1",
    "CliffWalking-v1",
    "CliffWalkingSlippery-v1",
    "Taxi-v4",
]
TEXT_RECIPES: dict[str, Callable[..., TextRecipe]] = {
    recipe.__name__: recipe for recipe in (Arithmetic, Countdown, Sorting, ReasoningGym, Data)
}
TextName = Literal["Arithmetic", "Countdown", "Sorting", "ReasoningGym", "Data"]
_FAMILIES = {
    "control": (*_MUJOCO_TASKS, *_PLAIN_TASKS),
    "mean_field": tuple(GAMES),
    "tabular": tuple(RECIPES),
    "text": tuple(TEXT_RECIPES),
}

# Users' own tasks may already bear the name of one that was built in later.
_RESERVED_NAMES = frozenset(_FAMILIES["control"]) - {"ThinIce", "CueRecall"}


def names(family: str = "control") -> tuple[str, ...]:
    """The names that `make` accepts: `control`, `mean_field`, `tabular`, `text` or `all`."""
    if family == "all":
        return sum(_FAMILIES.values(), ())
    if family not in _FAMILIES:
        raise unknown_name("family", family, (*_FAMILIES, "all"))
    return _FAMILIES[family]


def playground_names() -> tuple[str, ...]:
    """The tasks that MuJoCo Playground has too."""
    return tuple(_PLAYGROUND_TASKS)


def mujoco_names() -> tuple[str, ...]:
    """The tasks that have a MuJoCo model."""
    return tuple(_MUJOCO_TASKS)


def check_has_camera(task: str) -> None:
    """Refuses a built-in task that cannot be filmed, without loading it."""
    if task not in _MUJOCO_TASKS:
        raise ConfigError(f"{task} is no MuJoCo task, so it has no pixels. Try CartpoleSwingup.")


def default_options(task: str) -> Config | None:
    """The options of a game, a tabular MDP or a text task. Other tasks have none."""
    kind = GAMES.get(task) or RECIPES.get(task) or TEXT_RECIPES.get(task)
    return kind() if kind else None


@overload
def make(task: GameName, **options: Any) -> MeanFieldGame: ...
@overload
def make(task: TabularName, **options: Any) -> TabularMDP: ...
@overload
def make(task: TextName, **options: Any) -> TextTask: ...
@overload
def make(task: str | MujocoTask, **options: Any) -> Environment: ...
def make(
    task: str | MujocoTask,
    *,
    physics: str = "auto",
    solver: str | None = None,
    solver_iterations: int | None = None,
    pixels: Pixels | None = None,
    **options: Any,
) -> Environment | MeanFieldGame | TextTask:
    """A built-in task or your own as an `Environment`, or a `MeanFieldGame` or `TextTask`.

    Args:
      task: One of `names("all")`, or a `MujocoTask`.
      physics: `c` (MuJoCo's C engine), `mjx`, `warp`, or `auto` for the fastest on this device.
        Tasks in plain JAX have no engine, and ignore it.
      solver: `newton`, `cg` or `pgs`, in place of the model's own. This changes the task.
      solver_iterations: A limit in place of the model's own. This changes the task too.
      pixels: Makes a MuJoCo task's observations the frames of a camera.
      **options: The sizes and constants of a game, a tabular MDP or a text task.
    """
    engine = resolve_engine(physics)
    solver = checked("solver", solver, Literal["newton", "cg", "pgs"] | None)
    solver_iterations = checked("solver_iterations", solver_iterations, int | None, minimum=1)
    if not isinstance(task, MujocoTask) and task not in names("all"):
        raise unknown_name("task", task, names("all"))
    if checked("pixels", pixels, Pixels | None) and not isinstance(task, MujocoTask):
        check_has_camera(task)
    if options and task not in (*GAMES, *RECIPES, *TEXT_RECIPES):
        raise ConfigError(
            f"Only games, tabular MDPs and text tasks have options, so {', '.join(options)} "
            "cannot be set here."
        )
    if isinstance(task, MujocoTask):
        if task.name in _RESERVED_NAMES:
            raise ConfigError(f"{task.name} is the name of a built-in task. Give yours another.")
        env = MujocoEnv(task, engine, solver, solver_iterations)
        return PixelEnv(env, pixels) if pixels else env
    if task not in _MUJOCO_TASKS and (solver or solver_iterations):
        raise ConfigError(f"{task} is written in plain JAX, and has no solver to set.")
    if task in GAMES:
        return GAMES[task](**options)
    if task in TEXT_RECIPES:
        return TEXT_RECIPES[task](**options).build()
    if task in RECIPES:
        mdp: TabularMDP = RECIPES[task](**options).build()
        return mdp
    original = _built_in(task, engine, solver, solver_iterations, pixels)
    original.describe()  # Raises if its model was edited.
    return copy.copy(original)


@functools.cache
def _built_in(
    name: str, engine: str, solver: str | None, iterations: int | None, pixels: Pixels | None
) -> Environment:
    """Cached, so that all copies share their engine and their compiled programs."""
    if name in _PLAIN_TASKS:
        env = _PLAIN_TASKS[name]()
    else:
        simulated = MujocoEnv(_MUJOCO_TASKS[name](name), engine, solver, iterations)
        env = PixelEnv(simulated, pixels) if pixels else simulated
    vars(env)[SHARED_IDENTITY] = object()
    return env
