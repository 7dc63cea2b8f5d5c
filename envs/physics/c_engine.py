"""MuJoCo's C engine, called from inside `jit`, `vmap` and `scan`."""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.flatten_util import ravel_pytree

from jaxrl.batching import unbatched
from jaxrl.envs.physics.simulators import ContactForceSimulator, Simulator
from jaxrl.envs.physics.state import STATE_FIELDS, Fields, default_fields


class CEngine:
    """One host call steps all the simulations of every enclosing `vmap` on a pool of threads.

    Each simulation crosses as one row, its fields in order of name, to keep Python's share small.
    """

    def __init__(self, model: mujoco.MjModel, fields: tuple[str, ...]) -> None:
        self.model = model
        defaults = default_fields(model)
        self._shapes = {name: defaults[name].shape for name in sorted(fields)}
        self._inputs = sorted({"ctrl", *set(fields).intersection(STATE_FIELDS)})
        # A simulator serves one call at a time; calls from several devices each take their own.
        self._idle: dict[int, list[Simulator]] = collections.defaultdict(list)

    def simulate(
        self, state: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        row = ravel_pytree({**state, "ctrl": control})[0]
        blank, unravel = ravel_pytree({name: jnp.zeros(x) for name, x in self._shapes.items()})
        call_host = unbatched(functools.partial(self._call_host, substeps, blank.size))
        # Known failures are kept from MuJoCo, which would print a warning for each.
        return dict(unravel(call_host(row, active & jnp.isfinite(row).all())))

    def _call_host(self, substeps: int, width: int, rows: jax.Array, active: jax.Array) -> Any:
        result = jax.ShapeDtypeStruct((len(rows), width), rows.dtype)

        def fill(context: Any, output: Any, rows: Any, active: Any) -> None:
            self._run(np.asarray(rows), np.asarray(active), substeps, np.asarray(output))

        def compute(rows: Any, active: Any) -> np.ndarray:
            output = np.empty(result.shape, result.dtype)
            fill(None, output, rows, active)
            return output

        # A CPU lends its buffers, which is far cheaper than the copies that other devices need.
        if jax.default_backend() == "cpu":
            return buffer_callback(fill, result)(rows, active)
        return jax.pure_callback(compute, result, rows, active)

    def _run(self, rows: np.ndarray, active: np.ndarray, substeps: int, output: np.ndarray) -> None:
        idle = self._idle[len(rows)]
        try:
            simulator = idle.pop()
        except IndexError:
            kind = ContactForceSimulator if "cfrc_ext" in self._shapes else Simulator
            simulator = kind(self.model, len(rows), self._inputs, list(self._shapes))
        simulator.run(rows, active, substeps, output)
        idle.append(simulator)
