"""Where rays meet MuJoCo's primitive shapes, in each shape's own frame.

A vector is three separate arrays, which XLA turns into flat loops over the rays. A ray is
`origin + t * direction`. Each `_hit` gives the t at which it enters, or infinity if it misses.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from mujoco import mjtGeom

Vector = Any
"""Three numbers or arrays, in any sequence."""

_TINY, _ENDLESS = 1e-20, 1e9


class Shape(NamedTuple):
    """One kind of geom."""

    hit: Callable[[Vector, Vector, Vector], jax.Array]
    """Of the origin, the direction and the size."""
    normal: Callable[[Vector, Vector], Vector]
    """Of the point and the size. It need not have length 1."""
    extent: Callable[[Vector], Vector]
    """Of the size: half the sides of a box around it."""


def dot(a: Vector, b: Vector) -> Any:
    """The inner product."""
    return sum(x * y for x, y in zip(a, b, strict=True))


def _ball_span(origin: Vector, direction: Vector, radius: Any) -> tuple[Any, Any, Any]:
    """Whether a ray meets a ball or a disc, and where it enters and leaves."""
    inverse = 1 / (dot(direction, direction) + _TINY)
    middle = -dot(origin, direction) * inverse
    # Through the nearest point, since the textbook discriminant cancels for thin, far shapes.
    nearest = [o + middle * d for o, d in zip(origin, direction, strict=True)]
    depth = radius**2 - dot(nearest, nearest)
    half = jnp.sqrt(jnp.maximum(depth, 0) * inverse)
    return depth >= 0, middle - half, middle + half


def _slab_span(origin: Any, direction: Any, half_width: Any) -> tuple[Any, Any]:
    inverse = 1 / jnp.where(direction == 0, _TINY, direction)
    a, b = (-half_width - origin) * inverse, (half_width - origin) * inverse
    return jnp.minimum(a, b), jnp.maximum(a, b)


def _hit_plane(origin: Vector, direction: Vector, size: Vector) -> jax.Array:
    t = -origin[2] / jnp.minimum(direction[2], -_TINY)
    met = direction[2] < 0
    for axis in range(2):  # A size of 0 is no bound.
        met &= (size[axis] == 0) | (abs(origin[axis] + t * direction[axis]) <= size[axis])
    return jnp.where(met, t, jnp.inf)


def _hit_sphere(origin: Vector, direction: Vector, size: Vector) -> jax.Array:
    met, entry, _ = _ball_span(origin, direction, size[0])
    return jnp.where(met, entry, jnp.inf)


def _hit_ellipsoid(origin: Vector, direction: Vector, size: Vector) -> jax.Array:
    origin, direction = ([v[axis] / size[axis] for axis in range(3)] for v in (origin, direction))
    return _hit_sphere(origin, direction, [1.0])


def _hit_capsule(origin: Vector, direction: Vector, size: Vector) -> jax.Array:
    # A capsule is a sliding ball. The ray enters the one nearest to where it enters their tube.
    in_tube, entry, _ = _ball_span(origin[:2], direction[:2], size[0])
    height = origin[2] + entry * direction[2]
    center = jnp.clip(height, -size[1], size[1])
    on_end = _hit_sphere([*origin[:2], origin[2] - center], direction, size)
    return jnp.where(in_tube, jnp.where(abs(height) <= size[1], entry, on_end), jnp.inf)


def _hit_cylinder(origin: Vector, direction: Vector, size: Vector) -> jax.Array:
    in_tube, *tube = _ball_span(origin[:2], direction[:2], size[0])
    slab = _slab_span(origin[2], direction[2], size[1])
    entry = jnp.maximum(tube[0], slab[0])
    return jnp.where(in_tube & (entry <= jnp.minimum(tube[1], slab[1])), entry, jnp.inf)


def _hit_box(origin: Vector, direction: Vector, size: Vector) -> jax.Array:
    x, y, z = map(_slab_span, origin, direction, size)
    entry = jnp.maximum(jnp.maximum(x[0], y[0]), z[0])
    return jnp.where(entry <= jnp.minimum(jnp.minimum(x[1], y[1]), z[1]), entry, jnp.inf)


def _cylinder_normal(point: Vector, size: Vector) -> Vector:
    on_cap = size[1] - abs(point[2]) < size[0] - jnp.sqrt(dot(point[:2], point[:2]))
    return [jnp.where(on_cap == (axis == 2), point[axis], 0) for axis in range(3)]


def _box_normal(point: Vector, size: Vector) -> Vector:
    gaps = [size[axis] - abs(point[axis]) for axis in range(3)]
    on_x = gaps[0] <= jnp.minimum(gaps[1], gaps[2])
    on_y = ~on_x & (gaps[1] <= gaps[2])
    return [jnp.where(on, x, 0) for on, x in zip((on_x, on_y, ~on_x & ~on_y), point, strict=True)]


def _capsule_normal(point: Vector, size: Vector) -> Vector:
    return *point[:2], point[2] - jnp.clip(point[2], -size[1], size[1])


PLANE = int(mjtGeom.mjGEOM_PLANE)
SHAPES = {
    PLANE: Shape(
        _hit_plane,
        lambda point, size: (0.0, 0.0, 1.0),
        lambda size: (size[0] or _ENDLESS, size[1] or _ENDLESS, 0),
    ),
    int(mjtGeom.mjGEOM_SPHERE): Shape(
        _hit_sphere, lambda point, size: point, lambda size: [size[0]] * 3
    ),
    int(mjtGeom.mjGEOM_CAPSULE): Shape(
        _hit_capsule, _capsule_normal, lambda size: (size[0], size[0], size[0] + size[1])
    ),
    int(mjtGeom.mjGEOM_ELLIPSOID): Shape(
        _hit_ellipsoid, lambda point, size: [point[i] / size[i] ** 2 for i in range(3)], tuple
    ),
    int(mjtGeom.mjGEOM_CYLINDER): Shape(
        _hit_cylinder, _cylinder_normal, lambda size: (size[0], size[0], size[1])
    ),
    int(mjtGeom.mjGEOM_BOX): Shape(_hit_box, _box_normal, tuple),
}
