"""MJX in JAX."""

import copy
import functools
import logging
from typing import Any

import jax
import mujoco
from mujoco import mjx

from jaxrl.envs.physics.dynamics import FACTORS, scaled_fields
from jaxrl.envs.physics.mjx_devices import default_to_a_local_device
from jaxrl.envs.physics.mjx_gradients import differentiable
from jaxrl.envs.physics.state import Fields, without_idle_gradients
from jaxrl.errors import ConfigError

_logger = logging.getLogger("jaxrl")


class MjxEngine:
    """Pure JAX, for any device."""

    def __init__(
        self, model: mujoco.MjModel, fields: tuple[str, ...], random_factors: tuple[str, ...] = ()
    ) -> None:
        self.model, self._fields = with_supported_solver(model), fields
        self._device_model, self._random_factors = _put_model(self.model), random_factors

    def simulate(
        self, state: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        advance = differentiable(
            functools.partial(self._simulate, substeps), reversible=self.model.opt.iterations == 1
        )
        return without_idle_gradients(advance({**state, "ctrl": control}), state)

    def _simulate(self, substeps: int, inputs: Fields) -> Fields:
        blank = mjx.make_data(self.model, impl="jax")
        model, inputs = _scaled(self._device_model, self.model, self._random_factors, inputs)
        # Accelerators multiply in reduced precision by default, which contacts do not tolerate.
        with jax.default_matmul_precision("highest"):
            data = _advance(model, blank.replace(**inputs), substeps)
            if "cfrc_ext" in self._fields:
                data = mjx.rne_postconstraint(model, data)
        return _read(data, self._fields)


def _scaled(
    device_model: Any, model: mujoco.MjModel, names: tuple[str, ...], state: Fields
) -> tuple[Any, Fields]:
    """One simulation's own model, and its state without the factors."""
    state, changes = dict(state), {}
    public = {field.name for field in device_model.fields()}
    for field, values in scaled_fields(model, names, state.pop(FACTORS, None)):
        if field in public or hasattr(device_model._impl, field):
            changes[field if field in public else f"_impl.{field}"] = values
    return device_model.tree_replace(changes), state


def _advance(model: mjx.Model, data: Any, substeps: int) -> Any:
    if substeps == 0:
        return mjx.forward(model, data)
    return jax.lax.fori_loop(0, substeps, lambda _, data: mjx.step(model, data), data)


def _read(data: Any, fields: tuple[str, ...]) -> Fields:
    public = {field.name for field in data.fields()}
    return {name: getattr(data if name in public else data._impl, name) for name in fields}


def with_supported_solver(model: mujoco.MjModel) -> mujoco.MjModel:
    """The model, or a copy with a solver that MJX and Warp have."""
    if model.opt.solver != mujoco.mjtSolver.mjSOL_PGS:
        return model
    _logger.warning("MJX has no PGS solver, so this task runs with Newton. physics=c keeps PGS.")
    model = copy.copy(model)
    model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    return model


def _put_model(model: mujoco.MjModel) -> Any:
    if jax.process_count() > 1:
        default_to_a_local_device()
    try:
        return mjx.put_model(model, impl="jax")
    except NotImplementedError as error:
        raise ConfigError(f"MJX cannot run this model: {error}. physics=c can.") from error
