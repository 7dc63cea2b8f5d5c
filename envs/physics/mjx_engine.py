"""The accelerator engines: MJX in JAX, and MJX on Warp."""

import copy
import functools
import importlib.util
import logging
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from mujoco import mjx

from jaxrl.batching import unbatched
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
        self.model, self._fields = _with_supported_solver(model), fields
        self._device_model, self._random_factors = _put_model(self.model, "jax"), random_factors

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


class WarpEngine:
    """Warp kernels, for NVIDIA GPUs. They also run on a CPU, slowly."""

    def __init__(
        self,
        model: mujoco.MjModel,
        fields: tuple[str, ...],
        max_contacts: int,
        random_factors: tuple[str, ...] = (),
    ) -> None:
        if importlib.util.find_spec("warp") is None:
            raise ConfigError("The warp engine needs the warp-lang package. Or use physics=mjx.")
        self.model, self._fields = _with_supported_solver(model), fields
        self._max_contacts, self._random_factors = max_contacts, random_factors
        device_model = _put_model(self.model, "warp")
        self.device_model = device_model.tree_replace(
            {
                **_wide_masks_as_floats(device_model),
                "opt._impl.run_rne_postconstraint": "cfrc_ext" in fields,
                # It would print whenever a solver uses all its iterations, as these tasks intend.
                "opt._impl.warn_overflow": 0,
            }
        )

    def simulate(
        self, state: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        return dict(unbatched(functools.partial(self._simulate_batch, substeps))(state, control))

    def blank_data(self, count: int) -> Any:
        """Warp keeps the contacts of all simulations in one buffer, so it must know their count."""
        return mjx.make_data(
            self.model,
            impl="warp",
            naconmax=self._max_contacts * count,
            njmax=_max_constraints(self.model, self._max_contacts),
        )

    def _simulate_batch(self, substeps: int, states: Fields, controls: jax.Array) -> Fields:
        blank = self.blank_data(len(controls))

        def simulate_one(state: Fields, control: jax.Array) -> Fields:
            model, state = _scaled(self.device_model, self.model, self._random_factors, state)
            data = _advance(model, blank.replace(**state, ctrl=control), substeps)
            fields = _read(data, self._fields)
            failed = (data._impl.overflow & _fatal_warp_flags()).any()
            return {**fields, "qvel": jnp.where(failed, jnp.nan, fields["qvel"])}

        return jax.vmap(simulate_one)(states, controls)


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


def _with_supported_solver(model: mujoco.MjModel) -> mujoco.MjModel:
    if model.opt.solver != mujoco.mjtSolver.mjSOL_PGS:
        return model
    _logger.warning("MJX has no PGS solver, so this task runs with Newton. physics=c keeps PGS.")
    model = copy.copy(model)
    model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    return model


def _put_model(model: mujoco.MjModel, implementation: str) -> Any:
    if jax.process_count() > 1:
        default_to_a_local_device()
    try:
        return mjx.put_model(model, impl=implementation)
    except NotImplementedError as error:
        raise ConfigError(f"MJX cannot run this model: {error}. physics=c can.") from error


def _wide_masks_as_floats(model: Any) -> dict[str, float]:
    """MJX 4.2 passes bit masks of sensor types through JAX, where those over 32 bits overflow.

    A float holds such a mask exactly, and Warp turns it back into an integer.
    """
    masks = {name: x for name, x in vars(model._impl).items() if name.endswith("_types")}
    return {
        f"_impl.{name}": float(mask)
        for name, mask in masks.items()
        if isinstance(mask, int) and mask >= 2**31
    }


def _max_constraints(model: mujoco.MjModel, max_contacts: int) -> int:
    dimensions = max([1, *model.geom_condim, *model.pair_dim])
    rows_per_contact = max(1, 2 * (dimensions - 1))
    limits = model.jnt_limited.sum() + model.tendon_limited.sum()
    frictions = (model.dof_frictionloss > 0).sum() + (model.tendon_frictionloss > 0).sum()
    return int(max_contacts * rows_per_contact + limits + frictions + 6 * model.neq)


def _fatal_warp_flags() -> int:
    """Everything that Warp flags, such as dropped contacts, except an unconverged solver."""
    from mujoco.mjx.third_party.mujoco_warp._src.types import OverflowType

    return int(OverflowType.ALL & ~(OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS))
