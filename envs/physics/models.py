"""Loads MJCF models and checks that jaxrl can step them."""

import copy
import hashlib
import importlib.util
from pathlib import Path

import mujoco
import numpy as np

from jaxrl.core import Box, ConfigError
from jaxrl.core.files import PathLike

# The engines keep no state between calls, and these features need more than we pass in.
_UNSUPPORTED_SIZES = {
    "nhistory": "sensor or actuator delays",
    "npluginstate": "plugins with state",
    "nplastic": "plastic deformation",
}
_UNSUPPORTED_FLAGS = {
    mujoco.mjtEnableBit.mjENBL_SLEEP: "sleeping",
    mujoco.mjtEnableBit.mjENBL_IPC: "IPC contact",
}
_FINGERPRINTED_ARRAYS = (
    *("qpos0", "body_mass", "body_pos", "jnt_axis", "jnt_range", "jnt_stiffness", "dof_armature"),
    *("dof_damping", "dof_frictionloss", "geom_size", "geom_pos", "geom_friction", "geom_solref"),
    *("geom_solimp", "actuator_gear", "actuator_gainprm", "actuator_biasprm", "actuator_dynprm"),
    *("body_quat", "body_inertia", "jnt_type", "jnt_pos", "geom_type", "geom_quat", "geom_contype"),
    *("site_pos", "site_size", "actuator_trnid", "actuator_forcerange", "sensor_objid", "eq_data"),
    *("tendon_range", "tendon_stiffness", "tendon_damping", "wrap_prm"),
)
_FINGERPRINTED_OPTIONS = ("gravity", "wind", "density", "viscosity", "integrator", "iterations")


def published_model(package: str, relative_path: str) -> mujoco.MjModel:
    """Loads a model from the package that publishes it, without importing that package."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ConfigError(f"This task's model comes from {package}, which is not installed.")
    was_enabled = _set_console(False)  # Users cannot act on deprecation notices about these files.
    try:
        return load_model(Path(spec.origin).parent / relative_path)
    finally:
        _set_console(was_enabled)


def load_model(source: PathLike | mujoco.MjModel) -> mujoco.MjModel:
    """A model of our own, which later changes to `source` do not reach."""
    _stop_log_file()
    if isinstance(source, mujoco.MjModel):
        return copy.copy(source)
    if isinstance(source, str) and source.lstrip().startswith("<"):
        raise ConfigError(
            "`model` is a path. For XML text, pass mujoco.MjModel.from_xml_string(...)."
        )
    path = Path(source).expanduser()
    if not path.is_file():
        raise ConfigError(f"There is no MJCF file at {path}.")
    try:
        return mujoco.MjModel.from_xml_path(str(path))
    except ValueError as error:
        raise ConfigError(f"MuJoCo could not load {path}: {str(error).strip()}") from error


def set_solver(model: mujoco.MjModel, solver: str | None, iterations: int | None) -> None:
    """Changes the settings that are given."""
    if solver is not None:
        model.opt.solver = getattr(mujoco.mjtSolver, f"mjSOL_{solver.upper()}")
    if iterations is not None:
        model.opt.iterations = iterations


def without_pgs(model: mujoco.MjModel) -> mujoco.MjModel:
    """The model, or a copy with a solver that MJX and Warp have."""
    if model.opt.solver != mujoco.mjtSolver.mjSOL_PGS:
        return model
    model = copy.copy(model)
    model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    return model


def check_supported(model: mujoco.MjModel) -> None:
    """Refuses a model whose state jaxrl would silently drop."""
    features = [feature for size, feature in _UNSUPPORTED_SIZES.items() if getattr(model, size)]
    features += [name for flag, name in _UNSUPPORTED_FLAGS.items() if model.opt.enableflags & flag]
    if features:
        raise ConfigError(f"jaxrl does not support models with {' or '.join(features)}.")


def action_space(model: mujoco.MjModel) -> Box:
    """The range of the model's controls."""
    if model.nu == 0:
        raise ConfigError("The model has no actuators, so there is nothing to control.")
    for index, (low, high) in enumerate(model.actuator_ctrlrange):
        if low >= high:
            actuator = int(np.repeat(range(model.nactuator), model.actuator_ctrlnum)[index])
            name = model.actuator(actuator).name or actuator
            raise ConfigError(f'Actuator {name!r} has no bounds. Give it, say, ctrlrange="-1 1".')
    low, high = model.actuator_ctrlrange.T
    return Box(low=tuple(low), high=tuple(high))


def fingerprint(model: mujoco.MjModel) -> str:
    """A hash of the main physical constants, coarse enough to outlast a MuJoCo upgrade."""
    arrays = {name: getattr(model, name) for name in _FINGERPRINTED_ARRAYS}
    arrays |= {name: getattr(model.opt, name) for name in _FINGERPRINTED_OPTIONS}
    # Zeros are left out, because MuJoCo sometimes adds columns of them.
    text = " ".join(
        f"{name}{index}={value:.5g}"
        for name, array in arrays.items()
        for index, value in np.ndenumerate(np.asarray(array, float))
        if abs(value) > 1e-9
    )
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def checksum(model: mujoco.MjModel) -> str:
    """A hash of every byte of the model."""
    mujoco.mj_saveModel(model, buffer=(saved := np.zeros(mujoco.mj_sizeModel(model), np.uint8)))
    return hashlib.sha256(saved.data).hexdigest()


def _stop_log_file() -> None:
    """MuJoCo would drop MUJOCO_LOG.TXT into the working directory. A chosen log file stays."""
    config = mujoco.MjLogConfig.get()
    if config.logfile == "MUJOCO_LOG.TXT":
        config.logto_file = False
        config.set()


def _set_console(enabled: bool) -> bool:
    """Returns whether MuJoCo printed its messages before."""
    config = mujoco.MjLogConfig.get()
    previous, config.logto_console = bool(config.logto_console), enabled
    config.set()
    return previous
