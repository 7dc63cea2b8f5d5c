"""What MJX and Warp simulate as the C engine does. Anything else is refused by name.

The lists say what is allowed, so a value that a later MuJoCo adds is refused too. Each entry is
compared with the C engine in tests/envs/physics/test_agreement.py.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import mujoco
import numpy as np

from jaxrl.envs.physics import models, pairs, reviewed

_SENSOR, _OFF = mujoco.mjtSensor, mujoco.mjtDisableBit
_ON_BOTH = {
    "integrator": "euler rk4 implicitfast",
    "solver": "newton cg",
    "cone": "pyramidal elliptic",
    "fricmix": "max geometric min",
    "solmix": "average series",
    "disabled flag": "constraint equality frictionloss limit contact spring damper gravity "
    "clampctrl warmstart filterparent actuation refsafe sensor eulerdamp island multiccd",
    "enabled flag": "invdiscrete",
    "joint": "free ball slide hinge",
    "equality": "connect weld joint tendon",
    "tendon path": "joint site pulley sphere cylinder spool",
    "tension reference": "mean first last",
    "transmission": "joint jointinparent site tendon",
    "actuator dynamics": "none integrator filter filterexact muscle",
    "actuator gain": "fixed affine muscle",
    "actuator bias": "none affine muscle",
    "sensor": "touch accelerometer velocimeter gyro force torque magnetometer rangefinder "
    "camprojection jointpos jointvel tendonpos tendonvel actuatorpos actuatorvel actuatorfrc "
    "jointactfrc tendonactfrc ballquat ballangvel framepos framequat framexaxis frameyaxis "
    "framezaxis framelinvel frameangvel framelinacc frameangacc subtreecom subtreelinvel "
    "subtreeangmom contact clock",
    "collision": "plane-sphere plane-capsule plane-ellipsoid plane-cylinder plane-box "
    "sphere-sphere sphere-capsule sphere-box sphere-mesh capsule-capsule",
    "ray's target": "plane sphere capsule ellipsoid box mesh",
    "touch site": "sphere capsule ellipsoid box",
}
_ON_ONE = {
    "mjx": {"disabled flag": "midphase autoreset nativeccd"},
    "warp": {
        "integrator": "implicit",
        "enabled flag": "energy",
        "transmission": "slidercrank body",
        "actuator dynamics": "pid dcmotor",
        "actuator gain": "pid dcmotor",
        "actuator bias": "dcmotor",
        "sensor": "jointlimitpos jointlimitvel jointlimitfrc tendonlimitpos tendonlimitvel "
        "tendonlimitfrc insidesite geomdist geomnormal geomfromto e_potential e_kinetic",
        "collision": "plane-mesh sphere-ellipsoid sphere-cylinder capsule-ellipsoid "
        "capsule-cylinder capsule-box capsule-mesh ellipsoid-ellipsoid ellipsoid-cylinder "
        "ellipsoid-box ellipsoid-mesh cylinder-cylinder cylinder-box cylinder-mesh box-box "
        "box-mesh mesh-mesh",
        "ray's target": "hfield cylinder",
        "touch site": "cylinder",
    },
}
# MJX loads a model that sets these, and never reads them.
_IGNORED_BY_MJX = {
    "jnt_stiffnesspoly": "a joint's polynomial stiffness",
    "dof_dampingpoly": "a joint's polynomial damping",
    "tendon_stiffnesspoly": "a tendon's polynomial stiffness",
    "tendon_dampingpoly": "a tendon's polynomial damping",
    "actuator_damping": "an actuator's damping",
    "actuator_dampingpoly": "an actuator's polynomial damping",
    "actuator_armature": "an actuator's armature",
    "actuator_actearly": "an actuator's actearly",
    "geom_surfacevel": "a geom's surfacevel",
    "geom_adhesion": "a geom's adhesion",
    "pair_adhesion": "a pair's adhesion",
}
# With less, MJX's contacts lose their precision, and at 0 a resting body is flung away.
_LEAST_FRICTION_ON_MJX = 0.01
# Gymnasium's humanoid, whose PGS converges, so that Newton finds the same forces.
_NEWTON_WILL_DO = {"48d825e62752"}


def allowed(engine: str, kind: str) -> list[str]:
    """The values of one kind that agree on `mjx` or `warp`."""
    return f"{_ON_BOTH[kind]} {_ON_ONE[engine].get(kind, '')}".split()


def newton_will_do(model: mujoco.MjModel) -> bool:
    """Whether the model asks for PGS, and is known to move the same under Newton."""
    is_pgs = model.opt.solver == mujoco.mjtSolver.mjSOL_PGS
    is_pyramid = model.opt.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL
    return bool(is_pgs and is_pyramid and models.fingerprint(model) in _NEWTON_WILL_DO)


def disagreements(engine: str, model: mujoco.MjModel, fields: tuple[str, ...]) -> list[str]:
    """Each thing for which the engine would give other values of these fields than `c` does."""
    if engine == "c":
        return []
    senses = "sensordata" in fields and not model.opt.disableflags & _OFF.mjDSBL_SENSOR
    found: dict[tuple[str, str], str] = {}
    for kind, value, remark in used(model, senses=senses):
        if value not in allowed(engine, kind):
            found.setdefault((kind, value), f"the {kind} {value}{remark}")
    has_force_sensor = any(len(_sensors(model, kind)) for kind in ("FORCE", "TORQUE"))
    reads_forces = "cfrc_ext" in fields or (senses and has_force_sensor)
    cases = _of_both(model)
    if engine == "mjx":
        cases |= _of_mjx(model, senses, reads_forces)
    elif reads_forces and model.tendon_armature[_is_spatial(model)].any():
        cases["cfrc_ext or a force sensor, with a spatial tendon's armature"] = True
    return [
        *found.values(),
        *(name for name, is_there in cases.items() if is_there),
        *(f"{name}, which is newer than these checks" for name in reviewed.newer_settings(model)),
    ]


def slippery_contacts(
    engine: str, model: mujoco.MjModel, drawn: Mapping[str, np.ndarray], factor: float
) -> list[str]:
    """One more disagreement, which depends on an episode's draws and its factor on friction."""
    lowest = factor * pairs.lowest_friction(model, drawn) if engine == "mjx" else np.inf
    if round(lowest, 6) >= _LEAST_FRICTION_ON_MJX:
        return []
    return [
        f"a contact's friction of {lowest:.2g}, which is below {_LEAST_FRICTION_ON_MJX} "
        '(condim="1" gives no friction)'
    ]


def used(model: mujoco.MjModel, *, senses: bool) -> Iterator[tuple[str, str, str]]:
    """The kind and value of each choice that the model makes, and a remark for a message."""
    options = model.opt
    choices = {
        "integrator": (mujoco.mjtIntegrator, options.integrator),
        "solver": (mujoco.mjtSolver, options.solver),
        "cone": (mujoco.mjtCone, options.cone),
        "fricmix": (mujoco.mjtFricMix, options.fricmix),
        "solmix": (mujoco.mjtSolMix, options.solmix),
        "disabled flag": (_OFF, _bits(options.disableflags)),
        "enabled flag": (mujoco.mjtEnableBit, _bits(options.enableflags)),
        "joint": (mujoco.mjtJoint, model.jnt_type),
        "equality": (mujoco.mjtEq, model.eq_type),
        "tendon path": (mujoco.mjtWrap, model.wrap_type),
        "tension reference": (mujoco.mjtTendonRef, model.tendon_tensionref),
        "transmission": (mujoco.mjtTrn, model.actuator_trntype),
        "actuator dynamics": (mujoco.mjtDyn, model.actuator_dyntype),
        "actuator gain": (mujoco.mjtGain, model.actuator_gaintype),
        "actuator bias": (mujoco.mjtBias, model.actuator_biastype),
        "sensor": (_SENSOR, model.sensor_type if senses else []),
    }
    for kind, (enum, values) in choices.items():
        for value in np.unique(values).tolist():
            name = enum(value).name.partition("_")[2].lower()
            yield kind, name, " (solver=newton replaces it)" if name == "pgs" else ""
    for shapes, ((first, second, _), *_) in pairs.pairs_by_shapes(model).items():
        geoms = f"{_name(model, 'geom', first)} and {_name(model, 'geom', second)}"
        yield "collision", "-".join(shapes), f" (geoms {geoms})"
    if senses:
        yield from _sensed_shapes(model)


def _sensed_shapes(model: mujoco.MjModel) -> Iterator[tuple[str, str, str]]:
    for sensor in _sensors(model, "TOUCH"):
        shape = pairs.shape_name(model.site_type[model.sensor_objid[sensor]])
        yield "touch site", shape, f" (sensor {_name(model, 'sensor', sensor)})"
    alphas = np.concatenate([model.mat_rgba[:, 3], [0.0]])[model.geom_matid]
    is_visible = np.where(model.geom_matid < 0, model.geom_rgba[:, 3], alphas) > 0
    for sensor in _sensors(model, "RANGEFINDER"):
        on_site = model.sensor_objtype[sensor] == mujoco.mjtObj.mjOBJ_SITE
        body = (model.site_bodyid if on_site else model.cam_bodyid)[model.sensor_objid[sensor]]
        remark = f" (rangefinder {_name(model, 'sensor', sensor)})"
        for shape in np.unique(model.geom_type[is_visible & (model.geom_bodyid != body)]):
            yield "ray's target", pairs.shape_name(shape), remark


def blind_rangefinders(model: mujoco.MjModel) -> list[str]:
    """The shapes that a rangefinder of this model would see through on MJX."""
    return [
        f"{shape}{remark}"
        for kind, shape, remark in _sensed_shapes(model)
        if kind == "ray's target" and shape not in allowed("mjx", kind)
    ]


def _of_both(model: mujoco.MjModel) -> dict[str, Any]:
    def of_constraints(parameter: str) -> np.ndarray:
        names = [f"{kind}_{parameter}" for kind in ("geom", "pair", "jnt", "dof", "eq")]
        names += [f"tendon_{parameter}_{kind}" for kind in ("lim", "fri")]
        return np.concatenate([getattr(model, name) for name in names]).T

    (first, last, width, *_), solref = of_constraints("solimp"), of_constraints("solref")
    return {
        "noslip_iterations": model.opt.noslip_iterations,
        "a flex": model.nflex,
        "a plugin": model.nplugin,
        "a solimp that falls, or has no width": (
            (first > last) | (first < last) & (width <= 0)
        ).any(),
        "a solref with one positive number": ((solref[0] > 0) != (solref[1] > 0)).any(),
    }


def _of_mjx(model: mujoco.MjModel, senses: bool, reads_forces: bool) -> dict[str, Any]:
    options = model.opt
    is_narrow = [
        limited & (np.ptp(ends, axis=1) < 2 * margin)
        for limited, ends, margin in (
            (model.jnt_limited, model.jnt_range, model.jnt_margin),
            (model.tendon_limited, model.tendon_range, model.tendon_margin),
        )
    ]
    groups = 1 << model.actuator_group.clip(0, 30)
    cases = {name: getattr(model, field).any() for field, name in _IGNORED_BY_MJX.items()} | {
        "a body that a mocap body carries": (model.body_mocapid[model.body_parentid] >= 0).any(),
        "actuatorgroupdisable": (groups & options.disableactuator).any(),
        'fluidshape="ellipsoid"': model.geom_fluid.any() and (options.density or options.viscosity),
        "a range that is narrower than its two margins": np.concatenate(is_narrow).any(),
        "capsules that can touch and are always parallel": _has_parallel_capsules(model),
        "cfrc_ext or a force sensor, with a spatial tendon": reads_forces
        and _is_spatial(model).any(),
    }
    return cases | (_of_mjx_sensors(model) if senses else {})


def _of_mjx_sensors(model: mujoco.MjModel) -> dict[str, Any]:
    rays, contacts = _sensors(model, "RANGEFINDER"), _sensors(model, "CONTACT")
    cameras = model.sensor_refid[_sensors(model, "CAMPROJECTION")]
    return {
        "a rangefinder on a camera": (model.sensor_objtype[rays] != mujoco.mjtObj.mjOBJ_SITE).any(),
        'a rangefinder with other data than "dist"': (model.sensor_intprm[rays, 0] != 1).any(),
        'a contact sensor with other data than "found"': (
            model.sensor_intprm[contacts, 0] != 1
        ).any(),
        "a contact sensor in a model with a gap": len(contacts)
        and (model.geom_gap.any() or model.pair_gap.any()),
        "a camprojection through a lens that is no pinhole": model.cam_projection[cameras].any()
        or model.cam_distortion[cameras].any()
        or model.cam_intrinsic[cameras, 2:].any(),
    }


def _has_parallel_capsules(model: mujoco.MjModel) -> bool:
    """The C engine gives those two contacts, and MJX one."""
    axes = pairs.sampled_axes(model)
    touching = pairs.pairs_by_shapes(model).get(("capsule", "capsule"), [])
    return any(abs(np.cross(axes[a], axes[b])).max() < 1e-9 for a, b, _ in touching)


def _is_spatial(model: mujoco.MjModel) -> np.ndarray:
    return np.asarray(model.tendon_type == mujoco.mjtTendon.mjTENDON_SPATIAL)


def _sensors(model: mujoco.MjModel, kind: str) -> np.ndarray:
    return np.flatnonzero(model.sensor_type == getattr(_SENSOR, f"mjSENS_{kind}"))


def _bits(flags: int) -> list[int]:
    return [1 << bit for bit in range(31) if flags >> bit & 1]


def _name(model: mujoco.MjModel, kind: str, index: int) -> str:
    return repr(getattr(model, kind)(int(index)).name or int(index))
