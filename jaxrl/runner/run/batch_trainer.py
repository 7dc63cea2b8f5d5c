"""Advances one batch in compiled chunks, and evaluates it between them."""

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.core import Policy, warning_log
from jaxrl.core.metrics import Tallies, is_faulty, to_numbers
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.host_program import HostProgram
from jaxrl.runner.compile.program import PATIENCE, Program, RunState, select_run
from jaxrl.runner.plan.sweep import RunSpec
from jaxrl.storage.progress import Progress, Row

# Short enough for the progress bar and Ctrl-C, long enough to hide the cost of a call.
_CHUNK_SECONDS = 1.0
# Orthogonal initialisers block XLA's thread pool: see `Program.blocks_thread_pool`.
_initializing = threading.Lock()


class BatchTrainer:
    """Holds a batch's state on the device, and keeps its `progress` up to date."""

    def __init__(
        self,
        batch: Batch,
        program: Program | HostProgram,
        progress: Progress,
        run_state: RunState | None,
        steps_per_iteration: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.batch, self.progress, self._program, self._clock = batch, progress, program, clock
        inputs = self._without_failed(batch.inputs())
        self._inputs: tuple[Any, Any] = jax.device_put(inputs, program.device)
        if run_state is None:
            with _initializing:
                run_state = jax.block_until_ready(program.init(*self._inputs))
        self.run_state: RunState = run_state
        self._steps_per_iteration, self._chunk = steps_per_iteration, 1
        self._evaluated: tuple[int, Any] | None = None
        self._warned: set[str] = set()

    def advance(self, limit: int) -> None:
        """Trains for about a second, but not past iteration `limit`."""
        start = self.progress.iteration
        stop = min(start + self._chunk, limit)
        began, counted_from = time.perf_counter(), self._clock()
        self.run_state = jax.block_until_ready(
            self._program.advance(*self._inputs, self.run_state, np.int32(start), np.int32(stop))
        )
        seconds = time.perf_counter() - began
        self.progress.iteration = stop
        self.progress.training_seconds += self._clock() - counted_from
        self._chunk = max(1, int(_CHUNK_SECONDS * (stop - start) / seconds))

    def log(self, *, is_last: bool, evaluates: bool) -> list[Row]:
        """Marks runs that have diverged, and returns a row for each that was alive."""
        scores = self._evaluation()[0] if evaluates else {}
        stats = jax.device_get(self.run_state.replace(state=None))
        rows = []
        for index, spec in self._alive():
            own_scores, own_stats = select_run((scores, stats), index)
            rows.append(self._labels(spec) | self._metrics(spec, own_scores, own_stats, is_last))
        self.progress.rows += rows
        cleared = jax.device_put(jax.tree.map(np.zeros_like, stats.tallies), self._program.device)
        self.run_state = self.run_state.replace(tallies=cleared)
        if len(self._alive()) < len(rows):
            self._inputs, self.run_state = self._without_failed((self._inputs, self.run_state))
        return rows

    def policies(self) -> dict[int, Policy]:
        """The current policy of each run that has not diverged."""
        runs = {index: spec.run for index, spec in self._alive()}
        found = self._program.policies(self._inputs[0], self.run_state.state, list(runs))
        return dict(zip(runs.values(), found, strict=True))

    def samples(self) -> list[Row]:
        """What the latest evaluation shows for people to read, if anything."""
        specs = {spec.run: spec for spec in self.batch.specs}
        return [
            self._labels(specs[run]) | sample
            for run, arrays in self.snapshots().items()
            for sample in specs[run].algorithm.samples(self.batch.problem.problem, arrays)
        ]

    def snapshots(self) -> dict[int, dict[str, np.ndarray]]:
        """The arrays that evaluating shows of those policies, if it shows any."""
        if not self._program.has_snapshots:
            return {}
        stacked = self._evaluation()[1]
        return {spec.run: select_run(stacked, index) for index, spec in self._alive()}

    def _labels(self, spec: RunSpec) -> Row:
        iteration = self.progress.iteration
        step = iteration * self._steps_per_iteration
        return {"run": spec.run, "seed": spec.seed, "step": step, "iteration": iteration}

    def _metrics(self, spec: RunSpec, scores: Tallies, stats: RunState, is_last: bool) -> Row:
        """Those of one run at a logging point. One that has diverged has no scores."""
        iteration, numbers = self.progress.iteration, to_numbers(scores)
        trained = to_numbers(stats.tallies) if iteration else {}
        error = _divergence(scores, stats, iteration, is_last)
        if is_last and not error:
            error = spec.algorithm.failure(numbers | trained)
        if error:
            self._fail(spec, int(stats.diverged_at) or iteration, error)
        elif iteration:
            self._warn(spec, numbers | trained)
        logged = trained if error else numbers | trained
        return {name: x if math.isfinite(x) else None for name, x in logged.items()}

    def _evaluation(self) -> Any:
        iteration = self.progress.iteration
        if self._evaluated is None or self._evaluated[0] != iteration:
            outcome = self._program.evaluate(
                *self._inputs, self.run_state.state, np.int32(iteration)
            )
            self._evaluated = iteration, jax.device_get(outcome)
        return self._evaluated[1]

    def _alive(self) -> list[tuple[int, RunSpec]]:
        failed = self.progress.failed_runs
        return [(i, spec) for i, spec in enumerate(self.batch.specs) if spec.run not in failed]

    def _without_failed(self, tree: Any) -> Any:
        """Puts a live run in the place of failed ones, whose endless resets would slow it."""
        alive = [index for index, _ in self._alive()]
        if not alive or not self.progress.failures:
            return tree
        for index in sorted(set(range(self.batch.width)).difference(alive)):
            tree = _copy_run(tree, alive[0], index)
        return tree

    def _fail(self, spec: RunSpec, iteration: int, error: str) -> None:
        step = iteration * self._steps_per_iteration
        self.progress.failures.append({"run": spec.run, "step": step, "error": error})
        warning_log.show(f"{_name(spec)} diverged at step {step}: {error}")

    def _warn(self, spec: RunSpec, numbers: dict[str, Any]) -> None:
        """Each warning is stored for every run, and shown once for a configuration."""
        for option, message in spec.algorithm.warnings(numbers).items():
            self.progress.warn(spec.run, option, message)
            if (topic := f"{option} {spec.overrides}") not in self._warned:
                self._warned.add(topic)
                warning_log.show(f"{_name(spec)}: {message}")


def _divergence(scores: Tallies, stats: RunState, iteration: int, is_last: bool) -> str | None:
    """How a run has diverged, if it has."""
    # A budget too short to exhaust the patience must not hide a run that never worked.
    patience = min(PATIENCE, iteration) if is_last else PATIENCE
    causes = [name for name, streak in stats.streaks.items() if streak >= patience]
    if is_last:  # A final score of episodes that were mostly cut short is no score.
        broken = [name for name, tally in scores.items() if is_faulty(tally)]
    else:
        broken = [name for name, value in to_numbers(scores).items() if not math.isfinite(value)]
    names = causes or broken
    return f"NaN or infinite values persist ({', '.join(names)})." if names else None


# In place, because a replay buffer may take most of the memory.
@functools.partial(jax.jit, donate_argnums=0)
def _copy_run(tree: Any, source: int, target: int) -> Any:
    return jax.tree.map(lambda x: x.at[target].set(x[source]), tree)


def _name(spec: RunSpec) -> str:
    labels = "".join(f", {name}={value}" for name, value in spec.overrides.items())
    return f"Run {spec.run} (seed {spec.seed}{labels})"
