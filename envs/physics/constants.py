"""What `mj_setConst` derives from a model's masses, in JAX, so that any device can draw them."""

import copy
from collections.abc import Collection

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.envs.physics.state import Fields

_INERTIAL = ("body_mass", "body_inertia", "body_ipos", "dof_armature")
# MuJoCo's compiler takes a centre of mass this near its body's origin to be there.
_AT_THE_ORIGIN = 1e-6


class Constants:
    """They are taken at `qpos0`, where no drawn array moves a body. So the Jacobians are fixed."""

    def __init__(self, model: mujoco.MjModel, drawn: Collection[str]) -> None:
        self._model = model = copy.copy(model)
        self._drawn, data = drawn, mujoco.MjData(model)
        mujoco.mj_setConst(model, data)  # The user may have edited it without this.
        mujoco.mj_resetData(model, data)
        mujoco.mj_fwdPosition(model, data)
        self._linear, self._angular = np.zeros((2, model.nbody, 3, model.nv))
        for body in range(model.nbody):
            mujoco.mj_jacBodyCom(model, data, self._linear[body], self._angular[body], body)
        self._axes = data.xmat.reshape(-1, 3, 3).copy()
        self._principal = data.ximat.reshape(-1, 3, 3).transpose(0, 2, 1) @ self._angular
        self._tendons = _dense(model, data.ten_J, model, "ten_J", model.ntendon)
        self._moments = _dense(model, data.actuator_moment, data, "moment", model.nout)
        mujoco.mj_fullM(model, data, matrix := np.zeros((model.nv, model.nv)))
        # In this basis the model's mass matrix is the identity, so float32 inverts a draw's well.
        self._basis = np.linalg.inv(np.linalg.cholesky(matrix)).T
        rows = np.concatenate([*self._linear, *self._principal, np.eye(model.nv)])
        weights = np.concatenate(
            [model.body_mass.repeat(3), model.body_inertia.ravel(), model.dof_armature]
        )
        # What is left is the armature of tendons and actuators.
        self._rest = self._basis.T @ (matrix - rows.T * weights @ rows) @ self._basis
        self._rest_of_diagonal = model.dof_M0 - weights @ rows**2

    def of(self, values: Fields) -> Fields:
        """Those that a step reads and that the drawn arrays change."""
        model, derived = self._model, Fields()
        with jax.default_matmul_precision("highest"):
            if any(name in self._drawn for name in _INERTIAL):
                own = (jnp.asarray(values.get(x, getattr(model, x)), float) for x in _INERTIAL)
                derived |= self._of_inertia(*own)
            if "body_mass" in self._drawn:
                derived["body_subtreemass"] = _subtrees(model) @ values["body_mass"]
            if "qpos0" in self._drawn:  # Only the length of a fixed tendon is a sum of positions.
                moves = (values["qpos0"] - model.qpos0)[model.jnt_qposadr[model.dof_jntid]]
                is_fixed = model.tendon_type == mujoco.mjtTendon.mjTENDON_FIXED
                derived["tendon_length0"] = (
                    is_fixed * (self._tendons @ moves) + model.tendon_length0
                )
        return {name: x for name, x in derived.items() if x.size}

    def _of_inertia(
        self, mass: jax.Array, inertia: jax.Array, center: jax.Array, armature: jax.Array
    ) -> Fields:
        model = self._model
        shift = jnp.einsum("bij,bj->bi", self._axes, center - model.body_ipos)
        linear = self._linear + jnp.cross(self._angular, shift[..., None], axis=1)
        bodies = jnp.concatenate([linear, self._principal]).reshape(-1, model.nv)
        rows = jnp.concatenate([bodies, jnp.eye(model.nv)])
        weights = jnp.concatenate([mass.repeat(3), inertia.ravel(), armature])
        whitened = rows @ self._basis
        root = _inverse_root(whitened.T * weights @ whitened + self._rest, jnp.asarray(self._basis))

        def inverse_weights(jacobian: jax.typing.ArrayLike) -> jax.Array:
            """The diagonal of J M⁻¹ Jᵀ."""
            return (jnp.matmul(jacobian, root) ** 2).sum(axis=-1)

        of_bodies = inverse_weights(jnp.stack([linear, self._angular], axis=1)).mean(axis=-1)
        of_dofs = _means_within_joints(model) @ inverse_weights(np.eye(model.nv))
        # The compiler has a shortcut for a body that only slides, and it gives other numbers.
        only_slides = (abs(center) < _AT_THE_ORIGIN).all(axis=1) & (model.body_simple == 2)
        only_slides &= model.body_dofnum > 0
        of_bodies = of_bodies.at[:, 0].set(jnp.where(only_slides, 1 / mass, of_bodies[:, 0]))
        of_dofs = jnp.where(only_slides[model.dof_bodyid], 1 / mass[model.dof_bodyid], of_dofs)
        derived = {
            "dof_M0": weights @ rows**2 + self._rest_of_diagonal,
            "body_invweight0": of_bodies,
            "dof_invweight0": of_dofs,
            "tendon_invweight0": inverse_weights(self._tendons),
        }
        if is_muscle(model).any():  # No other actuator reads it.
            derived["actuator_acc0"] = jnp.linalg.norm(self._moments @ root @ root.T, axis=1)
        return derived


def is_muscle(model: mujoco.MjModel) -> np.ndarray:
    """For each actuator."""
    by_gain = model.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE
    return np.asarray(by_gain | (model.actuator_biastype == mujoco.mjtBias.mjBIAS_MUSCLE))


def _inverse_root(matrix: jax.Array, basis: jax.Array) -> jax.Array:
    """R, with R Rᵀ = basis matrix⁻¹ basisᵀ, by Cholesky's elimination.

    A program with a stack of LAPACK calls could not run beside others on a CPU.
    """

    def eliminate(index: jax.Array, stacked: jax.Array) -> jax.Array:
        places, row = jnp.arange(len(matrix)), stacked[index]
        column = stacked[:, index, None] * jax.lax.rsqrt(row[index])
        later = jnp.where(places > index, row * jax.lax.rsqrt(row[index]), 0)
        return jnp.where(places == index, column, stacked - column * later)

    stacked = jax.lax.fori_loop(0, len(matrix), eliminate, jnp.concatenate([matrix, basis]))
    return jnp.asarray(stacked[len(matrix) :])


def _dense(
    model: mujoco.MjModel, values: np.ndarray, owner: object, prefix: str, rows: int
) -> np.ndarray:
    layout = (getattr(owner, f"{prefix}_{name}") for name in ("rownnz", "rowadr", "colind"))
    mujoco.mju_sparse2dense(dense := np.zeros((rows, model.nv)), values, *layout)
    return dense


def _subtrees(model: mujoco.MjModel) -> np.ndarray:
    """[body, body]: whether the first is the second or carries it."""
    carries = np.eye(model.nbody)
    for body in range(model.nbody - 1, 0, -1):
        carries[model.body_parentid[body]] += carries[body]
    return carries


def _means_within_joints(model: mujoco.MjModel) -> np.ndarray:
    """[dof, dof]: averages over a ball's turns, and over a free joint's slides and its turns."""
    joints = model.dof_jntid
    groups = 2 * joints + (np.arange(model.nv) - model.jnt_dofadr[joints]) // 3
    together = groups[:, None] == groups
    return np.asarray(together / together.sum(axis=1))
