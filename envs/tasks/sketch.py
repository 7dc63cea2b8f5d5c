"""Drawings of the tasks that have no MuJoCo model."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from jaxrl.core import ConfigError

INK, ACCENT, FAINT = "#0072b2", "#d55e00", "#bbbbbb"
# Pillow does not smooth edges, so the sketch is drawn larger and then shrunk.
_OVERSAMPLING = 3


class Sketch:
    """A white square that shows both axes from `-reach` to `reach`."""

    def __init__(self, size: int, camera: str | None, reach: float) -> None:
        if camera is not None:
            raise ConfigError(f"This task has one view, so leave camera={camera!r} unset.")
        self._image = Image.new("RGB", (size * _OVERSAMPLING,) * 2, "white")
        self._pen, self._reach = ImageDraw.Draw(self._image), reach
        self._scale = self._image.width / (2 * reach)

    def disc(self, center: Any, radius: float, color: str) -> None:
        """Draws a filled circle."""
        (x, y), radius = self._place(center), radius * self._scale
        self._pen.ellipse((x - radius, y - radius, x + radius, y + radius), color)

    def bar(self, start: Any, end: Any, width: float, color: str) -> None:
        """Draws a thick line."""
        self._pen.line([self._place(start), self._place(end)], color, round(width * self._scale))

    def pixels(self) -> np.ndarray:
        """Bytes [size, size, 3]."""
        return np.asarray(self._image.reduce(_OVERSAMPLING))

    def _place(self, point: Any) -> tuple[float, float]:
        right, up = map(float, point)
        return (self._reach + right) * self._scale, (self._reach - up) * self._scale
