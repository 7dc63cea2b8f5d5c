"""The model that an engine is built on, when each simulation has its own values of some arrays.

Engines take shortcuts that depend on a model's values. A template allows none that a draw could
break. Its values differ from the model's only in `varied` arrays, which every simulation replaces.
"""

import copy
from collections.abc import Collection

import mujoco
import numpy as np

# They end a saved model, in this order.
_SPARSITY = (
    *("M_rownnz", "M_rowadr", "M_colind", "mapM2M"),
    *("D_rownnz", "D_rowadr", "D_diag", "D_colind", "mapM2D", "mapD2M"),
)
_ALIGNMENT = 64


def template(model: mujoco.MjModel, varied: Collection[str]) -> mujoco.MjModel:
    """The model itself if nothing varies."""
    if not varied:
        return model
    model = without_simple_bodies(model) if "body_ipos" in varied else copy.copy(model)
    if "body_ipos" in varied:
        model.body_sameframe = model.geom_sameframe = model.site_sameframe = 0
        # A body's bounding boxes move with its centre of mass, and its geoms do not.
        for first, count in zip(model.body_bvhadr[1:], model.body_bvhnum[1:], strict=True):
            model.bvh_aabb[first : first + count, 3:] += mujoco.mjMAXVAL
    for name in {"dof_damping", "dof_frictionloss"}.intersection(varied):
        setattr(model, name, 1)
    if "pair_friction" in varied:
        model.pair_friction[:, :2] = 1, 2
    if "actuator_gainprm" in varied:
        model.actuator_gainprm[model.actuator_gaintype == mujoco.mjtGain.mjGAIN_AFFINE, 2] = -1
    if "actuator_biasprm" in varied:
        model.actuator_biasprm[model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE, 2] = -1
    if "actuator_forcerange" in varied:
        model.actuator_forcelimited = True
    return model


def without_simple_bodies(model: mujoco.MjModel) -> mujoco.MjModel:
    """A copy with the mass matrix that `simple="false"` on every moving body would give.

    That of a simple body stores only its diagonal. A compiled model cannot grow, and may have no
    source to compile again, so this edits its saved form.
    """
    model = copy.copy(model)
    model.body_simple[model.body_dofnum > 0] = model.dof_simplenum = 0
    rows, columns = np.arange(model.nv).repeat(model.D_rownnz), model.D_colind
    lower = np.flatnonzero(columns <= rows)
    places = np.zeros((model.nv, model.nv), int)
    places[rows[lower], columns[lower]] = places[columns[lower], rows[lower]] = range(len(lower))
    counts = np.bincount(rows[lower])
    old = {name: getattr(model, name) for name in _SPARSITY}
    new = old | {
        "M_rownnz": counts,
        "M_rowadr": counts.cumsum() - counts,
        "M_colind": columns[lower],
        "mapM2M": (model.dof_Madr + places.diagonal())[rows[lower]] - np.arange(len(lower)),
        "mapM2D": places[rows, columns],
        "mapD2M": lower,
    }
    sizes = dict(zip(model._size_fields, model._sizes, strict=True))
    sizes |= {"nC": len(lower), "nbuffer": model.nbuffer + _span(new) - _span(old)}
    mujoco.mj_saveModel(model, buffer=(saved := np.zeros(mujoco.mj_sizeModel(model), np.uint8)))
    head = saved.tobytes().removesuffix(_as_bytes(old))
    head = head.replace(model._sizes.tobytes(), np.array([*sizes.values()], np.int64).tobytes(), 1)
    return mujoco.MjModel.from_binary_path("model.mjb", {"model.mjb": head + _as_bytes(new)})


def _as_bytes(arrays: dict[str, np.ndarray]) -> bytes:
    return np.concatenate([*arrays.values()], dtype=np.int32).tobytes()


def _span(arrays: dict[str, np.ndarray]) -> int:
    """The bytes that they take in memory, where each begins at an aligned address."""
    *others, last = (4 * len(x) for x in arrays.values())
    return sum(size + -size % _ALIGNMENT for size in others) + last
