"""Which geoms of a model can touch, and how they can lie."""

from collections.abc import Callable, Mapping

import mujoco
import numpy as np

NO_CONTACTS = mujoco.mjtDisableBit.mjDSBL_CONTACT | mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
_POSES = 4
_MIXES: dict[mujoco.mjtFricMix, Callable[..., np.ndarray]] = {
    mujoco.mjtFricMix.mjFRICMIX_MIN: np.minimum,
    mujoco.mjtFricMix.mjFRICMIX_GEOMETRIC: lambda first, second: np.sqrt(first * second),
}


def pairs_by_shapes(model: mujoco.MjModel) -> dict[tuple[str, str], list[tuple[int, int, int]]]:
    """Each pair is two geoms and its `<pair>` or -1. Shapes have MJCF's names, in its order."""
    from mujoco.mjx._src import collision_driver  # Late, because it takes seconds.

    found: dict[tuple[str, str], list[tuple[int, int, int]]] = {}
    if not model.opt.disableflags & NO_CONTACTS:
        for first, second, pair in collision_driver.geom_pairs(model):
            shapes = shape_name(model.geom_type[first]), shape_name(model.geom_type[second])
            found.setdefault(shapes, []).append((int(first), int(second), int(pair)))
    return found


def lowest_friction(model: mujoco.MjModel, drawn: Mapping[str, np.ndarray]) -> float:
    """The least sliding friction of any contact that has some, over the `drawn` arrays too."""
    of_geoms = drawn.get("geom_friction", model.geom_friction)[..., 0]
    of_pairs = drawn.get("pair_friction", model.pair_friction)[..., :2]
    mix, lowest = _MIXES.get(mujoco.mjtFricMix(model.opt.fricmix), np.maximum), np.inf
    for *geoms, pair in (x for touching in pairs_by_shapes(model).values() for x in touching):
        priorities = model.geom_priority[geoms]
        deciding = np.array(geoms)[priorities == priorities.max()]
        if pair >= 0 and model.pair_dim[pair] > 1:
            lowest = min(lowest, of_pairs[..., pair, :].min())
        elif pair < 0 and model.geom_condim[deciding].max() > 1:
            lowest = min(lowest, mix(of_geoms[..., deciding[0]], of_geoms[..., deciding[-1]]).min())
    return float(lowest)


def shape_name(kind: int) -> str:
    """As in MJCF."""
    return str(mujoco.mjtGeom(kind).name).removeprefix("mjGEOM_").lower()


def sampled_axes(model: mujoco.MjModel) -> np.ndarray:
    """[geom, pose, 3]: each geom's z axis in a few random poses."""
    data, rng = mujoco.MjData(model), np.random.default_rng(0)
    axes = np.empty((model.ngeom, _POSES, 3))
    for pose in range(_POSES):
        mujoco.mj_integratePos(model, data.qpos, rng.normal(size=model.nv), 1.0)
        mujoco.mj_kinematics(model, data)
        axes[:, pose] = data.geom_xmat[:, 2::3]
    return axes
