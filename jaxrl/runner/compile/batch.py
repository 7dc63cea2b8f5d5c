"""Runs that share one compiled program and one device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import Algorithm, hardware, mappings, trees
from jaxrl.core.problem import StaticProblem
from jaxrl.rl.transfer import Hold, transfer_of
from jaxrl.runner.compile.first_state import learned_by_each, with_weights
from jaxrl.runner.compile.host_program import HostProgram
from jaxrl.runner.compile.program import Program, RunState, abstract_run_state, compile_program
from jaxrl.runner.plan.sweep import RunSpec
from jaxrl.runner.plan.warm_start import WarmStart

mappings.also_release(compile_program.cache_clear)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """Runs that train together. Copies of the last one pad them to `width`."""

    specs: Sequence[RunSpec]
    width: int
    start: WarmStart | None = None
    """The trained weights that they begin with, if any."""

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
            return HostProgram(self.structure, self.problem, self._hold)
        device = device or hardware.devices()[0]
        return compile_program(self.structure, self.problem, self.width, device, self._hold)

    def first_state(self, program: Program | HostProgram, inputs: tuple[Any, Any]) -> RunState:
        """What `init` gives, with any trained weights in their places."""
        run: RunState = program.init(*inputs)
        if self.start is None:
            return run
        sources = [self.start.of_seed(spec.seed) for spec in self._padded]
        transfer = transfer_of(self.structure, self.problem)
        state = with_weights(transfer, inputs[0], run.state, sources, is_stacked=self.is_compiled)
        return run.replace(state=state)

    def learned(self, run: RunState) -> dict[int, Any]:
        """By run, the weights that another may start from."""
        count = len(self.specs)
        found = learned_by_each(self.algorithm, run.state, count, is_stacked=self.is_compiled)
        return {spec.run: arrays for spec, arrays in zip(self.specs, found, strict=False)}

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
        padded = self._padded
        algorithms = jax.tree.map(
            lambda *values: np.array(values, np.float32), *(spec.algorithm for spec in padded)
        )
        return algorithms, np.array([spec.seed for spec in padded], np.uint32)

    @property
    def _padded(self) -> list[RunSpec]:
        return [*self.specs, *[self.specs[-1]] * (self.width - len(self.specs))]

    @functools.cached_property
    def _hold(self) -> Hold | None:
        return self.start.hold(self.specs[0]) if self.start else None


def _one_shard(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    shape = x.sharding.shard_shape(x.shape) if x.sharding else x.shape
    return jax.ShapeDtypeStruct(shape, x.dtype)
