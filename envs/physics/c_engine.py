"""MuJoCo's C engine, called from inside `jit`, `vmap`, `scan` and `grad`."""

import copy
import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxrl.core.batching import unbatched
from jaxrl.envs.physics.dynamics import FACTORS, Dynamics, model_array
from jaxrl.envs.physics.finite_differences import pull_back_through_solver
from jaxrl.envs.physics.host_calls import Fill, call_on_host
from jaxrl.envs.physics.models import checksum
from jaxrl.envs.physics.simulators import Layout, SimulatorPool
from jaxrl.envs.physics.state import (
    STATE_FIELDS,
    EngineOptions,
    Fields,
    default_fields,
    without_idle_gradients,
)
from jaxrl.envs.physics.templates import template

_WARM_START = "qacc_warmstart"
# Compiled programs reach these by name, and may outlive the engine that traced them.
_hosts: dict[str, "_Host"] = {}


class CEngine:
    """One host call steps all the simulations of every enclosing `vmap` on a pool of threads.

    Each simulation crosses as one row, its fields in order of name, to keep Python's share small.
    The backward pass keeps only that row, and differences the whole control step around it.
    """

    def __init__(self, model: mujoco.MjModel, options: EngineOptions) -> None:
        self.model = model
        self._identity = f"{checksum(model)} {options}"
        if self._identity not in _hosts:
            _hosts[self._identity] = _Host(template(copy.copy(model), options.varied), options)
        self._host = _hosts[self._identity]
        weakref.finalize(self, self._host.release)

    def simulate(
        self, state: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        advance = jax.custom_vjp(functools.partial(self._advance, substeps))
        advance.defvjp(
            functools.partial(self._advance_and_keep, substeps),
            functools.partial(self._pull_back, substeps),
            symbolic_zeros=True,
        )
        unravel = ravel_pytree({name: jnp.zeros(x) for name, x in self._host.shapes.items()})[1]
        return without_idle_gradients(unravel(advance({**state, "ctrl": control}, active)), state)

    def _advance(self, substeps: int, inputs: Fields, active: jax.Array) -> jax.Array:
        row, fill = ravel_pytree(inputs)[0], functools.partial(self._host.advance, substeps)
        # Known failures are kept from MuJoCo, which would print a warning for each.
        active &= jnp.isfinite(row).all()
        return self._on_host(f"advance {substeps}", fill, self._host.width, row, active)

    def _advance_and_keep(self, substeps: int, inputs: Any, active: Any) -> tuple[jax.Array, Any]:
        values = {name: x.value for name, x in inputs.items()}
        # Shapes tell which vary, because JAX remembers one tree for all uses of a traced call.
        marks = {name: jnp.zeros((0, int(x.perturbed))) for name, x in inputs.items()}
        return self._advance(substeps, values, active.value), (values, marks)

    def _pull_back(self, substeps: int, kept: Any, cotangent: Any) -> tuple[Any, None]:
        inputs, marks = kept
        varied = sorted(name for name, mark in marks.items() if mark.shape[1])
        if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
            return dict.fromkeys(inputs), None
        columns = np.flatnonzero(np.isin(self._host.input_names, varied))
        fill = functools.partial(self._host.difference, substeps, columns)
        job = f"difference {substeps} {varied}"
        gradient = self._on_host(job, fill, len(columns), ravel_pytree(inputs)[0], cotangent)
        unravel = ravel_pytree({name: inputs[name] for name in varied})[1]
        return dict.fromkeys(inputs) | unravel(gradient), None

    def _on_host(
        self, job: str, fill: Fill, width: int, row: jax.Array, other: jax.Array
    ) -> jax.Array:
        """One example's part of what `fill(output, rows, others)` writes for the whole batch."""

        def on_batch(rows: jax.Array, others: jax.Array) -> jax.Array:
            result = jax.ShapeDtypeStruct((len(rows), width), rows.dtype)
            return call_on_host(f"{self._identity} {job}", fill, result, rows, others)

        part: jax.Array = unbatched(on_batch)(row, other)
        return part


class _Host:
    """The NumPy side of every engine of one model. Nothing else holds that model."""

    def __init__(self, model: mujoco.MjModel, options: EngineOptions) -> None:
        self._model, fields, defaults = model, options.fields, default_fields(model)
        self.shapes = {name: defaults[name].shape for name in sorted(fields)}
        self.width = sum(defaults[name].size for name in fields)
        centers = {name: np.zeros(defaults[name].size) for name in fields if name in STATE_FIELDS}
        centers["ctrl"] = model.actuator_ctrlrange.mean(axis=1)
        centers |= {FACTORS: Dynamics().lowest} if options.random_factors else {}
        centers |= {"xfrc_applied": np.zeros(6 * model.nbody)} if options.pushed else {}
        centers |= {name: model_array(model, name).ravel() for name in options.varied}
        inputs = sorted(centers)
        self._layout = Layout(inputs, sorted(fields), options.random_factors, options.varied)
        self._centers = np.concatenate([centers[name] for name in inputs])
        self.input_names = np.repeat(inputs, [centers[x].size for x in inputs])
        self._output_names = np.repeat(sorted(fields), [defaults[x].size for x in sorted(fields)])
        self._pools: dict[bool, SimulatorPool] = {}

    def advance(
        self, substeps: int, output: np.ndarray, rows: np.ndarray, active: np.ndarray
    ) -> None:
        """Steps the active rows."""
        self._pool(cold=False).run(rows, active, substeps, output)

    def difference(
        self, substeps: int, columns: np.ndarray, output: np.ndarray, *rows_and_cotangents: Any
    ) -> None:
        """Pulls the cotangents back to these columns of the rows."""

        def simulate(cold: bool, rows: np.ndarray, active: np.ndarray) -> np.ndarray:
            self._pool(cold).run(rows, active, substeps, out := np.empty((len(rows), self.width)))
            return out

        with np.errstate(over="ignore", invalid="ignore"):
            output[...] = pull_back_through_solver(
                functools.partial(simulate, False),
                functools.partial(simulate, True),
                *rows_and_cotangents,
                accelerations=(self.input_names == _WARM_START, self._output_names == _WARM_START),
                columns=columns,
                centers=self._centers,
            )

    def release(self) -> None:
        """Frees the simulators and their threads. A later call makes new ones."""
        self._pools = {}

    def _pool(self, cold: bool) -> SimulatorPool:
        if (pool := self._pools.get(cold)) is None:
            model = copy.copy(self._model)
            if cold:
                model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_WARMSTART
            self._pools[cold] = pool = SimulatorPool(model, self._layout)
        return pool
