"""A MuJoCo task seen through a camera."""

import logging
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Config, ConfigError, Environment, Record, TimeStep, describe, option
from jaxrl.core.batching import one_by_one_on_cpu
from jaxrl.core.behaviour.traces import Traceable
from jaxrl.core.problem import MADE_WITH
from jaxrl.envs.action_repeat import repeat_action
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.envs.physics.environment import MujocoEnv, MujocoState
from jaxrl.envs.physics.state import Fields
from jaxrl.envs.pixels import cameras, scene, warp_renderer
from jaxrl.envs.pixels.background import Discs
from jaxrl.envs.pixels.raster import Raster
from jaxrl.envs.pixels.ray_caster import RayCaster
from jaxrl.envs.pixels.shapes import Vector, dot

_LUMA = (0.299, 0.587, 0.114)


class Pixels(Config):
    """A task's camera. Observations are bytes of shape [frame_stack, size, size, channels]."""

    size: int = option(84, "The side of a frame, in pixels.", minimum=1, maximum=1024)
    frame_stack: int = option(3, "Frames in an observation, oldest first.", minimum=1, maximum=64)
    action_repeat: int = option(4, "The task's steps for each action and frame.", minimum=1)
    grayscale: bool = option(False, "One channel instead of red, green and blue.")
    background_discs: int = option(0, "Discs that move behind the scene.", minimum=0, maximum=64)
    camera: str | None = option(None, "The name of one of the model's cameras; or its first.")
    samples: int = option(2, "Rays along each side of a pixel.", minimum=1, maximum=4)
    renderer: Literal["auto", "jax", "warp"] = option("auto", "auto, jax or warp.")
    blank: bool = option(False, "Show only black, as a control.")


class Renderer(Protocol):
    """Draws one simulation."""

    def expose(self, state: Fields) -> Any:
        """The part of the work that an engine does, for a whole batch at once."""

    def develop(self, exposed: Any) -> tuple[Vector, jax.Array]:
        """Each channel at the raster's points, and which are of the sky or of a plane."""


class PixelState(Record):
    """The simulation, the latest frames and the background."""

    simulation: MujocoState
    frames: jax.Array
    discs: Discs


class PixelEnv(Environment):
    """A step repeats its action, sums the rewards, and draws one frame."""

    def __init__(self, inner: MujocoEnv, pixels: Pixels) -> None:
        self._inner, self._pixels, self.name = inner, pixels, inner.name
        self.action_space, self.frame_stack = inner.action_space, pixels.frame_stack
        self.episode_length = -(-inner.episode_length // pixels.action_repeat)
        self.task, self.model, self.physics = inner.task, inner.model, inner.physics
        self.score_range = inner.score_range
        self._raster = Raster(pixels.size, pixels.samples)
        self.renderer, self._renderer = _make_renderer(inner, pixels, self._raster)
        self.external_memory = getattr(self._renderer, "external_memory", inner.external_memory)
        # Compiled, so that the renderer is traced once however many programs use it.
        self.draw = jax.jit(self._draw)

    def describe(self) -> dict[str, Any]:
        options = describe(self._pixels.replace(renderer=self.renderer))
        del options["type"]
        own = {"episode_length": self.episode_length, "pixels": options}
        own |= {MADE_WITH: describe(vars(self)[MADE_WITH])} if MADE_WITH in vars(self) else {}
        return self._inner.describe() | own

    def _behaviour_parts(self) -> dict[str, Any]:
        return self._inner._behaviour_parts()

    def _behaviour_trace(self) -> Traceable:
        return self._inner._behaviour_trace()

    def for_gradients(self) -> Environment:
        raise ConfigError(f"The frames of {self.name} are bytes, and have no gradient. Use states.")

    def reset(self, key: jax.Array) -> tuple[PixelState, jax.Array]:
        return self.reset_if(key, jnp.array(True))

    def reset_if(self, key: jax.Array, needed: jax.Array) -> tuple[PixelState, jax.Array]:
        # The task keeps its key, so that it starts as it would without a camera.
        simulation, _ = self._inner.reset_if(key, needed)
        discs = Discs.draw(jax.random.fold_in(key, 2**31), self._pixels.background_discs)
        frames = jnp.stack([self.draw(simulation, discs)] * self.frame_stack)
        return PixelState(simulation=simulation, frames=frames, discs=discs), frames

    def step(
        self, key: jax.Array, state: PixelState, action: jax.Array
    ) -> tuple[PixelState, TimeStep]:
        times = min(self._pixels.action_repeat, self._inner.episode_length)
        simulation, outcome = repeat_action(self._inner.step, key, state.simulation, action, times)
        discs = state.discs.moved()
        frames = jnp.concatenate([state.frames[1:], self.draw(simulation, discs)[None]])
        next_state = PixelState(simulation=simulation, frames=frames, discs=discs)
        return next_state, outcome.replace(observation=frames)

    @property
    def step_seconds(self) -> float | None:
        return (self._inner.step_seconds or 0) * self._pixels.action_repeat

    def render(self, state: PixelState, size: int, camera: str | None = None) -> np.ndarray:
        return self._inner.render(state.simulation, size, camera or self._pixels.camera)

    def _draw(self, simulation: MujocoState, discs: Discs) -> jax.Array:
        size, channels = self._pixels.size, 1 if self._pixels.grayscale else 3
        if self._pixels.blank:
            return jnp.zeros((size, size, channels), jnp.uint8)
        exposed = self._renderer.expose(self._inner.pose(simulation))
        packed = one_by_one_on_cpu(self._develop)(exposed, discs)
        shifts = 8 * np.arange(channels, dtype=np.int32)
        return jnp.asarray(packed.reshape(size, size, 1) >> shifts & 255, jnp.uint8)

    def _develop(self, exposed: Any, discs: Discs) -> jax.Array:
        """A frame with a byte for each channel of a pixel, which keeps every loop flat."""
        colors = discs.paint(*self._renderer.develop(exposed), self._raster.points)
        if self._pixels.grayscale:
            colors = [dot(_LUMA, colors)]
        means = map(self._raster.average, colors)
        levels = (jnp.clip(255 * x + 0.5, 0, 255).astype(jnp.int32) for x in means)
        return jnp.asarray(sum(level << 8 * channel for channel, level in enumerate(levels)))


def _make_renderer(env: MujocoEnv, pixels: Pixels, raster: Raster) -> tuple[str, Renderer]:
    camera = cameras.find_camera(env.model, pixels.camera)
    scene.warn_of_tendons(env.model)
    name, contacts = pixels.renderer, env.task.max_contacts
    if name == "auto":
        name = "warp" if resolve_engine("auto") == "warp" else "jax"
        if name == "warp" and (reason := warp_renderer.obstacle(env.model, camera)):
            logging.getLogger("jaxrl").warning("Warp's renderer %s, so jax's is used.", reason)
            name = "jax"
    if name == "jax":
        return name, RayCaster(env.model, env.physics, contacts, camera, raster)
    return name, warp_renderer.WarpRenderer(env.model, camera, raster)
