"""Games of several turns on a small grid. A state is its own observation: rows of characters."""

import abc
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from jaxrl.core import ConfigError, option
from jaxrl.envs.text.factory import Generated, is_held_out
from jaxrl.llm import TextEnvironment, TextTask, Turn
from jaxrl.llm.tasks.answers import final_answer
from jaxrl.llm.tasks.environment import followed_by
from jaxrl.llm.tasks.examples import Example

_MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_MOVE = re.compile(rf"\b(?:{'|'.join(_MOVES)})\b")
_MOVABLE = re.compile("[AKX]")
_SUCCESS = 10.0
_DRAWS_THAT_EXHAUST = 5000


class GridGame(TextEnvironment):
    """The action is the last of the words up, down, left and right in a reply's final answer."""

    max_new_tokens, score_range = 8, (0.0, _SUCCESS)

    def __init__(self, max_turns: int = 12, history: int = 0) -> None:
        self.max_turns, self.history = max_turns, history

    @abc.abstractmethod
    def moved(self, grid: str, offset: int) -> tuple[str, bool]:
        """The grid after a step of so many characters, and whether that has won."""

    def reset(self, example: Mapping[str, Any]) -> tuple[str, str]:
        return example["grid"], example["grid"]

    def step(self, state: str, reply: str) -> Turn:
        if not (moves := _MOVE.findall(final_answer(reply).lower())):
            return Turn(state=state, observation=state, is_valid=False)
        grid, has_won = self._after(state, moves[-1])
        return Turn(state=grid, observation=grid, reward=_SUCCESS * has_won, is_over=has_won)

    def solution(self, grid: str) -> list[str]:
        """A shortest one, or nothing if there is none within the turns."""
        seen, paths = {grid}, [(grid, list[str]())]
        for now, path in paths:
            for move in _MOVES if len(path) < self.max_turns else ():
                after, has_won = self._after(now, move)
                if has_won:
                    return [*path, move]
                if after not in seen:
                    seen.add(after)
                    paths.append((after, [*path, move]))
        return []

    def _after(self, grid: str, move: str) -> tuple[str, bool]:
        down, right = _MOVES[move]
        return self.moved(grid, down * (grid.index("\n") + 1) + right)


class KeyDoorGame(GridGame):
    """A is the player, or B with the key K. D is the door, and # a wall."""

    def moved(self, grid: str, offset: int) -> tuple[str, bool]:
        place = max(grid.find("A"), grid.find("B"))
        player, ahead = grid[place], _cell(grid, place + offset)
        if ahead == "#" or (ahead == "D" and player == "A"):
            return grid, False
        changes = {place: ".", place + offset: "B" if ahead == "K" else player}
        return _with_cells(grid, changes), ahead == "D"


class SokobanGame(GridGame):
    """A is the player, X a box and O a target. On a target they are a and x. # is a wall."""

    def moved(self, grid: str, offset: int) -> tuple[str, bool]:
        def holding(place: int, thing: str) -> str:
            is_target = grid[place] in "Oax"
            return {".": "O", "A": "a", "X": "x"}[thing] if is_target else thing

        place = max(grid.find("A"), grid.find("a"))
        ahead, beyond = (_cell(grid, place + steps * offset) for steps in (1, 2))
        if ahead == "#" or (ahead in "Xx" and beyond not in ".O"):
            return grid, False
        things = enumerate(".AX" if ahead in "Xx" else ".A")
        grid = _with_cells(grid, {(at := place + k * offset): holding(at, x) for k, x in things})
        return grid, "X" not in grid


def _cell(grid: str, place: int) -> str:
    return grid[place] if 0 <= place < len(grid) and grid[place] != "\n" else "#"


def _with_cells(grid: str, changes: Mapping[int, str]) -> str:
    for place, cell in changes.items():
        grid = grid[:place] + cell + grid[place + 1 :]
    return grid


class Grids(Generated):
    """Random layouts that can be won within the turns. Winning earns 10, and nothing else does."""

    train_size: int = option(1024, "The most training layouts.", minimum=1, maximum=100_000)
    held_out_size: int = option(256, "The most held-out ones.", minimum=1, maximum=100_000)
    size: int = option(4, "The side of the grid.", minimum=2, maximum=8)
    walls: int = option(2, "The cells that block.", minimum=0)
    max_turns: int = option(12, "The most turns of an episode.", minimum=2, maximum=100)
    history: int = option(0, "The earlier turns that a prompt shows.", minimum=0)
    solver_noise: float | None = option(
        None, "For SFT: a solver's turns, with this share of random moves.", minimum=0, maximum=1
    )
    split: Literal["map", "start"] = option(
        "map", "Hold out whole maps, or starts, some of which training can reach.", earlier="start"
    )

    @abc.abstractmethod
    def rules(self) -> tuple[GridGame, str, str]:
        """The game, the cells to scatter besides the walls, and what to tell a model."""

    def validate(self) -> None:
        if self.walls + len(self.rules()[1]) > self.size**2:
            raise ConfigError(f"With walls={self.walls}, a grid of size={self.size} is too full.")

    def task(self) -> TextTask:
        sides = self._layouts(self.train_size, False), self._layouts(self.held_out_size, True)
        game, _, rules = self.rules()
        prompt = f"{rules} Reply with one move: up, down, left or right."
        if self.solver_noise is None:
            starts = ([_example(prompt, grid) for grid in side] for side in sides)
            return TextTask(*starts, environment=game, exact=self.exact)
        rng = random.Random(self.data_seed)
        held_out = {grid: move for x in sides[1] for grid, move in self._solve(rng, game, x)}
        train = [turn for x in sides[0] for turn in self._solve(rng, game, x)]
        sets = [turn for turn in train if turn[0] not in held_out], held_out.items()
        lessons = ([_example(followed_by(prompt, x), x, move) for x, move in side] for side in sets)
        return TextTask(*lessons, exact=self.exact, answer_match="whole")

    def _layouts(self, count: int, held_out: bool) -> list[str]:
        (game, things, _), rng = self.rules(), random.Random(self.data_seed)
        cells = (things + "#" * self.walls).ljust(self.size**2, ".")
        found, misses = dict[str, None](), 0
        while len(found) < count and misses < _DRAWS_THAT_EXHAUST:
            flat, misses = "".join(rng.sample(cells, len(cells))), misses + 1
            grid = "\n".join(flat[x : x + self.size] for x in range(0, len(flat), self.size))
            essence = _MOVABLE.sub(".", grid) if self.split == "map" else grid
            if is_held_out(essence) == held_out and grid not in found and game.solution(grid):
                found[grid], misses = None, 0
        if not found:
            raise ConfigError(f"Too few such grids can be won within max_turns={self.max_turns}.")
        return list(found)

    def _solve(self, rng: random.Random, game: GridGame, grid: str) -> Iterator[tuple[str, str]]:
        for _ in range(self.max_turns):
            if not (best := game.solution(grid)):
                return
            move = rng.choice([*_MOVES]) if rng.random() < (self.solver_noise or 0) else best[0]
            yield grid, move
            if (turn := game.step(grid, move)).is_over:
                return
            grid = turn.state


class KeyDoor(Grids):
    """Fetch the key, and then walk to the door."""

    def rules(self) -> tuple[GridGame, str, str]:
        told = "You are A. Fetch the key K, which makes you B, then go to the door D. # is a wall."
        return KeyDoorGame(self.max_turns, self.history), "AKD", told


class Sokoban(Grids):
    """Push each box onto a target."""

    boxes: int = option(1, "The number of boxes, and of targets.", minimum=1, maximum=2)

    def rules(self) -> tuple[GridGame, str, str]:
        told = "You are A. Push each box X onto a target O, where both are lower case. # is a wall."
        return SokobanGame(self.max_turns, self.history), "A" + "XO" * self.boxes, told


def _example(prompt: Any, grid: str, move: str | None = None) -> Example:
    return Example(
        prompt=prompt,
        terse_prompt=grid,
        origin=f"the grid {grid!r}",
        fields={"prompt": prompt, "grid": grid, "answer": move},
        answer=move,
        completion=move,
    )
