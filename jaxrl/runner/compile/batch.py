"""Runs that share one compiled program and one device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import Algorithm, hardware, mappings, trees
from jaxrl.core.problem import StaticProblem
from jaxrl.runner.compile.host_program import HostProgram
from jaxrl.runner.compile.program import Program, abstract_run_state, compile_program
from jaxrl.runner.plan.sweep import RunSpec

mappings.also_release(compile_program.cache_clear)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """Runs that train together. Copies of the last one pad them to `width`."""

    specs: Sequence[RunSpec]
    width: int

    @property
    def algorithm(self) -> Algorithm:
        """That of the first run. The others differ only in float options."""
        return self.specs[0].algorithm

    @property
    def structure(self) -> Any:
        """The static options."""
        return jax.tree.structure(self.algorithm)

    @property
    def problem(self) -> StaticProblem:
        """All its runs share it."""
        return self.specs[0].problem

    @functools.cached_property
    def is_compiled(self) -> bool:
        """If not, its width must be 1."""
        return self.algorithm.is_compiled(self.problem.problem)

    @functools.cached_property
    def steps_per_iteration(self) -> int:
        """Those of one run."""
        return self.algorithm.steps_on(self.problem.problem)

    def program(self, device: Any = None) -> Program | HostProgram:
        """The compiled program, from a cache if it was used before."""
        if not self.is_compiled:
            return HostProgram(self.structure, self.problem)
        device = device or hardware.devices()[0]
        return compile_program(self.structure, self.problem, self.width, device)

    def state_bytes(self) -> int:
        """The size of the batch's training state, on each device."""
        if not self.is_compiled:
            return trees.size_in_bytes(jax.tree.map(_one_shard, self.program().shapes))
        return self.width * trees.size_in_bytes(abstract_run_state(self.structure, self.problem))

    @functools.cached_property
    def needed_bytes(self) -> int:
        """The state and the working buffers. It compiles the program."""
        return self.state_bytes() + self.program().working_bytes() + self.program().external_bytes

    @property
    def external_width(self) -> int:
        """How many of these runs fit in the memory that XLA leaves to a library such as Warp."""
        needed, limit = self.program().external_bytes, self.program().external_limit
        return self.width if limit is None or needed <= limit else self.width * limit // needed

    def inputs(self) -> tuple[Any, np.ndarray]:
        """The stacked algorithms and seeds."""
        padded = [*self.specs, *[self.specs[-1]] * (self.width - len(self.specs))]
        algorithms = jax.tree.map(
            lambda *values: np.array(values, np.float32), *(spec.algorithm for spec in padded)
        )
        return algorithms, np.array([spec.seed for spec in padded], np.uint32)


def _one_shard(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    shape = x.sharding.shard_shape(x.shape) if x.sharding else x.shape
    return jax.ShapeDtypeStruct(shape, x.dtype)
