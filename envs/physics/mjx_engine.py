"""MJX in JAX."""

import functools
from typing import Any

import jax
import mujoco
from mujoco import mjx

from jaxrl.core import ConfigError
from jaxrl.envs.physics import mjx_contacts, mjx_corrections
from jaxrl.envs.physics.dynamics import FACTORS, path_in_model, scaled_fields
from jaxrl.envs.physics.mjx_gradients import differentiable
from jaxrl.envs.physics.mjx_patches import default_to_a_local_device, stepping
from jaxrl.envs.physics.models import without_pgs
from jaxrl.envs.physics.state import EngineOptions, Fields, without_idle_gradients
from jaxrl.envs.physics.templates import template


class MjxEngine:
    """Pure JAX, for any device."""

    def __init__(self, model: mujoco.MjModel, options: EngineOptions) -> None:
        self.model, self._options = without_pgs(model), options
        model = template(self.model, options.varied)
        self._host_model = model = mjx_corrections.without_unused_parts(model, options.fields)
        self._device_model = mjx_corrections.with_a_material(_put_model(model))
        patches = {
            **mjx_contacts.with_room(model, options.max_contacts),
            **mjx_corrections.corrections(model),
        }
        self._patches, self.differs_from_legacy = {} if options.legacy else patches, bool(patches)
        self._patches |= mjx_corrections.for_zeros(options.varied)

    def simulate(
        self, state: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        advance = differentiable(
            functools.partial(self._simulate, substeps), reversible=self.model.opt.iterations == 1
        )
        return without_idle_gradients(advance({**state, "ctrl": control}), state)

    def _simulate(self, substeps: int, inputs: Fields) -> Fields:
        model, inputs = self._own_model(inputs)
        with stepping(self._patches):
            blank = mjx.make_data(self._host_model, impl="jax")
            data = _advance(model, blank.replace(**inputs), substeps)
            if "cfrc_ext" in self._options.fields:
                data = mjx.rne_postconstraint(model, data)
        return _read(data, self._options.fields)

    def _own_model(self, state: Fields) -> tuple[Any, Fields]:
        """One simulation's own model, and its state without what made that."""
        state, changes = dict(state), {}
        public = {field.name for field in self._device_model.fields()}
        factors = state.pop(FACTORS, None)
        arrays = dict(scaled_fields(self.model, self._options.random_factors, factors))
        arrays |= {path_in_model(name): state.pop(name) for name in self._options.varied}
        for field, values in arrays.items():
            if field in public or field == "opt.gravity":
                changes[field] = values
            elif hasattr(self._device_model._impl, field):
                changes[f"_impl.{field}"] = values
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
