"""What a model shows: its visible shapes, their colours and textures, and the sky."""

import dataclasses
import logging
from typing import Any

import mujoco
import numpy as np

from jaxrl.core import ConfigError
from jaxrl.envs.physics.pairs import shape_name
from jaxrl.envs.pixels.shapes import PLANE, SHAPES

VISIBLE_GROUPS = (0, 1, 2)
TEXTURE_SIDE = 64
SKY_LEVELS = 128

_DEFAULT_RGBA = (0.5, 0.5, 0.5, 1.0)
_logger = logging.getLogger("jaxrl")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Part:
    """A visible geom or site."""

    kind: str
    index: int
    shape: int
    size: np.ndarray
    color: np.ndarray
    opacity: float
    emission: float
    texture: np.ndarray | None
    """`TEXTURE_SIDE` squared colours that multiply `color`. Only planes have one."""
    texture_scale: np.ndarray
    """Periods of the texture in a metre, along x and y."""
    texture_offset: np.ndarray
    """The phase at the plane's centre. A bounded plane's texture starts at its corner."""


def visible_parts(model: mujoco.MjModel, kind: str) -> list[Part]:
    """The `geom`s or `site`s that MuJoCo draws by default."""
    elements = (getattr(model, kind)(index) for index in range(getattr(model, f"n{kind}")))
    return [
        _part(model, kind, element)
        for element in elements
        if element.group[0] in VISIBLE_GROUPS and _rgba(model, element)[3] > 0
    ]


def check_primitive(model: mujoco.MjModel, parts: list[Part]) -> None:
    """Refuses what the JAX renderer would leave out of the picture."""
    for part in parts:
        name = getattr(model, part.kind)(part.index).name or part.index
        if part.opacity < 1:
            _logger.warning("The translucent %s %r is drawn opaque.", part.kind, name)
        if part.shape not in SHAPES:
            raise ConfigError(
                f"The jax renderer draws only primitive shapes, and {part.kind} {name!r} is a "
                f'{shape_name(part.shape)}. Hide it with group="3", or use renderer=warp.'
            )
    if model.nflex or model.nskin:
        raise ConfigError("The jax renderer draws neither flexes nor skins.")
    if not parts:
        raise ConfigError("The model has nothing visible, in groups 0 to 2, to draw.")


def warn_of_tendons(model: mujoco.MjModel) -> None:
    """Neither renderer draws the spatial tendons that MuJoCo's own does."""
    is_spatial = model.wrap_type[model.tendon_adr] != mujoco.mjtWrap.mjWRAP_JOINT
    is_shown = np.isin(model.tendon_group, VISIBLE_GROUPS) & (model.tendon_rgba[:, 3] > 0)
    for index in np.flatnonzero(is_spatial & is_shown).tolist():
        _logger.warning("The tendon %r is not drawn.", model.tendon(index).name or index)


def sky_colors(model: mujoco.MjModel) -> np.ndarray:
    """The skybox's mean colour at `SKY_LEVELS` heights of a unit direction, from -1 to 1."""
    boxes = np.flatnonzero(model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX)
    if not len(boxes):
        return np.zeros((SKY_LEVELS, 3))
    image = _image(model, boxes[0])
    side = image.shape[1]
    faces = np.broadcast_to(image.reshape(-1, side, side, 3), (6, side, side, 3))
    stride = max(side // 128, 1)
    across = np.linspace(1, -1, side)[::stride]
    pole = 1 / np.sqrt(1 + across[:, None] ** 2 + across**2)
    wall = across[:, None] * pole
    heights = np.stack([wall, wall, pole, -pole, wall, wall]).ravel()
    levels = ((heights + 1) / 2 * SKY_LEVELS).astype(int).clip(max=SKY_LEVELS - 1)
    counts = np.bincount(levels, minlength=SKY_LEVELS)
    seen = np.flatnonzero(counts)
    channels = faces[:, ::stride, ::stride].reshape(-1, 3).T / 255
    means = [np.bincount(levels, x, SKY_LEVELS)[seen] / counts[seen] for x in channels]
    return np.stack([np.interp(np.arange(SKY_LEVELS), seen, x) for x in means], axis=-1)


def _rgba(model: mujoco.MjModel, element: Any) -> np.ndarray:
    """An element's own colour overrides its material's, unless it is the default."""
    is_own = element.matid[0] < 0 or not np.array_equal(element.rgba, _DEFAULT_RGBA)
    return np.array(element.rgba if is_own else model.mat_rgba[element.matid[0]], float)


def _part(model: mujoco.MjModel, kind: str, element: Any) -> Part:
    shape, size, material = int(element.type[0]), np.array(element.size), element.matid[0]
    color, texture, scale = _rgba(model, element)[:3], None, np.zeros(2)
    texture_id = -1
    if material >= 0:
        texture_id = model.mat_texid[material, mujoco.mjtTextureRole.mjTEXROLE_RGB]
    if texture_id >= 0:
        image = _image(model, texture_id)
        if shape == PLANE and model.tex_type[texture_id] == mujoco.mjtTexture.mjTEXTURE_2D:
            rows, columns = (_texel_centers(length) for length in image.shape[:2])
            texture = image[rows][:, columns] / 255
            stretched = (size[:2] > 0) & (not model.mat_texuniform[material])
            scale = model.mat_texrepeat[material] / 2 / np.where(stretched, size[:2], 1)
        else:
            color = color * image.mean(axis=(0, 1)) / 255
    return Part(
        kind=kind,
        index=element.id,
        shape=shape,
        size=size,
        color=color,
        opacity=float(_rgba(model, element)[3]),
        emission=float(model.mat_emission[material]) if material >= 0 else 0.0,
        texture=texture,
        texture_scale=scale,
        texture_offset=np.where(size[:2] > 0, scale * size[:2] % 1, 0.5),
    )


def _texel_centers(length: int) -> np.ndarray:
    return ((np.arange(TEXTURE_SIDE) + 0.5) * length / TEXTURE_SIDE).astype(int)


def _image(model: mujoco.MjModel, texture: int) -> np.ndarray:
    shape = model.tex_height[texture], model.tex_width[texture], model.tex_nchannel[texture]
    data = model.tex_data[model.tex_adr[texture] :][: np.prod(shape)].reshape(shape)
    return np.broadcast_to(data[..., :3], (*shape[:2], 3))
