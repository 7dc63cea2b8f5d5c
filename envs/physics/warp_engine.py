"""MuJoCo on Warp's kernels, for NVIDIA GPUs. They also run on a CPU, slowly."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import warp as wp
from jax.scipy.spatial.transform import Rotation
from mujoco.mjx.third_party import mujoco_warp as mjw

from jaxrl.core import ConfigError
from jaxrl.core.batching import unbatched
from jaxrl.envs.physics import warp_calls, warp_corrections, warp_room
from jaxrl.envs.physics.dynamics import FACTORS, Dynamics, scaled_fields
from jaxrl.envs.physics.models import without_pgs
from jaxrl.envs.physics.state import STATE_FIELDS, EngineOptions, Fields, default_fields
from jaxrl.envs.physics.templates import template

# Everything that Warp flags, such as dropped contacts, except an unconverged solver.
_FATAL = int(mjw.OverflowType.ALL & ~(mjw.OverflowType.ITERATIONS | mjw.OverflowType.LS_ITERATIONS))
_LARGEST = float(mujoco.mjMAXVAL)


class WarpEngine:
    """Warp keeps its data between steps. Only the state goes in, and the wanted fields come out."""

    external_memory = warp_calls.WarpMemory()

    def __init__(self, model: mujoco.MjModel, options: EngineOptions) -> None:
        self.model, self._fields = without_pgs(model), options.fields
        self._max_contacts, self._random_factors = options.max_contacts, options.random_factors
        self._host_model = model = template(self.model, options.varied)
        boxes, start = warp_corrections.has_two_boxes(model), warp_corrections.start_matters(model)
        self.differs_from_legacy, self._chooses_start = boxes or start, start and not options.legacy
        if boxes and not options.legacy:
            self._host_model = warp_corrections.with_the_c_box_collider(model)
        known = vars(checked_model(self._host_model))
        scaled = scaled_fields(self.model, self._random_factors, Dynamics().lowest)
        self._own_arrays = [name for name in (*dict(scaled), *options.varied) if name in known]
        self._own_gravity = "gravity" in options.varied
        self._inputs = (*STATE_FIELDS, "ctrl", *(["xfrc_applied"] if options.pushed else []))
        defaults = default_fields(self.model)
        self._shapes = {name: defaults[name].shape for name in self._fields}

    def simulate(
        self, state: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        return dict(unbatched(functools.partial(self._simulate_batch, substeps))(state, control))

    def _simulate_batch(self, substeps: int, states: Fields, controls: jax.Array) -> Fields:
        given = states | dict(scaled_fields(self.model, self._random_factors, states.get(FACTORS)))
        taken = (*self._inputs, *self._own_arrays, "gravity")
        inputs = {name: x for name, x in given.items() if name in taken} | {"ctrl": controls}
        outputs = {
            _in_warp(name): jax.ShapeDtypeStruct(
                (len(controls), *((shape[0], 4) if name.endswith("mat") else shape)), jnp.float32
            )
            for name, shape in self._shapes.items()
        }
        results = warp_calls.call(
            self._allocate,
            ["clear", *(["step"] * substeps or ["forward"]), "check"],
            {name: x.astype(jnp.float32) for name, x in inputs.items()},
            outputs | {"failed": jax.ShapeDtypeStruct((len(controls),), jnp.int32)},
        )
        fields = {name: results[_in_warp(name)].astype(float) for name in self._fields}
        fields |= {name: _as_matrices(x) for name, x in fields.items() if name.endswith("mat")}
        return fields | {"qvel": jnp.where(results["failed"][:, None], jnp.nan, fields["qvel"])}

    def _allocate(self, count: int) -> warp_calls.Workspace:
        sizes = dict.fromkeys(self._own_arrays, count)
        model = mjw.put_model(self._host_model, batch_sizes=sizes)
        model.opt.tolerance.fill_(self.model.opt.tolerance)  # Warp would loosen it.
        if self._own_gravity:  # Options have no `batch_sizes`.
            model.opt.gravity = wp.zeros(count, dtype=wp.vec3)
        model.opt.run_rne_postconstraint = "cfrc_ext" in self._fields
        # It would print whenever a solver uses all its iterations, as these tasks intend.
        model.opt.warn_overflow = 0
        pairs = model.nxn_geom_pair_filtered.numpy()
        data = mjw.make_data(
            self._host_model,
            nworld=count,
            naconmax=warp_room.pooled_contacts(self.model, pairs, self._max_contacts, count),
            njmax=warp_room.constraint_rows(self._host_model, self._max_contacts),
        )
        inputs = {name: getattr(data, name) for name in self._inputs}
        failed, any_failed = wp.zeros(count, dtype=int), wp.zeros(1, dtype=int)
        given = {id(array) for array in inputs.values()}
        blanks = [
            (array, wp.clone(array) if array.numpy().any() else None)
            for array in _arrays(data)
            if id(array) not in given
        ]

        def blank() -> None:
            for array, values in blanks:
                array.zero_() if values is None else wp.copy(array, values)

        def clear() -> None:
            # Kernels mask unused rows by multiplying with 0, which only a failure's NaNs survive.
            wp.capture_if(any_failed, on_true=blank)
            any_failed.zero_()
            data.overflow.zero_()

        def check() -> None:
            watched = [data.overflow, data.qpos, data.qvel, data.qacc]
            wp.launch(_find_failures, dim=count, inputs=watched, outputs=[failed, any_failed])

        def solving(function: Any) -> Callable[[], None]:
            stage = functools.partial(function, model, data)
            if self._chooses_start:
                return functools.partial(warp_corrections.from_the_better_start, stage)
            return stage

        arrays = {name: getattr(model, name) for name in self._own_arrays}
        return warp_calls.Workspace(
            inputs=inputs | arrays | {"gravity": model.opt.gravity},
            outputs={name: getattr(data, name) for name in map(_in_warp, self._fields)}
            | {"failed": failed},
            stages={
                "clear": clear,
                "forward": solving(mjw.forward),
                "step": solving(mjw.step),
                "check": check,
            },
        )


def checked_model(model: mujoco.MjModel) -> Any:
    """Warp's form of a model, on the host."""
    try:
        with warp_calls.on_the_host():
            return mjw.put_model(model)
    except (NotImplementedError, ValueError) as error:
        raise ConfigError(f"Warp cannot run this model: {error} physics=c can.") from error


@wp.kernel(enable_backward=False)
def _find_failures(
    flags: wp.array[int],
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    qacc: wp.array2d[float],
    failed: wp.array[int],
    any_failed: wp.array[int],
) -> None:
    world = wp.tid()
    size = float(0.0)  # noqa: UP018 (Warp takes a bare literal for a constant.)
    for index in range(qpos.shape[1]):
        size += wp.abs(qpos[world, index])
    for index in range(qvel.shape[1]):
        size += wp.abs(qvel[world, index]) + wp.abs(qacc[world, index])
    failed[world] = 0
    if (flags[world] & _FATAL) != 0 or wp.isnan(size) or size > _LARGEST:
        failed[world] = 1
        any_failed[0] = 1


def _arrays(data: Any) -> Iterator[Any]:
    for value in vars(data).values():
        if isinstance(value, wp.array) and value.size:
            yield value
        elif dataclasses.is_dataclass(value):
            yield from _arrays(value)


def _in_warp(field: str) -> str:
    """It keeps orientations as quaternions only."""
    return field.removesuffix("mat") + "quat" if field.endswith("mat") else field


def _as_matrices(quaternions: jax.Array) -> jax.Array:
    return Rotation.from_quat(jnp.roll(quaternions, -1, axis=-1)).as_matrix()
