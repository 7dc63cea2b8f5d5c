"""What a task's `start` leaves out: from the keyframe that it starts at, or to hold its pose."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.core import ConfigError, unknown_name
from jaxrl.core.environment import abstract_key
from jaxrl.envs.physics.state import STATE_FIELDS, Fields, default_fields
from jaxrl.envs.physics.task import MujocoTask

_IN_A_KEYFRAME = {"qvel": "key_qvel", "mocap_pos": "key_mpos", "mocap_quat": "key_mquat"}
_OF_ACTUATORS = {"ctrl": "key_ctrl", "act": "key_act"}
_FORCE_FIELDS = {"qfrc_actuator", "actuator_force"}
_SAMPLES = 32
# In metres or radians: a start within this of the model's own pose is that pose with noise.
_NEAR = 0.1
_DYN, _GAIN, _TRN = mujoco.mjtDyn, mujoco.mjtGain, mujoco.mjtTrn


class Starts:
    """Draws every field of the state, and the `ctrl` that acts until the first action."""

    def __init__(
        self, task: MujocoTask, model: mujoco.MjModel, read: tuple[str, ...], *, legacy: bool
    ) -> None:
        self._task, self._model, self._legacy = task, model, legacy
        defaults = default_fields(model)
        self._defaults = {name: defaults[name] for name in STATE_FIELDS}
        self._defaults["ctrl"] = np.zeros(model.nu)
        given = jax.eval_shape(self._chosen, abstract_key()).keys()
        # Controls that nothing feels stay 0, which costs nothing.
        is_felt = task.settle_steps > 0 or _reads_forces(model, read)
        self._open = {*_IN_A_KEYFRAME, "act", *(["ctrl"] if is_felt else [])} - given
        self._servos = _Servos(model)
        self._keyframes = np.flatnonzero((model.key_qpos != model.qpos0).any(axis=1))
        self.differ_from_legacy = False
        may_hold = self._servos.gains.any() and (model.na or "ctrl" in self._open)
        if may_hold or len(self._keyframes) or "time" in given:
            self._study_samples()

    def draw(self, key: jax.Array) -> Fields:
        """One start."""
        chosen = self._chosen(key)
        state = {name: jnp.asarray(x, float) for name, x in self._defaults.items()} | chosen
        if not self.differ_from_legacy:
            return state
        if self._legacy:
            return state | {"time": jnp.zeros_like(state["time"])}
        return state | self._implied(state["qpos"])

    def has_loose_quaternions(self) -> bool:
        """Whether some start has one that is not of unit length."""
        kinds, joint = self._model.jnt_type, mujoco.mjtJoint
        firsts = self._model.jnt_qposadr + 3 * (kinds == joint.mjJNT_FREE)
        firsts = firsts[np.isin(kinds, [joint.mjJNT_FREE, joint.mjJNT_BALL])]
        if not len(firsts) or "qpos" not in self._samples:
            return False
        lengths = np.linalg.norm(self._samples["qpos"][:, firsts[:, None] + np.arange(4)], axis=-1)
        return not np.allclose(lengths, 1)

    @functools.cached_property
    def _samples(self) -> dict[str, np.ndarray]:
        keys = jax.random.split(jax.random.key(0), _SAMPLES)
        return dict(jax.device_get(jax.jit(jax.vmap(self._chosen))(keys)))

    def _chosen(self, key: jax.Array) -> Fields:
        chosen, task = self._task.start(key, self._model), self._task.name
        if not isinstance(chosen, Mapping):
            raise ConfigError(f'`start` of {task} must return a dict, such as {{"qpos": ...}}.')
        for name, value in chosen.items():
            if name not in self._defaults:
                raise unknown_name("start field", name, self._defaults)
            if (shape := jnp.asarray(value, float).shape) != self._defaults[name].shape:
                raise ConfigError(
                    f"`start` of {task} gave {name} the shape {shape}, "
                    f"but the model's is {self._defaults[name].shape}."
                )
        return {name: jnp.asarray(value, float) for name, value in chosen.items()}

    def _implied(self, qpos: jax.Array) -> Fields:
        implied = self._servos.holding(qpos)
        if len(self._keyframes):
            index = jnp.argmin(self._distances(qpos))
            for name, field in (_IN_A_KEYFRAME | _OF_ACTUATORS).items():
                values = jnp.asarray(getattr(self._model, field)[self._keyframes], float)[index]
                values = values.reshape(self._defaults[name].shape)
                # A keyframe that says nothing of its actuators has zeros for them.
                implied[name] = jnp.where(values.any(), values, implied.get(name, values))
        return {name: x for name, x in implied.items() if name in self._open}

    def _distances(self, qpos: Any) -> Any:
        return ((qpos[..., None, :] - self._model.key_qpos[self._keyframes]) ** 2).sum(-1) ** 0.5

    def _study_samples(self) -> None:
        """Keyframes count only if every start is at one, so that a stray draw changes nothing."""
        poses = self._samples.get("qpos", self._model.qpos0[None])
        from_own = np.linalg.norm(poses - self._model.qpos0, axis=1)
        if not (2 * self._distances(poses).min(axis=1, initial=np.inf) < from_own).all():
            self._keyframes = self._keyframes[:0]
        is_moved = (abs(poses - self._model.qpos0) > _NEAR).any()
        is_told = "ctrl" not in self._open or self._model.key_ctrl[self._keyframes].any()
        if is_moved and self._servos.unknown and not (is_told or self._legacy):
            raise ConfigError(
                f"`start` of {self._task.name} must also give `ctrl`, or the servo "
                f"{self._servos.unknown[0]!r} would pull the model out of its starting pose."
            )
        implied = jax.device_get(jax.jit(jax.vmap(self._implied))(poses))
        self.differ_from_legacy = bool(np.any(self._samples.get("time", 0))) or not all(
            np.allclose(x, self._defaults[name], atol=1e-7) for name, x in implied.items()
        )


class _Servos:
    """The actuators that pull towards a position, to which a control of 0 is a command."""

    def __init__(self, model: mujoco.MjModel) -> None:
        bias, is_pid = model.actuator_biasprm, model.actuator_gaintype == _GAIN.mjGAIN_PID
        has_position = (model.actuator_ctrlspec & mujoco.mjtCtrlInput.mjINPUT_POS.value) > 0
        gains = model.actuator_gainprm[:, 0] * (model.actuator_gaintype == _GAIN.mjGAIN_FIXED)
        gains = np.where(is_pid & has_position, -bias[:, 1], gains)
        self.gains = gains * (model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE)
        self.gains *= bias[:, 1] < 0
        is_other = np.isin(model.actuator_gaintype, [_GAIN.mjGAIN_SO3, _GAIN.mjGAIN_DCMOTOR])
        is_other &= has_position | (model.actuator_gaintype == _GAIN.mjGAIN_SO3)
        self.unknown = [model.actuator(i).name or i for i in np.flatnonzero(is_other).tolist()]
        self._model = model
        # The setpoints that hold a pose are `slopes @ (qpos - qpos0) + offsets`.
        sizes = {"ctrl": model.nu, "act": model.na}
        self._slopes = {name: np.zeros((size, model.nq)) for name, size in sizes.items()}
        self._offsets = {name: np.zeros(size) for name, size in sizes.items()}
        for index in np.flatnonzero(self.gains).tolist():
            self._add(index)

    def holding(self, qpos: jax.Array) -> Fields:
        """The `ctrl` and `act` with which no servo pushes in this pose."""
        moved = qpos - self._model.qpos0
        return {x: (self._slopes[x] * moved).sum(axis=1) + self._offsets[x] for x in self._slopes}

    def _add(self, index: int) -> None:
        model, gain = self._model, self.gains[index]
        constant, stiffness = model.actuator_biasprm[index, :2]
        if not (slope := _length_by_qpos(model, index)).any():
            self.unknown.append(model.actuator(index).name or index)
        rows, dynamics = {}, _DYN(model.actuator_dyntype[index])
        if dynamics != _DYN.mjDYN_INTEGRATOR:
            rows["ctrl"] = model.actuator_ctrladr[index]
        if dynamics in (_DYN.mjDYN_INTEGRATOR, _DYN.mjDYN_FILTER, _DYN.mjDYN_FILTEREXACT):
            rows["act"] = model.actuator_actadr[index] + model.actuator_actnum[index] - 1
        length = model.actuator_length0[model.actuator_outadr[index]]
        for name, row in rows.items():
            self._slopes[name][row] = -stiffness * slope / gain
            self._offsets[name][row] = -(constant + stiffness * length) / gain


def _length_by_qpos(model: mujoco.MjModel, actuator: int) -> np.ndarray:
    """The slope of an actuator's length, or zeros if that is not linear in `qpos`."""
    slope, target = np.zeros(model.nq), model.actuator_trnid[actuator, 0]
    transmission = _TRN(model.actuator_trntype[actuator])
    if transmission in (_TRN.mjTRN_JOINT, _TRN.mjTRN_JOINTINPARENT):
        is_scalar = model.jnt_type[target] >= mujoco.mjtJoint.mjJNT_SLIDE.value
        slope[model.jnt_qposadr[target]] = is_scalar
    elif transmission == _TRN.mjTRN_TENDON:
        path = model.tendon_adr[target] + np.arange(model.tendon_num[target])
        path = path[model.wrap_type[path] == mujoco.mjtWrap.mjWRAP_JOINT]
        np.add.at(slope, model.jnt_qposadr[model.wrap_objid[path]], model.wrap_prm[path])
    return np.asarray(slope * model.actuator_gear[model.actuator_outadr[actuator], 0])


def _reads_forces(model: mujoco.MjModel, read: tuple[str, ...]) -> bool:
    senses_them = (model.sensor_needstage == mujoco.mjtStage.mjSTAGE_ACC).any()
    return bool(_FORCE_FIELDS & set(read) or ("sensordata" in read and senses_them))
