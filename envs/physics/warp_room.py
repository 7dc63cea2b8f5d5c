"""How many contacts and constraints Warp must make room for."""

import mujoco
import numpy as np

from jaxrl.envs.physics.pairs import NO_CONTACTS

_GEOM = mujoco.mjtGeom
_SPARE_WORLDS = 16


def pooled_contacts(model: mujoco.MjModel, pairs: np.ndarray, max_contacts: int, count: int) -> int:
    """The size of the one buffer that holds the contacts of `count` worlds.

    When it is full, contacts of any world are dropped. So beside the usual room it has enough for
    some worlds in which all the `pairs` of geoms touch.
    """
    if model.opt.disableflags & NO_CONTACTS:
        return 0
    worst = sum(_most_contacts(model, {*model.geom_type[pair].tolist()}) for pair in pairs)
    worst += model.nflex * (model.ngeom + model.nflex) * mujoco.mjMAXCONPAIR
    return int(count * max_contacts + min(count, _SPARE_WORLDS) * max(0, worst - max_contacts))


def constraint_rows(model: mujoco.MjModel, max_contacts: int) -> int:
    """Those of one world, which fails alone if it needs more."""
    dimensions = max([1, *model.geom_condim, *model.pair_dim])
    rows_per_contact = max(1, 2 * (dimensions - 1))
    limits = model.jnt_limited.sum() + model.tendon_limited.sum()
    frictions = (model.dof_frictionloss > 0).sum() + (model.tendon_frictionloss > 0).sum()
    # Both ends of a narrow range can be active.
    rows = 2 * limits if (model.jnt_margin.any() or model.tendon_margin.any()) else limits
    return int(max_contacts * rows_per_contact + rows + frictions + model.ncap + 6 * model.neq)


def _most_contacts(model: mujoco.MjModel, kinds: set[int]) -> int:
    if int(_GEOM.mjGEOM_HFIELD) in kinds:
        return int(mujoco.mjMAXCONPAIR)
    if int(_GEOM.mjGEOM_SDF) in kinds:
        return int(model.opt.sdf_initpoints)
    if int(_GEOM.mjGEOM_SPHERE) in kinds:
        return 1
    return 2 if kinds <= {int(_GEOM.mjGEOM_PLANE), int(_GEOM.mjGEOM_CAPSULE)} else 8
