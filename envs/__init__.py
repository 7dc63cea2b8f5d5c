"""Problems to train on. Import this package as `jaxrl.envs`."""

from jaxrl.envs.factory import make
from jaxrl.envs.games.beach_bar import BeachBar
from jaxrl.envs.games.classic import ClassicBeachBar, RockPaperScissors, SusceptibleInfected
from jaxrl.envs.games.linear_quadratic import LinearQuadratic
from jaxrl.envs.games.macroeconomy import Macroeconomy
from jaxrl.envs.physics.state import Physics
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.pixels.environment import Pixels
from jaxrl.envs.registry import names
from jaxrl.risk.mdp import TabularMDP

__all__ = [
    "BeachBar",
    "ClassicBeachBar",
    "LinearQuadratic",
    "Macroeconomy",
    "MujocoTask",
    "Physics",
    "Pixels",
    "RockPaperScissors",
    "SusceptibleInfected",
    "TabularMDP",
    "make",
    "names",
]
