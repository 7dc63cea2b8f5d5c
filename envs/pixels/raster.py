"""The points of a frame at which a renderer looks, and their order."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxrl.core import hardware

# Few enough to stay in a CPU's first cache, and for most parts to miss most strips.
_RAYS_IN_A_STRIP = 700


@dataclasses.dataclass(frozen=True)
class Raster:
    """`size` squared pixels of `samples` squared rays, with the axes [strip of rows, ray]."""

    size: int
    samples: int

    @functools.cached_property
    def strips(self) -> int:
        """An accelerator takes the frame whole."""
        if hardware.platform() != "cpu":
            return 1
        most_rows = max(_RAYS_IN_A_STRIP // (self.size * self.samples**2), 1)
        return self.size // max(x for x in range(1, most_rows + 1) if self.size % x == 0)

    @functools.cached_property
    def points(self) -> np.ndarray:
        """[right, up] of each ray, from -1 to 1 across the frame."""
        side = self.size * self.samples
        across = (np.arange(side) + 0.5) / side * 2 - 1
        return np.array([self.arrange(x) for x in np.meshgrid(across, -across)], np.float32)

    def arrange(self, image: Any) -> Any:
        """Puts an image with one value for each ray into this order."""
        blocks = image.reshape(self.strips, -1, self.samples, self.size, self.samples)
        return blocks.transpose(0, 2, 4, 1, 3).reshape(self.strips, -1)

    def average(self, values: Any) -> Any:
        """The mean of each pixel's rays, row by row."""
        return values.reshape(self.strips, self.samples**2, -1).mean(axis=1).ravel()
