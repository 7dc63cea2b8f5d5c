"""MuJoCo's C engine, called from inside `jit`, `vmap`, `scan` and `grad`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.flatten_util import ravel_pytree

from jaxrl.batching import unbatched
from jaxrl.envs.physics.dynamics import FACTORS, Dynamics
from jaxrl.envs.physics.finite_differences import pull_back_through_solver
from jaxrl.envs.physics.simulators import SimulatorPool
from jaxrl.envs.physics.state import STATE_FIELDS, Fields, default_fields, without_idle_gradients

_WARM_START = "qacc_warmstart"


class CEngine:
    """One host call steps all the simulations of every enclosing `vmap` on a pool of threads.

    Each simulation crosses as one row, its fields in order of name, to keep Python's share small.
    The backward pass keeps only that row, and differences the whole control step around it.
    """

    def __init__(
        self, model: mujoco.MjModel, fields: tuple[str, ...], random_factors: tuple[str, ...] = ()
    ) -> None:
        self.model, self._random_factors = model, random_factors
        defaults = default_fields(model)
        self._shapes = {name: defaults[name].shape for name in sorted(fields)}
        self._width = sum(defaults[name].size for name in fields)
        centers = {name: np.zeros(defaults[name].size) for name in fields if name in STATE_FIELDS}
        centers["ctrl"] = model.actuator_ctrlrange.mean(axis=1)
        centers |= {FACTORS: Dynamics().lowest} if random_factors else {}
        self._inputs = sorted(centers)
        self._centers = np.concatenate([centers[name] for name in self._inputs])
        self._input_names = np.repeat(self._inputs, [centers[x].size for x in self._inputs])
        self._output_names = np.repeat(sorted(fields), [defaults[x].size for x in sorted(fields)])
        self._simulators = SimulatorPool(model, self._inputs, list(self._shapes), random_factors)

    @functools.cached_property
    def _cold_simulators(self) -> SimulatorPool:
        model = copy.copy(self.model)
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_WARMSTART
        return SimulatorPool(model, self._inputs, list(self._shapes), self._random_factors)

    def simulate(
        self, state: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        advance = jax.custom_vjp(functools.partial(self._advance, substeps))
        advance.defvjp(
            functools.partial(self._advance_and_keep, substeps),
            functools.partial(self._pull_back, substeps),
            symbolic_zeros=True,
        )
        unravel = ravel_pytree({name: jnp.zeros(x) for name, x in self._shapes.items()})[1]
        return without_idle_gradients(unravel(advance({**state, "ctrl": control}, active)), state)

    def _advance(self, substeps: int, inputs: Fields, active: jax.Array) -> jax.Array:
        def fill(output: np.ndarray, rows: np.ndarray, active: np.ndarray) -> None:
            self._simulators.run(rows, active, substeps, output)

        row = ravel_pytree(inputs)[0]
        # Known failures are kept from MuJoCo, which would print a warning for each.
        return _on_host(fill, self._width, row, active & jnp.isfinite(row).all())

    def _advance_and_keep(self, substeps: int, inputs: Any, active: Any) -> tuple[jax.Array, Any]:
        values = {name: x.value for name, x in inputs.items()}
        varied = {name: None for name, x in inputs.items() if x.perturbed}
        return self._advance(substeps, values, active.value), (values, varied)

    def _pull_back(self, substeps: int, kept: Any, cotangent: Any) -> tuple[Any, None]:
        inputs, varied = kept
        if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
            return dict.fromkeys(inputs), None
        columns = np.flatnonzero(np.isin(self._input_names, list(varied)))
        fill = functools.partial(self._difference, substeps, columns)
        gradient = _on_host(fill, len(columns), ravel_pytree(inputs)[0], cotangent)
        unravel = ravel_pytree({name: inputs[name] for name in varied})[1]
        return dict.fromkeys(inputs) | unravel(gradient), None

    def _difference(
        self, substeps: int, columns: np.ndarray, output: np.ndarray, *rows_and_cotangents: Any
    ) -> None:
        def simulate(pool: SimulatorPool, rows: np.ndarray, active: np.ndarray) -> np.ndarray:
            pool.run(rows, active, substeps, fields := np.empty((len(rows), self._width)))
            return fields

        with np.errstate(over="ignore", invalid="ignore"):
            output[...] = pull_back_through_solver(
                functools.partial(simulate, self._simulators),
                functools.partial(simulate, self._cold_simulators),
                *rows_and_cotangents,
                accelerations=(self._input_names == _WARM_START, self._output_names == _WARM_START),
                columns=columns,
                centers=self._centers,
            )


def _on_host(fill: Callable[..., None], width: int, row: jax.Array, other: jax.Array) -> jax.Array:
    """One example's part of what `fill(output, rows, others)` writes for the whole batch."""

    def on_batch(rows: jax.Array, others: jax.Array) -> Any:
        result = jax.ShapeDtypeStruct((len(rows), width), rows.dtype)

        def fill_buffer(context: Any, *buffers: Any) -> None:
            fill(*map(np.asarray, buffers))

        def compute(*arguments: Any) -> np.ndarray:
            fill_buffer(None, output := np.empty(result.shape, result.dtype), *arguments)
            return output

        # A CPU lends its buffers, which is far cheaper than the copies that other devices need.
        if jax.default_backend() == "cpu":
            return buffer_callback(fill_buffer, result)(rows, others)
        return jax.pure_callback(compute, result, rows, others)

    part: jax.Array = unbatched(on_batch)(row, other)
    return part
