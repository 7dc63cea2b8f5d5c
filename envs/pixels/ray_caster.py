"""A renderer in plain JAX, for primitive shapes. Its geometry is in the camera's frame."""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.core import Record, host_waits, trees
from jaxrl.envs.physics.engine import make_engine
from jaxrl.envs.physics.state import STATE_FIELDS, EngineOptions, Fields, default_fields
from jaxrl.envs.pixels import cameras, lighting, scene
from jaxrl.envs.pixels.palette import Palette
from jaxrl.envs.pixels.raster import Raster
from jaxrl.envs.pixels.shapes import PLANE, SHAPES, Vector, dot


class _Surface(Record):
    """The nearest thing that each ray has met so far."""

    depth: jax.Array
    normal: list[jax.Array]
    swatch: jax.Array
    """Its place in the palette."""


class RayCaster:
    """Finds each ray's nearest shape, and lights it as MuJoCo does, but for gloss and shadows."""

    def __init__(
        self, model: mujoco.MjModel, physics: str, contacts: int, camera: int, raster: Raster
    ) -> None:
        self._parts = scene.visible_parts(model, "geom") + scene.visible_parts(model, "site")
        scene.check_primitive(model, self._parts)
        cameras.check_pinhole(model, camera)
        self._model, self._camera = model, camera
        self._palette = Palette(model, self._parts)
        self._shapes = sorted({part.shape for part in self._parts})
        half_view = cameras.half_view(model, camera)
        self._across = half_view * raster.points
        self._ray_spacing = 2 * half_view / (raster.size * raster.samples)
        defaults = default_fields(model)
        poses = [f"{part.kind}_{name}" for part in self._parts for name in ("xpos", "xmat")]
        wanted = {*STATE_FIELDS, *cameras.BODY_FIELDS, *poses}
        self._fields = tuple(sorted(name for name in wanted if defaults[name].size))
        self._engine = make_engine(physics, model, EngineOptions(self._fields, contacts))

    def expose(self, state: Fields) -> dict[str, Any]:
        # The poses that a step returns are those of one substep earlier.
        inputs = {name: state[name] for name in STATE_FIELDS if name in self._fields}
        fields = self._engine.simulate(inputs, jnp.zeros(self._model.nu), jnp.array(True), 0)
        centers, axes = (
            jnp.stack([fields[f"{part.kind}_{name}"][part.index] for part in self._parts])
            for name in ("xpos", "xmat")
        )
        with jax.default_matmul_precision("highest"):
            eye, view = cameras.camera_pose(self._model, self._camera, fields)
            seen = {
                # In a part's own frame, a point is at origin + turn @ point.
                "origins": jnp.einsum("gji,gj->gi", axes, eye - centers),
                "turns": jnp.einsum("gji,jk->gik", axes, view),
                "up": view[2],
                "lights": lighting.poses_in_view(self._model, fields, eye, view),
            }
        return dict(jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), seen))

    def develop(self, seen: dict[str, Any]) -> tuple[Vector, jax.Array]:
        parts = {
            "origin": seen["origins"],
            "turn": seen["turns"],
            "size": np.array([part.size for part in self._parts], np.float32),
            "branch": np.array([self._shapes.index(part.shape) for part in self._parts]),
            "paint": self._palette.paints,
        }
        parts = jax.tree.map(jnp.asarray, parts)
        surface, colors = jax.lax.map(
            lambda strip: self._trace(parts, seen["up"], *strip),
            (*self._across, *self._parts_in_strips(seen)),
        )
        point = [surface.depth * x for x in (*self._across, -1.0)]
        light = lighting.light_on(self._model, seen["lights"], point, surface.normal)
        lit = self._palette.lit(surface.swatch, colors, light)
        return lit, self._palette.is_scenery(surface.swatch)

    def _parts_in_strips(self, seen: dict[str, Any]) -> tuple[Any, Any]:
        """For each strip, the parts with those that may show in it first, and their count."""
        count, heights = len(self._parts), self._across[1]
        if len(heights) == 1:
            return np.arange(count)[None], np.array([count])
        extents = np.array([SHAPES[x.shape].extent(x.size) for x in self._parts], np.float32)

        def reaches(side: int, slopes: np.ndarray) -> jax.Array:
            """Whether each part's box reaches above (1) or below (-1) a plane through the eye."""
            turns, slopes = seen["turns"], slopes[:, None, None]
            normals = side * (turns[..., 1] + slopes * turns[..., 2])
            return (abs(normals) * extents - normals * seen["origins"]).sum(axis=-1) >= 0

        margin = np.float32(self._ray_spacing / 2)
        shows = reaches(1, heights.min(axis=1) - margin) & reaches(-1, heights.max(axis=1) + margin)
        return jnp.argsort(~shows, axis=1), shows.sum(axis=1)

    def _trace(
        self, parts: Any, up: jax.Array, right: Any, high: Any, order: jax.Array, count: jax.Array
    ) -> tuple[_Surface, jax.Array]:
        """What the rays of one strip meet, and its packed colours."""
        ray, zeros = (right, high, -1.0), jnp.zeros_like(right)
        sky = _Surface(
            depth=zeros + np.float32(self._model.vis.map.zfar * self._model.stat.extent),
            normal=[zeros] * 3,
            swatch=self._palette.of_sky(dot(up, ray) * jax.lax.rsqrt(dot(ray, ray))),
        )
        branches = [functools.partial(self._cover, shape, ray) for shape in self._shapes]

        def add_part(rank: jax.Array, far: _Surface) -> Any:
            part = jax.tree.map(operator.itemgetter(order[rank]), parts)
            return jax.lax.switch(part["branch"], branches, far, part)

        if host_waits.branches_wait():
            surface = self._cover_with_all(ray, sky, parts)
        else:
            surface = jax.lax.fori_loop(0, count, add_part, sky)
        return surface, self._palette.colors(surface.swatch)

    def _cover_with_all(self, ray: Vector, surface: _Surface, parts: Any) -> _Surface:
        """The same with no branch: a loop for each run of parts that have one shape."""

        def cover(shape: int, far: _Surface, part: dict[str, Any]) -> tuple[_Surface, None]:
            return self._cover(shape, ray, far, part), None

        for shape, run in itertools.groupby(enumerate(self._parts), lambda x: x[1].shape):
            alike = jax.tree.map(operator.itemgetter(np.array([i for i, _ in run])), parts)
            surface = jax.lax.scan(functools.partial(cover, shape), surface, alike)[0]
        return surface

    def _cover(self, shape: int, ray: Vector, far: _Surface, part: dict[str, Any]) -> _Surface:
        """Puts one part in front of what is farther."""
        origin, turn, size = part["origin"], part["turn"], part["size"]
        direction = [dot(row, ray) for row in turn]
        depth = SHAPES[shape].hit(origin, direction, size)
        point = [o + depth * d for o, d in zip(origin, direction, strict=True)]
        normal, swatch = SHAPES[shape].normal(point, size), part["paint"]["swatch"]
        if shape == PLANE:
            blur = depth * self._ray_spacing / abs(direction[2])
            swatch = self._palette.of_plane(part["paint"], point, blur)
        own = _Surface(depth=depth, normal=[dot(x, normal) for x in turn.T], swatch=swatch)
        near = np.float32(self._model.vis.map.znear * self._model.stat.extent)
        return trees.select((depth >= near) & (depth < far.depth), own, far)
