"""Where a model's cameras and lights are."""

from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco import mjtCamLight

from jaxrl.core import ConfigError, unknown_name
from jaxrl.envs.physics.state import Fields

BODY_FIELDS = ("xpos", "xmat", "subtree_com")
FREE_CAMERA = -1
"""MuJoCo's default view of the whole model, for one that has no camera."""


def find_camera(model: mujoco.MjModel, name: str | None) -> int:
    """The index of the named camera, or of the first."""
    names = [model.camera(index).name for index in range(model.ncam)]
    if name is None:
        return 0 if names else FREE_CAMERA
    if not any(names):
        raise ConfigError(f"The model has no named camera, so leave camera={name!r} unset.")
    if name not in names:
        raise unknown_name("camera", name, filter(None, names))
    return names.index(name)


def check_pinhole(model: mujoco.MjModel, camera: int) -> None:
    """Refuses a camera that its field of view does not describe."""
    if camera == FREE_CAMERA:
        is_plain = not model.vis.global_.orthographic
    else:
        lens = (model.cam_projection, model.cam_sensorsize, model.cam_distortion)
        is_plain = not any(np.any(x[camera]) for x in lens)
    if not is_plain:
        raise ConfigError(
            "The jax renderer needs a perspective camera that is set by `fovy`, with no sensor "
            "size or distortion. Choose another camera."
        )


def half_view(model: mujoco.MjModel, camera: int) -> float:
    """Half the frame's side at a depth of 1."""
    degrees = model.vis.global_.fovy if camera == FREE_CAMERA else model.cam_fovy[camera]
    return float(np.tan(np.radians(degrees) / 2))


def camera_pose(model: mujoco.MjModel, camera: int, fields: Fields) -> tuple[Any, Any]:
    """Its position, and a matrix whose columns point right, up and backwards."""
    if camera == FREE_CAMERA:
        return _free_pose(model)
    position, target = _place(model, "cam", camera, fields)
    if target is not None:
        return position, _looking_along(target - position)
    if _tracks(model, "cam", camera):
        return position, model.cam_mat0[camera].reshape(3, 3)
    mujoco.mju_quat2Mat(local := np.zeros(9), model.cam_quat[camera])
    return position, fields["xmat"][model.cam_bodyid[camera]] @ local.reshape(3, 3)


def light_pose(model: mujoco.MjModel, light: int, fields: Fields) -> tuple[Any, Any]:
    """Its position, and the unit direction in which it shines."""
    position, target = _place(model, "light", light, fields)
    if target is not None:
        return position, _unit(target - position)
    if _tracks(model, "light", light):
        return position, model.light_dir0[light]
    return position, fields["xmat"][model.light_bodyid[light]] @ model.light_dir[light]


def _tracks(model: mujoco.MjModel, kind: str, index: int) -> bool:
    mode = getattr(model, f"{kind}_mode")[index]
    return int(mode) in map(int, (mjtCamLight.mjCAMLIGHT_TRACK, mjtCamLight.mjCAMLIGHT_TRACKCOM))


def _place(model: mujoco.MjModel, kind: str, index: int, fields: Fields) -> tuple[Any, Any]:
    """The position of a `cam` or a `light`, and that of its target if it has one."""

    def own(name: str) -> Any:
        return getattr(model, f"{kind}_{name}")[index]

    mode, body, target = own("mode"), own("bodyid"), own("targetbodyid")
    if mode == mjtCamLight.mjCAMLIGHT_TRACK:
        return fields["xpos"][body] + own("pos0"), None
    if mode == mjtCamLight.mjCAMLIGHT_TRACKCOM:
        return fields["subtree_com"][body] + own("poscom0"), None
    position = fields["xpos"][body] + fields["xmat"][body] @ own("pos")
    if mode == mjtCamLight.mjCAMLIGHT_FIXED or target < 0:
        return position, None
    aim = "xpos" if mode == mjtCamLight.mjCAMLIGHT_TARGETBODY else "subtree_com"
    return position, fields[aim][target]


def _free_pose(model: mujoco.MjModel) -> tuple[np.ndarray, np.ndarray]:
    mujoco.mjv_defaultFreeCamera(model, camera := mujoco.MjvCamera())
    azimuth, elevation = np.radians([camera.azimuth, camera.elevation])
    right = np.array([np.sin(azimuth), -np.cos(azimuth), 0])
    level = np.cos(elevation)
    back = -np.array([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)])
    return camera.lookat + camera.distance * back, np.stack([right, np.cross(back, right), back], 1)


def _looking_along(forward: jax.Array) -> jax.Array:
    back = _unit(-forward)
    right = _unit(jnp.cross(jnp.array([0.0, 0.0, 1.0]), back))
    return jnp.stack([right, jnp.cross(back, right), back], axis=1)


def _unit(vector: jax.Array) -> jax.Array:
    """As in MuJoCo, a vector without length becomes the x axis."""
    length = jnp.linalg.norm(vector)
    return jnp.where(length > 1e-15, vector / length, jnp.array([1.0, 0.0, 0.0]))
