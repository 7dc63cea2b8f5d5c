"""Every colour of a scene in one table, so that a ray looks up a single number."""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.envs.pixels import scene
from jaxrl.envs.pixels.scene import SKY_LEVELS, TEXTURE_SIDE
from jaxrl.envs.pixels.shapes import PLANE, Vector

# A texture that is too fine for the rays would flicker, so it fades to its mean in these steps.
_FADES = 8


class Palette:
    """Swatches are red, green, blue and emission, a byte each.

    Their order is: the sky, planes with a texture, other planes, and all other parts.
    """

    def __init__(self, model: mujoco.MjModel, parts: list[scene.Part]) -> None:
        blocks, starts, ends = [_with_emission(scene.sky_colors(model), 1.0)], {}, []
        groups = [(part.shape != PLANE) + (part.texture is None) for part in parts]
        for group in range(3):
            for index in np.flatnonzero(np.equal(groups, group)).tolist():
                starts[index] = sum(map(len, blocks))
                blocks.append(_with_emission(_colors(parts[index]), parts[index].emission))
            ends.append(sum(map(len, blocks)))
        self._textures_end, self._scenery_end, _ = ends
        levels = np.rint(255 * np.concatenate(blocks).clip(0, 1)).astype(np.uint32)
        self._swatches = (levels << np.arange(0, 32, 8)).sum(axis=1, dtype=np.uint32)
        self.paints = {
            "swatch": np.array([starts[index] for index in range(len(parts))], np.int32),
            "scale": np.array([part.texture_scale for part in parts], np.float32),
            "offset": np.array([part.texture_offset for part in parts], np.float32),
        }

    def of_sky(self, height: jax.Array) -> jax.Array:
        """The swatch in a unit direction of this height."""
        return _level((height + 1) / 2, SKY_LEVELS)

    def of_plane(self, paint: dict[str, Any], point: Vector, blur: jax.Array) -> jax.Array:
        """The swatch at a point of a plane, where neighbouring rays are `blur` metres apart."""
        scale, offset = paint["scale"], paint["offset"]
        periods = offset[0] + point[0] * scale[0], offset[1] - point[1] * scale[1]
        column, row = (_level(x - jnp.floor(x), TEXTURE_SIDE) for x in periods)
        fade = _level(2 * blur * abs(scale).max(), _FADES)
        within = (fade * TEXTURE_SIDE + row) * TEXTURE_SIDE + column
        return jnp.asarray(paint["swatch"] + within * (paint["swatch"] < self._textures_end))

    def is_scenery(self, swatch: jax.Array) -> jax.Array:
        """Whether it is of the sky or of a plane."""
        return swatch < self._scenery_end

    def colors(self, swatch: jax.Array) -> jax.Array:
        """The packed colours of swatches."""
        return jnp.asarray(self._swatches).at[swatch].get(mode="clip")

    def lit(self, swatch: jax.Array, packed: jax.Array, light: Vector) -> Vector:
        """How swatches with these `colors` look in a light."""
        *colors, emission = (
            ((packed >> shift) & 255).astype(jnp.int32) * np.float32(1 / 255)
            for shift in range(0, 32, 8)
        )
        # Light saturates before a texture darkens it. The sky only emits.
        most = jnp.where(swatch < self._textures_end, 1, np.float32(np.inf))
        return [
            jnp.minimum(color * jnp.minimum(received + emission, most), 1)
            for color, received in zip(colors, light, strict=True)
        ]


def _level(share: jax.Array, count: int) -> jax.Array:
    return jnp.clip(share * count, 0, count - 1).astype(jnp.int32)


def _colors(part: scene.Part) -> np.ndarray:
    if part.texture is None:
        return part.color[None]
    texels, fades = part.texture.reshape(-1, 3), np.linspace(0, 1, _FADES)[:, None, None]
    return np.reshape(part.color * ((1 - fades) * texels + fades * texels.mean(axis=0)), (-1, 3))


def _with_emission(colors: np.ndarray, emission: float) -> np.ndarray:
    return np.pad(colors, [(0, 0), (0, 1)], constant_values=emission)
