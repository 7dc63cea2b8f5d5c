"""Coloured discs that drift behind the scene, whatever the agent does."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Record
from jaxrl.envs.pixels.shapes import Vector

_RADIUS = 0.25
_SPEED = 0.08


class Discs(Record):
    """Lengths are in half frames, and speeds in half frames a step."""

    travel: jax.Array
    """Where each disc would be if the frame's edges did not reflect it."""
    velocities: jax.Array
    colors: jax.Array

    @classmethod
    def draw(cls, key: jax.Array, count: int) -> Self:
        """Discs at random places, with random headings and colours."""
        draws = jax.random.uniform(key, (count, 6), jnp.float32)
        heading = 2 * jnp.pi * draws[:, 2]
        velocities = _SPEED * jnp.stack([jnp.cos(heading), jnp.sin(heading)], axis=1)
        return cls(travel=4 * draws[:, :2], velocities=velocities, colors=0.2 + 0.8 * draws[:, 3:])

    @property
    def positions(self) -> jax.Array:
        """[right, up] of each, from -1 to 1."""
        return abs(self.travel - 2) - 1

    def moved(self) -> Self:
        """The discs one step later."""
        return self.replace(travel=(self.travel + self.velocities) % 4)

    def paint(self, colors: Vector, is_scenery: jax.Array, points: np.ndarray) -> Vector:
        """Covers the sky and the planes with the discs, at the `points` of the frame."""

        def cover(colors: Vector, disc: Any) -> tuple[Vector, None]:
            (right, up), own = disc
            inside = is_scenery & ((points[0] - right) ** 2 + (points[1] - up) ** 2 < _RADIUS**2)
            return [jnp.where(inside, new, old) for new, old in zip(own, colors, strict=True)], None

        return jax.lax.scan(cover, list(colors), (self.positions, self.colors))[0]
