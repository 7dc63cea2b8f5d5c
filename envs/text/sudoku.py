"""Sudoku on a grid of 4 × 4."""

import functools
import itertools
import random
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from jaxrl.core import option
from jaxrl.envs.text import replies
from jaxrl.envs.text.puzzles import Puzzle, Puzzles

_CELLS, _BLANK = 16, "."
_BETWEEN_GRIDS = re.compile(r"4 ?[*x] ?4|(?<![\\\w])[a-zA-Z]{2,}(?![\w}])|[=→]")
_UNITS = [
    *(range(4 * row, 4 * row + 4) for row in range(4)),
    *(range(column, _CELLS, 4) for column in range(4)),
    *((corner, corner + 1, corner + 4, corner + 5) for corner in (0, 2, 8, 10)),
]


class Sudoku(Puzzles):
    """Fill in a Sudoku. Most puzzles have several solutions, and any of them is right."""

    has_one_answer: ClassVar[bool] = False

    levels: tuple[int, ...] = option((6, 5, 4, 3), "How many clues.", minimum=2, maximum=15)

    def draw(self, rng: random.Random, level: int) -> Puzzle:
        solution, shown = rng.choice(solutions()), rng.sample(range(_CELLS), level)
        clues = "".join(x if cell in shown else _BLANK for cell, x in enumerate(solution))
        return Puzzle(
            prompt=f"Complete this 4x4 Sudoku, given row by row, and reply with 16 digits: {clues}",
            terse_prompt=f"{clues}=",
            answer=solution,
            wrong_answer=solution[1] + solution[1:],
            essence=clues,
            details={"clues": clues},
        )

    def ends_with_answer(self, reply: str, example: Mapping[str, Any]) -> float:
        return float(any(_solves(grid, example) for grid in replies.final(reply, _grids)[-1:]))

    def has_answer(self, reply: str, example: Mapping[str, Any]) -> float:
        return float(any(_solves(grid, example) for grid in _grids(replies.all_of(reply))))


def _grids(text: str) -> list[str]:
    """The digits of each stretch without words that has enough for a grid."""
    stretches = (re.sub("[^0-9]", "", x) for x in _BETWEEN_GRIDS.split(text))
    return [digits for digits in stretches if len(digits) >= _CELLS]


def _solves(grid: str, example: Mapping[str, Any]) -> bool:
    return grid in solutions() and all(
        clue in (_BLANK, x) for clue, x in zip(example["clues"], grid, strict=True)
    )


@functools.cache
def solutions() -> list[str]:
    """All 288."""
    rows, grids = ["".join(row) for row in itertools.permutations("1234")], [""]
    for _ in range(4):
        grids = [grid + row for grid in grids for row in rows if _has_no_repeat(grid + row)]
    return grids


def _has_no_repeat(cells: str) -> bool:
    units = ([cells[x] for x in unit if x < len(cells)] for unit in _UNITS)
    return all(len(set(unit)) == len(unit) for unit in units)
