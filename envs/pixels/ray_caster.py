"""A renderer in plain JAX, for primitive shapes. All its geometry is in the camera's frame."""

import functools
import itertools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.envs.physics.engine import make_engine
from jaxrl.envs.physics.state import STATE_FIELDS, Fields, default_fields
from jaxrl.envs.pixels import cameras, scene
from jaxrl.envs.pixels.scene import SKY_LEVELS, TEXTURE_SIDE
from jaxrl.envs.pixels.shapes import PLANE, SHAPES, Vector, dot


class RayCaster:
    """Finds each ray's nearest shape, and lights it as MuJoCo does, but for gloss and shadows."""

    def __init__(
        self,
        model: mujoco.MjModel,
        physics: str,
        contacts: int,
        camera: int,
        side: int,
        samples: int,
    ) -> None:
        parts = scene.visible_parts(model, "geom") + scene.visible_parts(model, "site")
        scene.check_primitive(model, parts)
        cameras.check_pinhole(model, camera)
        self._model, self._camera = model, camera
        self._parts = sorted(parts, key=operator.attrgetter("shape"))
        half_view = cameras.half_view(model, camera)
        self._ray_spacing = 2 * half_view / (side * samples)
        self._across = half_view * cameras.sample_points(side, samples).reshape(2, -1)
        self._shape = (samples**2, side**2)
        self._texels, self._looks = _texels_and_looks(model, self._parts)
        defaults = default_fields(model)
        self._kinds = sorted({part.kind for part in parts})
        poses = [f"{kind}_{name}" for kind in self._kinds for name in ("xpos", "xmat")]
        wanted = (*STATE_FIELDS, *cameras.POSE_FIELDS, *poses)
        self._fields = tuple(sorted(name for name in wanted if defaults[name].size))
        self._engine = make_engine(physics, model, self._fields, contacts)

    def render(self, state: Fields) -> tuple[jax.Array, jax.Array]:
        # The poses that a step returns are those of one substep earlier.
        inputs = {name: state[name] for name in STATE_FIELDS if name in self._fields}
        fields = self._engine.simulate(inputs, jnp.zeros(self._model.nu), jnp.array(True), 0)
        with jax.default_matmul_precision("highest"):
            colors, is_scenery = self.draw(fields)
        return colors.reshape(3, *self._shape), is_scenery.reshape(self._shape)

    def draw(self, fields: Fields) -> tuple[jax.Array, jax.Array]:
        """The colour along each ray, and whether it is that of the sky or a plane."""
        eye, view = cameras.camera_pose(self._model, self._camera, fields)
        centers, axes = (self._of_parts(fields, name) for name in ("xpos", "xmat"))
        # Each part's frame, as seen from the camera: local = origin + turn @ point.
        turns = jnp.einsum("gji,jk->gik", axes, view)
        origins = jnp.einsum("gji,gj->gi", axes, eye - centers)
        ray = (*self._across, -1.0)
        depth, nearest = self._nearest(origins, turns, ray)
        is_sky = nearest < 0

        tables = {"origin": origins, "turn": turns.reshape(-1, 9), **self._looks}
        met = _rows_of(tables, nearest)
        turn = [met["turn"][first : first + 3] for first in (0, 3, 6)]
        point = [depth * x for x in ray]
        local = [origin + dot(row, point) for origin, row in zip(met["origin"], turn, strict=True)]
        local_normal = self._normal(met["shape"][0], local, met["size"])
        normal = [dot(column, local_normal) for column in zip(*turn, strict=True)]

        light = self._light(fields, eye, view, point, normal)
        height = dot(view[2], ray) * jax.lax.rsqrt(dot(ray, ray))
        blur = depth * self._ray_spacing / (abs(dot(normal, ray)) + 1e-6)
        texel = self._texel(met, local, blur, is_sky, height)
        colors = [
            tint * jnp.where(is_sky, 1, jnp.minimum(color * (lit + met["emission"][0]), 1))
            for tint, color, lit in zip(texel, met["color"], light, strict=True)
        ]
        return jnp.stack(colors), is_sky | (met["shape"][0] == PLANE)

    def _of_parts(self, fields: Fields, name: str) -> jax.Array:
        return jnp.stack([fields[f"{part.kind}_{name}"][part.index] for part in self._parts])

    def _nearest(self, origins: jax.Array, turns: jax.Array, ray: Vector) -> tuple[Any, Any]:
        """For each ray, the depth and the index of the first part in view; or 0 and -1."""
        extent, limits = self._model.stat.extent, self._model.vis.map
        depths = []
        for shape, group in itertools.groupby(range(len(self._parts)), self._shape_of):
            rows = np.array(list(group))
            origin, size = origins[rows].T[..., None], self._looks["size"][rows].T[..., None]
            direction = [dot(turns[rows, axis].T[..., None], ray) for axis in range(3)]
            depths.extend(SHAPES[shape].hit(origin, direction, size))
        best, nearest = jnp.float32(limits.zfar * extent), jnp.int32(-1)
        for index, depth in enumerate(depths):
            is_nearer = (depth >= limits.znear * extent) & (depth < best)
            best, nearest = jnp.where(is_nearer, depth, best), jnp.where(is_nearer, index, nearest)
        return jnp.where(nearest < 0, 0, best), nearest

    def _shape_of(self, index: int) -> int:
        return self._parts[index].shape

    def _normal(self, shapes: jax.Array, point: Vector, size: Vector) -> Vector:
        normal: Vector = (0.0, 0.0, 1.0)
        for shape in sorted({part.shape for part in self._parts}):
            pairs = zip(SHAPES[shape].normal(point, size), normal, strict=True)
            normal = [jnp.where(shapes == shape, own, other) for own, other in pairs]
        scale = jax.lax.rsqrt(dot(normal, normal) + 1e-30)
        return [scale * x for x in normal]

    def _light(self, fields: Fields, eye: Any, view: Any, point: Vector, normal: Vector) -> Vector:
        """The ambient and diffuse light in each channel."""
        model, head = self._model, self._model.vis.headlight
        sources = [(1.0, normal[2], head.ambient, head.diffuse)] if head.active else []
        for index in np.flatnonzero(model.light_active):
            position, direction = cameras.light_pose(model, index, fields)
            towards, strength = -(direction @ view), 1.0
            if model.light_type[index] != mujoco.mjtLightType.mjLIGHT_DIRECTIONAL:
                offset = [a - b for a, b in zip((position - eye) @ view, point, strict=True)]
                towards, strength = _from_lamp(model, index, offset, towards)
            colors = model.light_ambient[index], model.light_diffuse[index]
            sources.append((strength, dot(normal, towards), *colors))
        return [
            sum(
                strength * (ambient[channel] + diffuse[channel] * jnp.maximum(cosine, 0))
                for strength, cosine, ambient, diffuse in sources
            )
            for channel in range(3)
        ]

    def _texel(
        self, met: dict[str, Any], local: Vector, blur: Any, is_sky: Any, height: Any
    ) -> Vector:
        """The colour of the sky or of a plane's texture, and elsewhere white."""
        scale, first = met["texture_scale"], met["texture_start"][0].astype(jnp.int32)
        offset = met["texture_offset"]
        periods = offset[0] + local[0] * scale[0], offset[1] - local[1] * scale[1]
        column, row = (_level(x - jnp.floor(x), TEXTURE_SIDE) for x in periods)
        place = first + row * TEXTURE_SIDE + column
        place = jnp.where(is_sky, _level((height + 1) / 2, SKY_LEVELS), place)
        packed = jnp.asarray(self._texels).at[place].get(mode="clip")
        # A texture that is too fine for the rays would flicker, so it fades to its mean.
        fade = jnp.clip(2 * blur * jnp.maximum(abs(scale[0]), abs(scale[1])), 0, 1)
        fade = jnp.where(is_sky, 0, jnp.where(first > 0, fade, 1))
        return [
            (1 - fade) / 255 * ((packed >> 8 * channel) & 255) + fade * mean
            for channel, mean in enumerate(met["texture_mean"])
        ]


def _level(share: jax.Array, count: int) -> jax.Array:
    return jnp.clip(share * count, 0, count - 1).astype(jnp.int32)


def _from_lamp(model: mujoco.MjModel, index: int, offset: Vector, axis: Any) -> tuple[Vector, Any]:
    """The direction to a point light or a spotlight, and the share of it that arrives."""
    distance = jnp.sqrt(dot(offset, offset) + 1e-12)
    towards = [x / distance for x in offset]
    strength = 1 / dot(model.light_attenuation[index], (1, distance, distance**2))
    if model.light_type[index] == mujoco.mjtLightType.mjLIGHT_SPOT:
        cosine, exponent = dot(towards, axis), float(model.light_exponent[index])
        focus = jnp.maximum(cosine, 0) ** (int(exponent) if exponent.is_integer() else exponent)
        strength *= jnp.where(cosine >= np.cos(np.radians(model.light_cutoff[index])), focus, 0)
    return towards, strength


def _rows_of(tables: dict[str, Any], rows: jax.Array) -> dict[str, Any]:
    """Each table's columns at `rows`, or 0 at -1. As a product, it is far faster than a gather."""
    whole = jnp.concatenate(list(tables.values()), axis=1, dtype=jnp.float32)
    chosen = whole.T @ (jnp.arange(len(whole))[:, None] == rows).astype(jnp.float32)
    columns = iter(chosen)
    return {name: [next(columns) for _ in range(x.shape[1])] for name, x in tables.items()}


def _texels_and_looks(
    model: mujoco.MjModel, parts: list[scene.Part]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The sky and all textures as packed colours, and tables with a row for each part."""
    images, rows = [scene.sky_colors(model)], []
    for part in parts:
        has_texture = part.texture is not None
        rows.append(
            {
                "shape": [part.shape],
                "size": part.size,
                "color": part.color,
                "emission": [part.emission],
                "texture_start": [sum(map(len, images)) * has_texture],
                "texture_scale": part.texture_scale,
                "texture_offset": part.texture_offset,
                "texture_mean": np.ones(3) if part.texture is None else part.texture.mean((0, 1)),
            }
        )
        if part.texture is not None:
            images.append(part.texture.reshape(-1, 3))
    channels = np.rint(255 * np.concatenate(images)).astype(np.int32).T
    packed = functools.reduce(operator.or_, (x << 8 * index for index, x in enumerate(channels)))
    return packed, {name: np.array([row[name] for row in rows], np.float32) for name in rows[0]}
