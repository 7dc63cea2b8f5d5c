"""Steps one run from Python, for an algorithm that reads text or is too large to compile whole."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Policy, lockstep, trees
from jaxrl.core.metrics import as_tallies
from jaxrl.core.problem import StaticProblem
from jaxrl.core.random_streams import Stream, stream_key
from jaxrl.rl.transfer import Hold, with_arrays
from jaxrl.runner.compile.program import (
    RunState,
    abstract_algorithm,
    abstract_run_state,
    evaluate_run,
    select_run,
    tally,
)

_tally = jax.jit(jax.vmap(tally, (0, None, None)))


class HostProgram:
    """A `Program` of width 1. Its state has no axis of runs, since adding one would copy it."""

    def __init__(self, structure: Any, problem: StaticProblem, hold: Hold | None = None) -> None:
        self._hold = hold
        self._problem, run = problem, abstract_run_state(structure, problem)
        self._shardings = abstract_algorithm(structure).shardings(run.state)
        state = run.state
        if self._shardings is not None:
            state = jax.tree.map(lambda x, place: x.update(sharding=place), state, self._shardings)
        stats = jax.tree.map(lambda x: x.update(shape=(1, *x.shape)), run.replace(state=None))
        self.shapes = stats.replace(state=state)
        self.has_snapshots, self.device = True, None
        self.calls_python, self.blocks_thread_pool = True, False
        self.external_bytes, self.external_limit = 0, None

    def wait_until_compiled(self) -> None:
        """Its parts compile as they are first called."""

    def init(self, algorithms: Any, seeds: Any) -> RunState:
        """The first state, with empty metrics."""
        algorithm, seed = select_run((algorithms, seeds), 0)
        state = algorithm.init(stream_key(seed, Stream.INIT), self._problem.problem)
        blank: RunState = trees.zeros_like(self.shapes.replace(state=None))
        return blank.replace(state=self._placed(state))

    def advance(
        self, algorithms: Any, seeds: Any, run: RunState, start: Any, stop: Any
    ) -> RunState:
        """Like a compiled one, it may use `run` up."""
        algorithm, seed = select_run((algorithms, seeds), 0)
        state, stats = run.state, run.replace(state=None)
        for iteration in map(type(start), range(start, stop)):
            if stats.diverged_at[0]:  # The next logging point, which reports it, may be far off.
                break
            key = stream_key(seed, Stream.TRAIN, iteration)
            hold = self._hold if self._hold and iteration < self._hold.iterations else None
            before = jax.tree.map(jnp.copy, hold.of(state)) if hold else {}  # A step may donate.
            state, metrics = algorithm.step(key, self._problem.problem, state, iteration)
            state = with_arrays(state, before) if hold else state
            state, tallies = self._placed(state), as_tallies(metrics)
            # They decide what happens next, so no process may have others, even by a rounding.
            tallies = lockstep.agreed(tallies) if lockstep.is_on() else tallies
            stats = _tally(stats, tallies, iteration)
        return stats.replace(state=state)

    def evaluate(self, algorithms: Any, seeds: Any, state: Any, iteration: Any) -> Any:
        """The scores and the snapshots."""
        algorithm, seed = select_run((algorithms, seeds), 0)
        outcome = evaluate_run(self._problem, algorithm, seed, state, iteration)
        return jax.tree.map(lambda x: x[None], lockstep.agreed(outcome))

    def policies(self, algorithms: Any, state: Any, indices: list[int]) -> list[Policy]:
        """They share the state's arrays, and so last only until the next step.

        Those that span processes are gathered in the leader's host memory, and the rest get shapes.
        """
        policies = [select_run(algorithms, index).policy(state) for index in indices]
        return jax.tree.map(_in_the_leader, policies) if lockstep.is_on() else policies

    def working_bytes(self) -> int:
        """Unknown here: such an algorithm sizes its own passes."""
        return 0

    def _placed(self, state: Any) -> Any:
        state = trees.strongly_typed(state)
        if self._shardings is None:
            return state
        return jax.tree.map(lockstep.put, state, self._shardings)


def _in_the_leader(x: Any) -> Any:
    whole = lockstep.to_host(x)
    return whole if lockstep.is_leader() else jax.ShapeDtypeStruct(x.shape, x.dtype)
