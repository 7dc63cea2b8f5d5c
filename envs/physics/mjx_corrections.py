"""Where MJX would step a model otherwise than the C engine, and what makes it do the same."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from mujoco.mjx import DisableBit
from mujoco.mjx._src import constraint, derivative, forward, scan, smooth, support

from jaxrl.envs.physics import mjx_contacts, pairs
from jaxrl.envs.physics.mjx_patches import Patches

_OFF, _EQ = mujoco.mjtDisableBit, mujoco.mjtEq
_OWN_CONSTRAINTS, _OWN_EULER = constraint.make_constraint, forward.euler
_OWN_FRICTION = constraint._efc_friction


def corrections(model: mujoco.MjModel) -> Patches:
    """Only those that change this model's steps, so that any other runs as MJX has it."""
    patches, off = dict(mjx_contacts.on_planes(model)), model.opt.disableflags
    has_anchors = np.isin(model.eq_type, [_EQ.mjEQ_CONNECT, _EQ.mjEQ_WELD]).any()
    if has_anchors and not off & (_OFF.mjDSBL_EQUALITY | _OFF.mjDSBL_CONSTRAINT):
        patches[constraint, "make_constraint"] = _constraints_with_turning_anchors
    integrator = model.opt.integrator
    if integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST and _implicit_differs(model):
        patches[forward, "implicit"] = _implicit
    is_undamped = off & _OFF.mjDSBL_DAMPER and not off & _OFF.mjDSBL_EULERDAMP
    if integrator == mujoco.mjtIntegrator.mjINT_EULER and is_undamped and model.dof_damping.any():
        patches[forward, "euler"] = _euler_without_dampers
    return patches


def for_zeros(varied: tuple[str, ...]) -> Patches:
    """A drawn friction loss may be 0, and MJX would then hold its joint fast."""

    def friction(model: Any, data: Any) -> Any:
        rows = _OWN_FRICTION(model, data)
        return rows and rows.replace(J=rows.J * (rows.frictionloss > 0)[:, None])

    return {(constraint, "_efc_friction"): friction} if "dof_frictionloss" in varied else {}


def without_unused_parts(model: mujoco.MjModel, fields: tuple[str, ...]) -> mujoco.MjModel:
    """A copy with the same steps, in which MJX does not stumble over what has no effect."""
    model = copy.copy(model)
    if model.opt.disableflags & pairs.NO_CONTACTS:
        model.geom_contype = model.geom_conaffinity = 0
    if "sensordata" not in fields:
        model.opt.disableflags |= _OFF.mjDSBL_SENSOR
    return model


def with_a_material(device_model: Any) -> Any:
    """A ray looks up every geom's material, even in a model that has none."""
    if len(device_model.mat_rgba):
        return device_model
    return device_model.replace(mat_rgba=jnp.ones((1, 4)))


def _constraints_with_turning_anchors(model: Any, data: Any) -> Any:
    """Adds the term J̇ v of connects and welds, whose rows come first."""

    def velocities(time: jax.Array) -> jax.Array:
        def moved(*joint: Any) -> Any:
            return forward._integrate_pos(*joint, dt=time)

        qpos = scan.flat(model, moved, "jqv", "q", model.jnt_type, data.qpos, data.qvel)
        later = smooth.com_pos(model, smooth.kinematics(model, data.replace(qpos=qpos)))
        kinds = constraint._efc_equality_connect, constraint._efc_equality_weld
        rows = [kind(model, later) for kind in kinds]
        return jnp.concatenate([x.J @ data.qvel for x in rows if x is not None])

    drift = jax.jvp(velocities, (jnp.zeros(()),), (jnp.ones(()),))[1]
    data = _OWN_CONSTRAINTS(model, data)
    return data.tree_replace({"_impl.efc_aref": data._impl.efc_aref.at[: len(drift)].add(-drift)})


def _euler_without_dampers(model: Any, data: Any) -> Any:
    return _OWN_EULER(model.replace(dof_damping=jnp.zeros(model.nv)), data)


def _implicit_differs(model: mujoco.MjModel) -> bool:
    is_damped = model.actuator_biasprm[:, 2] != 0
    is_on_a_joint = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    return bool(
        (is_damped & (model.actuator_forcelimited | ~is_on_a_joint)).any()
        or model.actuator_gainprm[:, 2].any()
        or model.tendon_damping.any()
        or len(_spins_of_lone_bodies(model))
    )


def _implicit(model: Any, data: Any) -> Any:
    """The C engine's `implicitfast`."""
    moment = data._impl.actuator_moment
    damping = model.tendon_damping * _on_one_branch(model, data._impl.ten_J)
    flags = model.opt.disableflags | DisableBit.ACTUATION
    changes = {"opt.disableflags": flags, "tendon_damping": damping}
    slopes = derivative.deriv_smooth_vel(model.tree_replace(changes), data)
    slopes = jnp.zeros((model.nv, model.nv)) if slopes is None else slopes
    gains = _force_by_velocity(model, data) * _on_one_branch(model, moment)
    slopes += moment.T @ (gains[:, None] * moment)
    if len(spins := _spins_of_lone_bodies(model)):
        slopes -= _bias_by_spin(model, data, spins)
    mass = support.full_m(model, data) if support.is_sparse(model) else data._impl.M
    matrix, force = mass - model.opt.timestep * slopes, data.qfrc_smooth + data.qfrc_constraint
    qacc = jax.scipy.linalg.solve(matrix, force, assume_a="gen" if len(spins) else "pos")
    return forward._advance(model, data, data.act_dot, qacc)


def _force_by_velocity(model: Any, data: Any) -> jax.Array:
    """Unlike MJX's formula, this knows of muscles, and of limits on controls and forces."""
    model = model.replace(tendon_actfrclimited=np.zeros_like(model.tendon_actfrclimited))

    def force(velocity: jax.Array) -> Any:
        moving = data.tree_replace({"_impl.actuator_velocity": velocity})
        return forward.fwd_actuation(model, moving).actuator_force

    velocity = data._impl.actuator_velocity
    return jnp.asarray(jax.jvp(force, (velocity,), (jnp.ones_like(velocity),))[1])


def _on_one_branch(model: Any, jacobian: jax.Array) -> jax.Array:
    """For each row. A force between two branches of the tree stays explicit."""
    above = np.eye(model.nv, dtype=bool)
    for dof, parent in enumerate(model.dof_parentid):
        above[dof] |= parent >= 0 and above[parent]
    moves = jacobian != 0
    return ~(moves[:, :, None] & moves[:, None] & ~(above | above.T)).any(axis=(1, 2))


def _spins_of_lone_bodies(model: Any) -> np.ndarray:
    """[body, 3]: the turning degrees of freedom of free bodies that carry no other joint."""
    roots = model.body_rootid[model.jnt_bodyid]
    is_lone = (model.jnt_type == mujoco.mjtJoint.mjJNT_FREE) & (np.bincount(roots)[roots] == 1)
    return np.asarray(model.jnt_dofadr[is_lone][:, None] + np.arange(3, 6))


def _bias_by_spin(model: Any, data: Any, spins: np.ndarray) -> jax.Array:
    """The gyroscopic derivatives. The bodies are independent, so all can be varied at once."""

    def bias(change: jax.Array) -> Any:
        spun = data.replace(qvel=data.qvel.at[spins].add(change))
        return smooth.rne(model, smooth.com_vel(model, spun)).qfrc_bias

    rows = spins[:, :1] + np.arange(-3, 3)
    blocks = jax.jacfwd(bias)(jnp.zeros(3))[rows]
    return jnp.zeros((model.nv, model.nv)).at[rows[..., None], spins[:, None]].set(blocks)
