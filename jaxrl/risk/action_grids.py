"""Finite sets of continuous actions."""

import itertools
from typing import Literal

import numpy as np

from jaxrl.core.environment import Box

ActionLayout = Literal["full", "axes"]


def count_actions(space: Box, bins: int, layout: ActionLayout) -> int:
    """The length of `action_grid`, without building it."""
    return int(bins**space.size) if layout == "full" else 1 + space.size * (bins - bins % 2)


def action_grid(space: Box, bins: int, layout: ActionLayout) -> np.ndarray:
    """Actions from `bins` even levels of each coordinate, with both bounds among them.

    `full` has every combination. `axes` has the box's centre, and moves one coordinate at a time.
    """
    levels = (2 * np.arange(bins) - (bins - 1)) / (bins - 1)
    if layout == "full":
        unit = np.array(list(itertools.product(levels, repeat=space.size)))
    else:
        moves = np.kron(np.eye(space.size), levels[levels != 0, None])
        unit = np.vstack([np.zeros(space.size), moves])
    return np.asarray(space.from_unit(unit), np.float32)  # type: ignore[arg-type]
