"""The built-in tabular MDPs. Each is a record of options that builds its tables."""

import abc
from typing import ClassVar

import numpy as np

from jaxrl.core import Config, describe, option
from jaxrl.risk.mdp import TabularMDP

_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
_LONGEST_SIDE = 32


class TabularTaskFactory(Config, abc.ABC):
    """What it takes to build a built-in MDP again."""

    task: ClassVar[str]

    gamma: float = option(0.9, "Discount factor.", above=0, maximum=1)

    @abc.abstractmethod
    def tables(self) -> TabularMDP:
        """The MDP."""

    def build(self) -> TabularMDP:
        """The MDP, with these options in its description."""
        mdp = self.tables()
        vars(mdp)["options"] = {name: x for name, x in describe(self).items() if name != "type"}
        return mdp


class CraterWalk(TabularTaskFactory):
    """Walk from the bottom left to the bottom right, past a crater between the two.

    States count along rows from the top left. The actions are up, right, down and left.
    """

    task: ClassVar[str] = "CraterWalk"

    rows: int = option(4, "Rows of the grid.", minimum=1, maximum=_LONGEST_SIDE)
    columns: int = option(5, "Columns of the grid.", minimum=3, maximum=_LONGEST_SIDE)
    slip: float = option(0.25, "The chance of one of the other moves.", minimum=0, maximum=1)
    crater_cost: float = option(10.0, "What a step from the crater costs extra.", minimum=0)

    def tables(self) -> TabularMDP:
        count = self.rows * self.columns
        start, goal = count - self.columns, count - 1
        row, column = np.divmod(np.arange(count), self.columns)
        transitions = np.zeros((count, len(_MOVES), count))
        for move, (down, right) in enumerate(_MOVES):
            place = (row + down, column + right)
            reached = np.ravel_multi_index(place, (self.rows, self.columns), mode="clip")
            chances = np.where(np.arange(len(_MOVES)) == move, 1 - self.slip, self.slip / 3)
            transitions[np.arange(count), :, reached] += chances
        rewards = np.full((count, len(_MOVES)), -1.0)
        rewards[start + self.columns // 2] -= self.crater_cost
        transitions[goal], rewards[goal] = np.arange(count) == goal, 0
        return TabularMDP(transitions, rewards, self.gamma, start, name=self.task)


class ToyText(TabularTaskFactory):
    """One of Gymnasium's tables, with Gymnasium's own settings."""

    def tables(self) -> TabularMDP:
        import gymnasium  # Late, so that other tasks start without it.

        return TabularMDP.from_gymnasium(gymnasium.make(self.task), gamma=self.gamma)


_TOY_TEXT = {
    "FrozenLake-v1": "The slippery 4 × 4 lake.",
    "FrozenLake8x8-v1": "The slippery 8 × 8 lake.",
    "CliffWalking-v1": "The cliff, without chance.",
    "CliffWalkingSlippery-v1": "The cliff, where two moves in three go sideways.",
    "Taxi-v4": "Fetch and deliver a passenger, from a random start.",
}
TASKS = {"CraterWalk": CraterWalk} | {
    name: type(name, (ToyText,), {"task": name, "__doc__": doc, "__module__": __name__})
    for name, doc in _TOY_TEXT.items()
}
