"""The built-in tasks, by name."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from jaxrl.core.config import Config
from jaxrl.core.environment import Environment
from jaxrl.core.errors import ConfigError, unknown_name
from jaxrl.envs.games.beach_bar import BeachBar
from jaxrl.envs.games.classic import ClassicBeachBar, RockPaperScissors, SusceptibleInfected
from jaxrl.envs.games.linear_quadratic import LinearQuadratic
from jaxrl.envs.games.macroeconomy import Macroeconomy
from jaxrl.envs.physics.dynamics import Dynamics
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.tabular import RECIPES
from jaxrl.envs.tasks import classic, gymnasium_v5, locomotion, pendulums, points, reaching
from jaxrl.envs.tasks.cue_recall import CueRecall
from jaxrl.envs.tasks.thin_ice import thin_ice
from jaxrl.envs.text.factory import TextTaskFactory
from jaxrl.envs.text.grids import KeyDoor, Sokoban
from jaxrl.envs.text.gym_tasks import ReasoningGym
from jaxrl.envs.text.knowledge import Facts, People
from jaxrl.envs.text.preferences import Guesses, Knapsack, Wordsmith
from jaxrl.envs.text.puzzles import Arithmetic, Countdown, Medley, RunningSum, Sorting
from jaxrl.envs.text.skills import Drafts, Routes
from jaxrl.envs.text.sudoku import Sudoku
from jaxrl.envs.text.user_data import Data
from jaxrl.mean_field import MeanFieldGame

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
TEXT_RECIPES: dict[str, Callable[..., TextTaskFactory]] = {
    recipe.__name__: recipe
    for recipe in (
        *(Arithmetic, Countdown, Sorting, RunningSum, Medley),
        *(KeyDoor, Sokoban, Knapsack, Wordsmith, Guesses),
        *(Sudoku, People, Routes, Drafts, Facts),
        *(ReasoningGym, Data),
    )
}
TextName = Literal[
    "Arithmetic",
    "Countdown",
    "Sorting",
    "RunningSum",
    "Medley",
    "KeyDoor",
    "Sokoban",
    "Knapsack",
    "Wordsmith",
    "Guesses",
    "Sudoku",
    "People",
    "Routes",
    "Drafts",
    "Facts",
    "ReasoningGym",
    "Data",
]
_FAMILIES = {
    "control": (*_MUJOCO_TASKS, *_PLAIN_TASKS),
    "mean_field": tuple(GAMES),
    "tabular": tuple(RECIPES),
    "text": tuple(TEXT_RECIPES),
}

# Users' own tasks may already bear the name of one that was built in later.
RESERVED_NAMES = frozenset(_FAMILIES["control"]) - {"ThinIce", "CueRecall"}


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
        raise ConfigError(
            f"{task} is no MuJoCo task of jaxrl's, so it has no pixels. Try CartpoleSwingup."
        )


def default_options(task: str) -> Config | None:
    """Those of a built-in task, unless it is a control task in plain JAX."""
    kind = GAMES.get(task) or RECIPES.get(task) or TEXT_RECIPES.get(task)
    return kind() if kind else Dynamics() if task in _MUJOCO_TASKS else None


def simulated_task(name: str) -> MujocoTask | None:
    """The definition of a built-in MuJoCo task."""
    return _MUJOCO_TASKS[name](name) if name in _MUJOCO_TASKS else None


def build_unsimulated(name: str, options: dict[str, Any]) -> Any:
    """A built-in task that has no MuJoCo model."""
    if name in GAMES:
        return GAMES[name](**options)
    if name in _PLAIN_TASKS:
        if options:
            raise ConfigError(f"{name} has no options, so {', '.join(options)} cannot be set.")
        return _PLAIN_TASKS[name]()
    return (RECIPES | TEXT_RECIPES)[name](**options).build()
