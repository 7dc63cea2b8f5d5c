"""MuJoCo's batch renderer, which runs on Warp: on NVIDIA GPUs, or slowly on a CPU."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import mujoco

from jaxrl.core import ConfigError
from jaxrl.core.batching import unbatched
from jaxrl.envs.physics import warp_support
from jaxrl.envs.physics.state import POSE_FIELDS, Fields
from jaxrl.envs.pixels import cameras, scene
from jaxrl.envs.pixels.raster import Raster
from jaxrl.envs.pixels.shapes import PLANE, Vector


def obstacle(model: mujoco.MjModel, camera: int) -> str | None:
    """Why Warp cannot show this model as MuJoCo would, if it cannot."""
    if camera == cameras.FREE_CAMERA:
        return "needs a model with a camera"
    if scene.visible_parts(model, "site"):
        return "draws no sites, and this model shows some"
    return None


class WarpRenderer:
    """One call draws all the simulations of every enclosing `vmap`."""

    def __init__(self, model: mujoco.MjModel, camera: int, raster: Raster) -> None:
        if reason := obstacle(model, camera):
            raise ConfigError(f"The warp renderer {reason}. Use renderer=jax.")
        warp_support.require("The warp renderer", "Use renderer=jax.")
        # Late, because it takes seconds.
        from jaxrl.envs.physics import warp_calls, warp_engine

        self._model = copy.copy(model)
        self._model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON  # Unused, but Warp refuses PGS.
        warp_engine.checked_model(self._model)
        self._camera, self._raster, self._side = camera, raster, raster.size * raster.samples
        self._calls, self.external_memory = warp_calls, warp_calls.WarpMemory()

    def expose(self, state: Fields) -> Any:
        pose = {name: state[name].astype(jnp.float32) for name in POSE_FIELDS if name in state}
        return unbatched(self._render_batch)(pose)

    def develop(self, exposed: Any) -> tuple[Vector, jax.Array]:
        colors, geoms = exposed
        is_plane = jnp.asarray(self._model.geom_type == PLANE)
        channels = [self._raster.arrange((colors >> shift & 255) / 255) for shift in (16, 8, 0)]
        return channels, self._raster.arrange((geoms < 0) | is_plane[geoms])

    def _render_batch(self, poses: Fields) -> tuple[jax.Array, jax.Array]:
        shape = len(poses["qpos"]), self._side, self._side
        outputs = {
            "colors": jax.ShapeDtypeStruct(shape, jnp.uint32),
            "objects": jax.ShapeDtypeStruct((*shape, 2), jnp.int32),  # Each is an ID and a type.
        }
        frames = self._calls.call(self._allocate, ["draw"], poses, outputs)
        return frames["colors"], frames["objects"][..., 0]

    def _allocate(self, count: int) -> Any:
        from mujoco.mjx.third_party import mujoco_warp as mjw

        host = self._model
        model, data = mjw.put_model(host), mjw.make_data(host, nworld=count, naconmax=0, njmax=0)
        context = mjw.create_render_context(
            host,
            nworld=count,
            cam_res=(self._side, self._side),
            cam_active=[index == self._camera for index in range(host.ncam)],
            render_rgb=True,
            render_depth=False,
            render_seg=True,
            render_skybox=bool((host.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX).any()),
            enabled_geom_groups=list(scene.VISIBLE_GROUPS),
        )

        def draw() -> None:
            mjw.fwd_kinematics(model, data)
            mjw.refit_bvh(model, data, context)
            mjw.render(model, data, context)

        return self._calls.Workspace(
            inputs={name: getattr(data, name) for name in POSE_FIELDS},
            outputs={"colors": context.rgb_data, "objects": context.seg_data},
            stages={"draw": draw},
        )
