"""MJX in JAX."""

import functools
from typing import Any

import jax
import mujoco
from mujoco import mjx

from jaxrl.core import ConfigError
from jaxrl.envs.physics import mjx_contacts, mjx_corrections
from jaxrl.envs.physics.dynamics import FACTORS, scaled_fields
from jaxrl.envs.physics.mjx_gradients import differentiable
from jaxrl.envs.physics.mjx_patches import default_to_a_local_device, patched
from jaxrl.envs.physics.models import without_pgs
from jaxrl.envs.physics.state import EngineOptions, Fields, without_idle_gradients


class MjxEngine:
    """Pure JAX, for any device."""

    def __init__(self, model: mujoco.MjModel, options: EngineOptions) -> None:
        self.model, self._options = without_pgs(model), options
        self._host_model = model = mjx_corrections.without_unused_parts(self.model, options.fields)
        self._device_model = mjx_corrections.with_a_material(_put_model(model))
        patches = {
            **mjx_contacts.with_room(model, options.max_contacts),
            **mjx_corrections.corrections(model),
        }
        self._patches, self.differs_from_legacy = {} if options.legacy else patches, bool(patches)

    def simulate(
        self, state: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        advance = differentiable(
            functools.partial(self._simulate, substeps), reversible=self.model.opt.iterations == 1
        )
        return without_idle_gradients(advance({**state, "ctrl": control}), state)

    def _simulate(self, substeps: int, inputs: Fields) -> Fields:
        model, inputs = self._scaled(inputs)
        # Accelerators multiply in reduced precision by default, which contacts do not tolerate.
        with patched(self._patches), jax.default_matmul_precision("highest"):
            blank = mjx.make_data(self._host_model, impl="jax")
            data = _advance(model, blank.replace(**inputs), substeps)
            if "cfrc_ext" in self._options.fields:
                data = mjx.rne_postconstraint(model, data)
        return _read(data, self._options.fields)

    def _scaled(self, state: Fields) -> tuple[Any, Fields]:
        """One simulation's own model, and its state without the factors."""
        state, changes = dict(state), {}
        public = {field.name for field in self._device_model.fields()}
        factors = state.pop(FACTORS, None)
        for field, values in scaled_fields(self.model, self._options.random_factors, factors):
            if field in public or hasattr(self._device_model._impl, field):
                changes[field if field in public else f"_impl.{field}"] = values
        return self._device_model.tree_replace(changes), state


def _advance(model: mjx.Model, data: Any, substeps: int) -> Any:
    if substeps == 0:
        return mjx.forward(model, data)
    return jax.lax.fori_loop(0, substeps, lambda _, data: mjx.step(model, data), data)


def _read(data: Any, fields: tuple[str, ...]) -> Fields:
    public = {field.name for field in data.fields()}
    return {name: getattr(data if name in public else data._impl, name) for name in fields}


def _put_model(model: mujoco.MjModel) -> Any:
    if jax.process_count() > 1:
        default_to_a_local_device()
    try:
        device_model = mjx.put_model(model, impl="jax")
        jax.eval_shape(lambda: mjx.make_data(model, impl="jax"))  # It has refusals of its own.
        return device_model
    except NotImplementedError as error:
        raise ConfigError(
            f"MJX cannot run this model: {str(error).rstrip('.')}. physics=c can."
        ) from error
