"""The ambient and diffuse light of MuJoCo's lamps. Vectors are in the camera's frame."""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.envs.physics.state import Fields
from jaxrl.envs.pixels import cameras
from jaxrl.envs.pixels.shapes import Vector, dot


def poses_in_view(model: mujoco.MjModel, fields: Fields, eye: Any, view: Any) -> list[Any]:
    """For each active light, its position and the direction against which it shines."""
    poses = (cameras.light_pose(model, x, fields) for x in _active(model))
    return [((position - eye) @ view, -direction @ view) for position, direction in poses]


def light_on(model: mujoco.MjModel, poses: list[Any], point: Vector, normal: Vector) -> Vector:
    """The light in each channel. The normal may have any length."""
    scale, head = jax.lax.rsqrt(dot(normal, normal) + 1e-30), model.vis.headlight
    sources = [(1.0, normal[2], head.ambient, head.diffuse)] if head.active else []
    for index, (position, axis) in zip(_active(model), poses, strict=True):
        strength, cosine = 1.0, dot(normal, axis)
        if model.light_type[index] != mujoco.mjtLightType.mjLIGHT_DIRECTIONAL:
            offset = [a - b for a, b in zip(position, point, strict=True)]
            nearness = jax.lax.rsqrt(dot(offset, offset) + 1e-12)
            strength = _strength(model, index, nearness, nearness * dot(offset, axis))
            cosine = nearness * dot(normal, offset)
        sources.append((strength, cosine, model.light_ambient[index], model.light_diffuse[index]))
    return [
        sum(
            strength * (ambient[channel] + diffuse[channel] * jnp.maximum(scale * cosine, 0))
            for strength, cosine, ambient, diffuse in sources
        )
        for channel in range(3)
    ]


def _active(model: mujoco.MjModel) -> list[int]:
    return [index for index in range(model.nlight) if model.light_active[index]]


def _strength(model: mujoco.MjModel, index: int, nearness: jax.Array, cosine: jax.Array) -> Any:
    """The share of a lamp's light that arrives, given 1 / distance and the cosine from its axis."""
    constant, linear, square = map(float, model.light_attenuation[index])
    strength = 1 / (
        constant + (linear + square / nearness) / nearness if linear or square else constant
    )
    if model.light_type[index] != mujoco.mjtLightType.mjLIGHT_SPOT:
        return strength
    exponent = float(model.light_exponent[index])
    focus = jnp.maximum(cosine, 0) ** (int(exponent) if exponent.is_integer() else exponent)
    in_cone = cosine >= np.float32(np.cos(np.radians(model.light_cutoff[index])))
    return strength * jnp.where(in_cone, focus, 0)
