"""Large pictures of a MuJoCo model for videos, with no display."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.envs.physics.environment import MujocoEnv, MujocoState
from jaxrl.envs.physics.state import POSE_FIELDS, STATE_FIELDS, default_fields
from jaxrl.envs.pixels import cameras, scene
from jaxrl.envs.pixels.raster import Raster
from jaxrl.envs.pixels.ray_caster import RayCaster
from jaxrl.envs.pixels.shapes import SHAPES

Pose = Mapping[str, Any]

_AMBIENT_LIGHT, _SKY = 0.35, (0.75, 0.82, 0.9)


class RenderedEnv(MujocoEnv):
    """A MuJoCo task that videos can show."""

    def render(self, state: MujocoState, size: int, camera: str | None = None) -> np.ndarray:
        return self._renderer.picture(self.pose(state), size, camera)

    @functools.cached_property
    def _renderer(self) -> "VideoRenderer":
        return VideoRenderer(self.model)


class VideoRenderer:
    """Builds a renderer for each size and camera when it is first asked for."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self._model, self._renderer = model, functools.cache(self._make_renderer)

    def picture(self, fields: Pose, size: int, camera: str | None) -> np.ndarray:
        """Bytes [size, size, 3] of the pose in some fields of `mujoco.MjData`."""
        pose = {name: fields[name] for name in POSE_FIELDS if name in fields}
        colors = np.asarray(self._renderer(size, camera)(pose)).reshape(size, size, 3)
        return np.clip(255 * colors + 0.5, 0, 255).astype(np.uint8)

    def _make_renderer(self, size: int, name: str | None) -> Callable[[Pose], Any]:
        model, camera = self._model, cameras.find_camera(self._model, name)
        if any(part.shape not in SHAPES for part in scene.visible_parts(model, "geom")):
            return _MeshRenderer(model, camera, size)
        raster = Raster(size, samples=2)
        caster, defaults = RayCaster(model, "c", 0, camera, raster), default_fields(model)

        def draw(pose: Pose) -> jax.Array:
            state = {
                name: jnp.asarray(pose.get(name, defaults[name]), float) for name in STATE_FIELDS
            }
            colors, _ = caster.develop(caster.expose(state))
            return jnp.stack([raster.average(channel) for channel in colors], axis=-1)

        return jax.jit(draw)


class _MeshRenderer:
    """MuJoCo's own ray casts, which meet any geom. A headlight shades flat colours."""

    def __init__(self, model: mujoco.MjModel, camera: int, size: int) -> None:
        cameras.check_pinhole(model, camera)
        self._model, self._camera, self._data = model, camera, mujoco.MjData(model)
        across = cameras.half_view(model, camera) * ((np.arange(size) + 0.5) / size * 2 - 1)
        rays = np.stack([*np.meshgrid(across, -across), -np.ones((size, size))], -1).reshape(-1, 3)
        self._rays = rays / np.linalg.norm(rays, axis=1, keepdims=True)
        self._groups = np.isin(range(mujoco.mjNGROUP), scene.VISIBLE_GROUPS).astype(np.uint8)
        self._colors = np.zeros((model.ngeom, 3))
        for part in scene.visible_parts(model, "geom"):
            tint = 1 if part.texture is None else part.texture.mean(axis=(0, 1))
            self._colors[part.index] = part.color * tint

    def __call__(self, pose: Pose) -> np.ndarray:
        model, data, count = self._model, self._data, len(self._rays)
        for name, value in pose.items():
            getattr(data, name)[...] = value
        mujoco.mj_fwdKinematics(model, data)
        bodies = {"xpos": data.xpos, "xmat": data.xmat.reshape(-1, 3, 3)}
        fields: Any = bodies | {"subtree_com": data.subtree_com}
        eye, view = (np.array(x, float) for x in cameras.camera_pose(model, self._camera, fields))
        rays, normals = self._rays @ view.T, np.zeros((count, 3))
        geoms, depths = np.zeros(count, np.int32), np.zeros(count)
        outputs = geoms, depths, normals.ravel()
        mujoco.mj_multiRay(
            model, data, eye, rays.ravel(), self._groups, True, -1, *outputs, count, mujoco.mjMAXVAL
        )
        light = _AMBIENT_LIGHT + (1 - _AMBIENT_LIGHT) * abs((rays * normals).sum(1, keepdims=True))
        return np.where(geoms[:, None] < 0, _SKY, self._colors[geoms] * light)
