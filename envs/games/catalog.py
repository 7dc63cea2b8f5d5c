"""The built-in games, by name."""

from jaxrl.envs.games.beach_bar import BeachBar
from jaxrl.envs.games.classic import ClassicBeachBar, RockPaperScissors, SusceptibleInfected
from jaxrl.envs.games.linear_quadratic import LinearQuadratic
from jaxrl.envs.games.macroeconomy import Macroeconomy

TASKS = {
    game.__name__: game
    for game in (
        *(LinearQuadratic, BeachBar, Macroeconomy),
        *(ClassicBeachBar, SusceptibleInfected, RockPaperScissors),
    )
}
