"""Room for MJX's contacts, and its contacts with planes as the C engine makes them."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco.mjx._src import collision_driver, math
from mujoco.mjx._src.collision_primitive import collider

from jaxrl.envs.physics import pairs
from jaxrl.envs.physics.mjx_patches import Patches, patched

_GEOM = mujoco.mjtGeom
_OWN_COLLISION, _OWN_COLLIDERS = collision_driver.collision, collision_driver._COLLISION_FUNC
_CAPS = ("max_contact_points", "max_geom_pairs")
_CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
# A direction shorter than this is rounding error in float32.
_TINY = 1e-6


def with_room(model: mujoco.MjModel, max_contacts: int) -> Patches:
    """In place of the model's caps, past which MJX drops contacts, a simulation fails.

    A model without a cap keeps room for every contact that it could have.
    """
    if not could_drop_contacts(model):
        return {}
    caps = _caps(model)
    room = max(caps[_CAPS[0]], max_contacts, 1) if _CAPS[0] in caps else -1

    def collision(model: Any, data: Any) -> Any:
        with patched(_capped_at(-1)):
            found, dimensions = _OWN_COLLISION(model, data), collision_driver.make_condim(model)
        if len(dimensions) == data._impl.ncon:
            return found
        kept, is_full = [], jnp.array(False)
        contact = found._impl.contact
        clearance = contact.dist - contact.includemargin
        for dimension in np.unique(dimensions):
            rows = jnp.asarray(np.flatnonzero(dimensions == dimension))
            if len(rows) > room:
                is_full |= jnp.sum(clearance[rows] < 0) > room
                rows = rows[jax.lax.top_k(-clearance[rows], room)[1]]
            kept.append(rows)
        contact = jax.tree.map(lambda x: x[jnp.concatenate(kept)], contact)
        qvel = jnp.where(is_full, jnp.nan, data.qvel)
        return found.tree_replace({"_impl.contact": contact, "qvel": qvel})

    return {**_capped_at(room), (collision_driver, "collision"): collision}


def could_drop_contacts(model: mujoco.MjModel) -> bool:
    """Whether MJX's reading of the model's caps leaves out any contact that it could have."""
    if not _caps(model) or model.opt.disableflags & pairs.NO_CONTACTS:
        return False
    with patched({}):  # Not while another thread has patches in place.
        capped = len(collision_driver.make_condim(model))
    with patched(_capped_at(-1)):
        return capped < len(collision_driver.make_condim(model))


def _caps(model: mujoco.MjModel) -> dict[str, int]:
    numerics = (model.numeric(index) for index in range(model.nnumeric))
    return {x.name: int(x.data[0]) for x in numerics if x.name in _CAPS and x.data[0] >= 0}


def _capped_at(room: int) -> Patches:
    return {(collision_driver, "_numeric"): lambda _, name: room if name == _CAPS[0] else -1}


def _on_plane(plane: Any, points: jax.Array, radius: Any, frame: jax.Array) -> Any:
    """The contacts of balls at these points."""
    normal = plane.mat[:, 2]
    distances = (points - plane.pos) @ normal - radius
    middles = points - (radius + distances[:, None] / 2) * normal
    return distances, middles, jnp.broadcast_to(frame, (len(points), 3, 3))


def _across(axis: jax.Array, vector: jax.Array, otherwise: jax.Array) -> jax.Array:
    """The direction of a vector's part across an axis. A difference would lose it to rounding."""
    unit, length = math.normalize_with_norm(jnp.cross(axis, jnp.cross(vector, axis)))
    return jnp.where(length < _TINY, otherwise, unit)


@collider(ncon=2)
def _plane_capsule(plane: Any, capsule: Any) -> Any:
    """The friction pyramid follows the capsule's axis however steep that is."""
    normal, axis = plane.mat[:, 2], capsule.mat[:, 2]
    along = _across(normal, axis, -math.make_frame(normal)[2])
    ends = capsule.pos + np.array([[1.0], [-1.0]]) * axis * capsule.size[1]
    frame = jnp.stack([normal, along, jnp.cross(normal, along)])
    return _on_plane(plane, ends, capsule.size[0], frame)


@collider(ncon=4)
def _plane_box(plane: Any, box: Any) -> Any:
    """Each of the four lowest corners touches, and not only those near the lowest."""
    corners, normal = box.pos + _CORNERS * box.size @ box.mat.T, plane.mat[:, 2]
    lowest = jax.lax.top_k(-corners @ normal, 4)[1]
    return _on_plane(plane, corners[lowest], 0.0, math.make_frame(normal))


@collider(ncon=4)
def _plane_cylinder(plane: Any, cylinder: Any) -> Any:
    """The lowest point of each rim, and two more that make a triangle on the lower one."""
    normal, axis = plane.mat[:, 2], cylinder.mat[:, 2]
    down = jnp.where(normal @ axis > 0, -axis, axis)
    rim = cylinder.size[0] * _across(axis, -normal, cylinder.mat[:, 0])
    side, half = np.sqrt(0.75) * jnp.cross(rim, down), down * cylinder.size[1]
    offsets = jnp.stack([half + rim, rim - half, half - rim / 2 + side, half - rim / 2 - side])
    return _on_plane(plane, cylinder.pos + offsets, 0.0, math.make_frame(normal))


def on_planes(model: mujoco.MjModel) -> Patches:
    """These in place of MJX's own, where that makes a difference."""
    touching = pairs.pairs_by_shapes(model)
    ours = {"box": _plane_box, "cylinder": _plane_cylinder}
    if _capsules_turn(model, touching.get(("plane", "capsule"), [])):
        ours["capsule"] = _plane_capsule
    changes = {
        (_GEOM.mjGEOM_PLANE.value, getattr(_GEOM, f"mjGEOM_{shape.upper()}").value): collide
        for shape, collide in ours.items()
        if ("plane", shape) in touching
    }
    return {(collision_driver, "_COLLISION_FUNC"): _OWN_COLLIDERS | changes} if changes else {}


def _capsules_turn(model: mujoco.MjModel, touching: list[tuple[int, int, int]]) -> bool:
    """MJX gives a steep capsule the world's y axis, which is as good in a model that is flat."""
    axes = pairs.sampled_axes(model)
    is_pyramid = model.opt.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL
    for plane, capsule, pair in touching:
        if model.geom_condim[[plane, capsule]].max() == 1 and pair < 0:
            continue
        is_uneven = pair >= 0 and np.ptp(model.pair_friction[pair, :2]) > 0
        leaves_xz = abs(axes[[plane, capsule], :, 1]).max(axis=1) > _TINY
        if is_uneven or leaves_xz[0] or (leaves_xz[1] and is_pyramid):
            return True
    return False
