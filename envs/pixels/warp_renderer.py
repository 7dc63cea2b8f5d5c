"""MuJoCo's batch renderer, which runs on Warp: on NVIDIA GPUs, or slowly on a CPU."""

import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import mujoco

from jaxrl.batching import unbatched
from jaxrl.envs.physics.state import STATE_FIELDS, Fields
from jaxrl.envs.pixels import cameras, scene
from jaxrl.envs.pixels.raster import Raster
from jaxrl.envs.pixels.shapes import PLANE, Vector
from jaxrl.errors import ConfigError


def obstacle(model: mujoco.MjModel, camera: int) -> str | None:
    """Why Warp cannot show this model as MuJoCo would, if it cannot."""
    if importlib.util.find_spec("warp") is None:
        return "needs the warp-lang package"
    if camera == cameras.FREE_CAMERA:
        return "needs a model with a camera"
    if scene.visible_parts(model, "site"):
        return "draws no sites, and this model shows some"
    return None


class WarpRenderer:
    """One call draws all the simulations of every enclosing `vmap`."""

    def __init__(self, model: mujoco.MjModel, contacts: int, camera: int, raster: Raster) -> None:
        if reason := obstacle(model, camera):
            raise ConfigError(f"The warp renderer {reason}. Use renderer=jax.")
        from jaxrl.envs.physics.mjx_engine import WarpEngine  # Late, because it takes seconds.

        self._engine = WarpEngine(model, (), contacts)
        self._camera, self._raster = camera, raster
        # Warp's buffers have a fixed number of worlds, and must outlive the programs that use them.
        self._contexts: dict[int, Any] = {}

    def expose(self, state: Fields) -> Any:
        inputs = {name: state[name] for name in STATE_FIELDS if name in state}
        return unbatched(self._render_batch)(inputs)

    def develop(self, exposed: Any) -> tuple[Vector, jax.Array]:
        colors, geoms = exposed
        is_plane = jnp.asarray(self._engine.model.geom_type == PLANE)
        channels = [self._raster.arrange(colors[..., channel]) for channel in range(3)]
        return channels, self._raster.arrange((geoms < 0) | is_plane[geoms])

    def _render_batch(self, states: Fields) -> tuple[jax.Array, jax.Array]:
        from mujoco import mjx

        count, model = len(states["qpos"]), self._engine.device_model
        context, blank = self._context(count).pytree(), self._engine.blank_data(count)

        def render_one(state: Fields) -> tuple[jax.Array, jax.Array]:
            data = mjx.refit_bvh(model, mjx.forward(model, blank.replace(**state)), context)
            colors, _, geoms, _ = mjx.render_with_segmentation(model, data, context)
            return mjx.get_rgb(context, 0, colors), mjx.get_segmentation(context, 0, geoms)

        return jax.vmap(render_one)(states)

    def _context(self, count: int) -> Any:
        from mujoco import mjx

        if count not in self._contexts:
            model = self._engine.model
            self._contexts[count] = mjx.create_render_context(
                model,
                nworld=count,
                cam_res=(self._raster.size * self._raster.samples,) * 2,
                cam_active=[index == self._camera for index in range(model.ncam)],
                render_rgb=True,
                render_depth=False,
                render_seg=True,
                render_skybox=bool((model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX).any()),
                enabled_geom_groups=list(scene.VISIBLE_GROUPS),
            )
        return self._contexts[count]
