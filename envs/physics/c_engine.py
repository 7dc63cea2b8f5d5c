"""MuJoCo's C engine, called from inside `jit`, `vmap` and `scan`."""

import collections
import contextlib
import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import mujoco
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from mujoco.batch import Batch, SimulationError

from jaxrl.batching import unbatched
from jaxrl.envs.physics.state import Fields, default_fields
from jaxrl.hardware import cpu_count

Arrays = Mapping[str, np.ndarray]

# After each of these MuJoCo carries on with a reset state, zeroed controls or dropped contacts.
_FATAL_WARNINGS = [
    int(getattr(mujoco.mjtWarning, f"mjWARN_{name}"))
    for name in ("BADQPOS", "BADQVEL", "BADQACC", "BADCTRL", "CONTACTFULL", "CNSTRFULL")
]
_WHOLE_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
# With less work than this for each, more threads cost more to wake than they save.
_SIMULATIONS_PER_THREAD = 4


class CEngine:
    """One host call steps all the simulations of every enclosing `vmap` on a pool of threads."""

    def __init__(self, model: mujoco.MjModel, fields: tuple[str, ...]) -> None:
        self.model = model
        defaults = default_fields(model)
        self._shapes = {name: defaults[name].shape for name in fields}
        # A simulator serves one call at a time; calls from several devices each take their own.
        self._idle: dict[int, list[_Simulator]] = collections.defaultdict(list)

    def simulate(
        self, state: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        call_host = unbatched(functools.partial(self._call_host, substeps))
        return dict(call_host({**state, "ctrl": control}, active))

    def _call_host(self, substeps: int, inputs: Fields, active: jax.Array) -> Any:
        results = {
            name: jax.ShapeDtypeStruct((len(active), *shape), inputs["qpos"].dtype)
            for name, shape in self._shapes.items()
        }

        def fill(context: Any, outputs: Any, inputs: Any, active: Any) -> None:
            inputs = {name: np.asarray(buffer) for name, buffer in inputs.items()}
            outputs = {name: np.asarray(buffer) for name, buffer in outputs.items()}
            self._run(inputs, np.asarray(active), substeps, outputs)

        def compute(inputs: Any, active: Any) -> Arrays:
            outputs = {name: np.empty(like.shape, like.dtype) for name, like in results.items()}
            fill(None, outputs, inputs, active)
            return outputs

        # A CPU lends its buffers, which is far cheaper than the copies that other devices need.
        if jax.default_backend() == "cpu":
            return buffer_callback(fill, results)(inputs, active)
        return jax.pure_callback(compute, results, inputs, active)

    def _run(self, inputs: Arrays, active: np.ndarray, substeps: int, outputs: Arrays) -> None:
        idle = self._idle[len(active)]
        try:
            simulator = idle.pop()
        except IndexError:
            kind = _ContactForceSimulator if "cfrc_ext" in outputs else _Simulator
            simulator = kind(self.model, len(active), [*inputs, *outputs])
        simulator.run(inputs, active, substeps, outputs)
        idle.append(simulator)


class _Simulator:
    """A fixed number of simulations. Each call overwrites their state."""

    def __init__(self, model: mujoco.MjModel, size: int, fields: list[str]) -> None:
        threads = max(1, min(cpu_count(), size // _SIMULATIONS_PER_THREAD))
        self.batch = Batch(model, size, threads)
        self.fields = {name: self.batch.bind(name) for name in fields}

    def run(self, inputs: Arrays, active: np.ndarray, substeps: int, outputs: Arrays) -> None:
        for name, values in inputs.items():
            self.fields[name][...] = values
        # Known failures are kept from MuJoCo, which would print a warning for each.
        running = active & np.isfinite(self.batch.state).all(axis=1)
        succeeded = running
        if running.any():
            succeeded = running & ~self.advance(np.flatnonzero(running), substeps)
        with np.errstate(over="ignore"):
            for name, values in outputs.items():
                values[...] = self.fields[name].reshape(values.shape)
        if not succeeded.all():
            for values in outputs.values():
                values[~succeeded] = np.nan

    def advance(self, ids: np.ndarray, substeps: int) -> np.ndarray:
        """Steps the chosen simulations; returns a mask, over all of them, of failures."""
        batch = self.batch
        batch.warning[...] = 0
        with contextlib.suppress(SimulationError):  # `status` holds the same news.
            if substeps:
                batch.step(ids, substeps)
            else:
                batch.forward(ids)
        return np.asarray(batch.warning[:, _FATAL_WARNINGS, 1].any(axis=1) | (batch.status != 0))


class _ContactForceSimulator(_Simulator):
    """For tasks that read `cfrc_ext`, which needs a call after the step that `Batch` cannot make.

    A force sensor would make `Batch` fill the field, but under RK4 from another stage of the
    step than Gymnasium's. So `Batch` only holds the state here, and Python threads do the steps.
    """

    def __init__(self, model: mujoco.MjModel, size: int, fields: list[str]) -> None:
        super().__init__(model, size, fields)
        self.derived = {
            name: np.zeros_like(field)
            for name, field in self.fields.items()
            if not field.flags.writeable
        }
        self.fields.update(self.derived)
        self.workspaces = [mujoco.MjData(model) for _ in range(self.batch.nthread)]
        self.threads = ThreadPoolExecutor(self.batch.nthread)

    def advance(self, ids: np.ndarray, substeps: int) -> np.ndarray:
        model, states = self.batch.model, self.batch.state
        failed = np.zeros(len(states), bool)
        waiting = iter(ids.tolist())

        def work(data: mujoco.MjData) -> None:
            warnings = data.warning.number
            copies = [(rows, getattr(data, name)) for name, rows in self.derived.items()]
            for index in waiting:
                mujoco.mj_setState(model, data, states[index], _WHOLE_STATE)
                warnings[:] = 0
                try:
                    if substeps:
                        mujoco.mj_step(model, data, substeps)
                        mujoco.mj_rnePostConstraint(model, data)
                    else:
                        mujoco.mj_forward(model, data)
                except mujoco.FatalError:
                    mujoco.mj_resetData(model, data)
                    failed[index] = True
                failed[index] |= warnings[_FATAL_WARNINGS].any()
                mujoco.mj_getState(model, data, states[index], _WHOLE_STATE)
                for rows, field in copies:
                    rows[index] = field

        list(self.threads.map(work, self.workspaces))
        return failed
