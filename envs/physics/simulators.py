"""The host side of the C engine: NumPy rows in, NumPy rows out."""

import collections
import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from jaxrl.core.hardware import cores_for_a_job
from jaxrl.envs.physics.dynamics import FACTORS, Dynamics, model_array, path_in_model, scaled_fields

# After each of these MuJoCo carries on with a reset state, zeroed controls or dropped contacts.
_FATAL_WARNINGS = [
    int(getattr(mujoco.mjtWarning, f"mjWARN_{name}"))
    for name in ("BADQPOS", "BADQVEL", "BADQACC", "BADCTRL", "CONTACTFULL", "CNSTRFULL")
]
_WHOLE_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
# A step takes about half a microsecond for each degree of freedom, and as long as four more.
_FIXED_WORK = 4
# With less work than this for each, more threads cost more to wake than they save.
_WORK_PER_THREAD = 160


class Layout(NamedTuple):
    """The fields in a row that goes in and in one that comes out, and the groups to scale."""

    inputs: list[str]
    outputs: list[str]
    random_factors: tuple[str, ...]
    varied: tuple[str, ...]
    """The inputs that are arrays of the model."""


class Simulator:
    """A fixed number of simulations. Each call overwrites their state."""

    def __init__(self, model: mujoco.MjModel, size: int, threads: int, layout: Layout) -> None:
        self._batch, self._layout = Batch(model, size, threads), layout
        self._factors = np.tile(Dynamics().lowest, (size, 1))
        self._varied = {name: self._batch.expand(path_in_model(name)) for name in layout.varied}
        own = self._varied | {FACTORS: self._factors}
        self._inputs = [
            (own[name] if name in own else self._batch.bind(name)).reshape(size, -1)
            for name in layout.inputs
        ]
        self._outputs = [self._batch.bind(name).reshape(size, -1) for name in layout.outputs]

    def run(self, rows: np.ndarray, active: np.ndarray, substeps: int, output: np.ndarray) -> None:
        """Fills `output`, with NaN for the simulations that are inactive or fail."""
        first = 0
        for field in self._inputs:
            field[...] = rows[:, first : (first := first + field.shape[1])]
        ids = np.flatnonzero(active)
        failed = self._advance(ids, substeps) if len(ids) else []
        with np.errstate(over="ignore"):
            np.concatenate(self._outputs, axis=1, out=output)
        if len(failed) or len(ids) < len(rows):
            output[failed] = output[~active] = np.nan

    def _advance(self, ids: np.ndarray, substeps: int) -> list[int]:
        """Steps the chosen simulations, and returns those that failed."""
        batch = self._batch
        for field, values in self._scaled_fields():
            batch.expand(field)[...] = values
        chosen = None if len(ids) == batch.nsim else ids
        with contextlib.suppress(SimulationError):  # `status` holds the same news.
            if substeps:
                batch.step(chosen, substeps)
            else:
                batch.forward(chosen)
        if not (np.count_nonzero(batch.warning) or np.count_nonzero(batch.status)):
            return []
        failed = batch.warning[:, _FATAL_WARNINGS, 1].any(axis=1) | (batch.status != 0)
        batch.warning[...] = 0
        return list(ids[failed[ids]])

    def _scaled_fields(self) -> list[tuple[str, np.ndarray]]:
        """Each simulation's own values of the model's."""
        if not (groups := self._layout.random_factors):
            return []
        with np.errstate(divide="ignore", invalid="ignore"):  # An idle slot may hold zeros.
            return list(scaled_fields(self._batch.model, groups, self._factors))


class ContactForceSimulator(Simulator):
    """For tasks that read `cfrc_ext`, which needs a call after the step that `Batch` cannot make.

    A force sensor would make `Batch` fill the field, but under RK4 from another stage of the
    step than Gymnasium's. So `Batch` only holds the state here, and Python threads do the steps.
    """

    def __init__(self, model: mujoco.MjModel, size: int, threads: int, layout: Layout) -> None:
        super().__init__(model, size, threads, layout)
        self._outputs = [np.zeros(field.shape) for field in self._outputs]
        self._workspaces = [mujoco.MjData(model) for _ in range(self._batch.nthread)]
        is_edited = layout.random_factors or layout.varied
        self._models = [copy.copy(model) if is_edited else model for _ in self._workspaces]
        self._threads = ThreadPoolExecutor(self._batch.nthread)

    def _advance(self, ids: np.ndarray, substeps: int) -> list[int]:
        states, own = self._batch.state, [*self._scaled_fields(), *self._varied.items()]
        waiting, failed = iter(ids.tolist()), []

        def work(model: mujoco.MjModel, data: mujoco.MjData) -> None:
            warnings = data.warning.number
            edits = [(model_array(model, name), values) for name, values in own]
            for index in waiting:
                for array, values in edits:
                    array[...] = values[index]
                mujoco.mj_setState(model, data, states[index], _WHOLE_STATE)
                try:
                    if substeps:
                        mujoco.mj_step(model, data, substeps)
                        mujoco.mj_rnePostConstraint(model, data)
                    else:
                        mujoco.mj_forward(model, data)
                    succeeded = not warnings[_FATAL_WARNINGS].any()
                except mujoco.FatalError:
                    succeeded = False
                if not succeeded:
                    failed.append(index)
                    mujoco.mj_resetData(model, data)
                for name, field in zip(self._layout.outputs, self._outputs, strict=True):
                    field[index] = np.ravel(getattr(data, name))

        list(self._threads.map(work, self._models, self._workspaces))
        return failed


class SimulatorPool:
    """Simulators of any size. Each serves one call at a time, so several threads may call."""

    def __init__(self, model: mujoco.MjModel, layout: Layout) -> None:
        self._model, self._layout = model, layout
        self._kind = ContactForceSimulator if "cfrc_ext" in layout.outputs else Simulator
        stages = 4 if model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4 else 1
        self._work = stages * (_FIXED_WORK + model.nv)
        self._idle: dict[tuple[int, int], list[Simulator]] = collections.defaultdict(list)

    def run(self, rows: np.ndarray, active: np.ndarray, substeps: int, output: np.ndarray) -> None:
        """As `Simulator.run`."""
        useful = min(len(rows), len(rows) * max(substeps, 1) * self._work // _WORK_PER_THREAD)
        # In powers of two, since each count of threads needs a simulator of its own.
        threads = min(cores_for_a_job(), 1 << useful.bit_length() - 1) if useful > 1 else 1
        idle = self._idle[len(rows), threads]
        try:
            simulator = idle.pop()
        except IndexError:
            simulator = self._kind(self._model, len(rows), threads, self._layout)
        simulator.run(rows, active, substeps, output)
        idle.append(simulator)
