from .factory import make as make
from .games.beach_bar import BeachBar as BeachBar
from .games.classic import (
    ClassicBeachBar as ClassicBeachBar,
    RockPaperScissors as RockPaperScissors,
    SusceptibleInfected as SusceptibleInfected,
)
from .games.linear_quadratic import LinearQuadratic as LinearQuadratic
from .games.macroeconomy import Macroeconomy as Macroeconomy
from .physics.state import Physics as Physics
from .physics.task import MujocoTask as MujocoTask
from .pixels.environment import Pixels as Pixels
from .registry import names as names
from .tabular import TabularMDP as TabularMDP
