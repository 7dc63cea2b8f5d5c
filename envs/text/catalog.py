"""The built-in text tasks, by name."""

from jaxrl.envs.text.grids import KeyDoor, Sokoban
from jaxrl.envs.text.gym_tasks import ReasoningGym
from jaxrl.envs.text.knowledge import Facts, People
from jaxrl.envs.text.preferences import Guesses, Knapsack, Wordsmith
from jaxrl.envs.text.puzzles import Arithmetic, Countdown, Medley, RunningSum, Sorting
from jaxrl.envs.text.skills import Drafts, Routes
from jaxrl.envs.text.sudoku import Sudoku
from jaxrl.envs.text.user_data import Data

TASKS = {
    factory.__name__: factory
    for factory in (
        *(Arithmetic, Countdown, Sorting, RunningSum, Medley),
        *(KeyDoor, Sokoban, Knapsack, Wordsmith, Guesses),
        *(Sudoku, People, Routes, Drafts, Facts),
        *(ReasoningGym, Data),
    )
}
