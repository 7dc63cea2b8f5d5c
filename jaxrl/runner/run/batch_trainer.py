"""Advances one batch in compiled chunks, and evaluates it between them."""

import functools
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Policy, lockstep, warning_log
from jaxrl.core.metrics import Tallies, is_faulty, to_numbers
from jaxrl.core.problem import StaticProblem
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.host_program import HostProgram
from jaxrl.runner.compile.program import PATIENCE, Program, RunState, evaluate_run, select_run
from jaxrl.runner.plan.sweep import RunSpec
from jaxrl.storage.dashboard import metrics_of
from jaxrl.storage.outcomes import Outcome, Outcomes, on_host
from jaxrl.storage.progress import Progress, Row

# Short enough for the progress bar and Ctrl-C, long enough to hide the cost of a call.
_CHUNK_SECONDS = 1.0
# Orthogonal initialisers block XLA's thread pool: see `Program.blocks_thread_pool`.
_initializing = threading.Lock()
# Batches train in threads, and tracing is not thread-safe.
_tracing = threading.Lock()


class BatchTrainer:
    """Holds a batch's state on the device, and keeps its `progress` up to date.

    Attributes:
      kept: The policies that the state no longer holds: those of stopped runs, and the best ones.
    """

    def __init__(
        self,
        batch: Batch,
        program: Program | HostProgram,
        progress: Progress,
        run_state: RunState | None,
        steps_per_iteration: int,
        clock: Callable[[], float] = time.perf_counter,
        kept: Outcomes | None = None,
    ) -> None:
        self.batch, self.progress, self._program, self._clock = batch, progress, program, clock
        inputs = self._without_ended(batch.inputs())
        self._inputs: tuple[Any, Any] = jax.device_put(inputs, program.device)
        if run_state is None:
            with _initializing:
                run_state = jax.block_until_ready(batch.first_state(program, self._inputs))
        self.run_state: RunState = run_state
        self._steps_per_iteration, self._chunk = steps_per_iteration, 1
        self._evaluated: dict[int, Any] = {}
        self.kept = on_host(kept or Outcomes())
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
        self.progress.iteration, self._evaluated = stop, {}
        self.progress.training_seconds += self._clock() - counted_from
        if not lockstep.is_on():  # Each process has its own clock.
            self._chunk = max(1, int(_CHUNK_SECONDS * (stop - start) / seconds))

    def log(
        self, *, is_last: bool, evaluates: bool, only: Collection[int] | None = None
    ) -> list[Row]:
        """Marks runs that have diverged, and returns a row for each that was alive.

        `only` has the places of some runs. The others' logs then stay as they would have been.
        """
        scores = self._evaluation()[0] if evaluates else {}
        stats = jax.device_get(self.run_state.replace(state=None))
        rows, alive = [], self.alive()
        for index, spec in (x for x in alive if only is None or x[0] in only):
            own_scores, own_stats = select_run((scores, stats), index)
            rows.append(self._labels(spec) | self._metrics(spec, own_scores, own_stats, is_last))
        self.progress.rows += rows
        is_kept = [only is not None and index not in only for index in range(self.batch.width)]
        left = jax.tree.map(lambda x: np.where(is_kept, x, np.zeros_like(x)), stats.tallies)
        self.run_state = self.run_state.replace(tallies=jax.device_put(left, self._program.device))
        if len(self.alive()) < len(alive):
            self._inputs, self.run_state = self._without_ended((self._inputs, self.run_state))
        return rows

    def warn(self, spec: RunSpec, messages: Mapping[str, str]) -> None:
        """Each warning is stored for every run, and shown once for a configuration."""
        for option, message in messages.items():
            self.progress.warn(spec.run, option, message)
            if (topic := f"{option} {spec.overrides}") not in self._warned:
                self._warned.add(topic)
                warning_log.show(f"{_name(spec)}: {message}")

    def take_evidence(self, *, forgets: bool) -> RunState:
        """The metrics of all runs, on the host. `forgets` starts their recent ones afresh."""
        stats: RunState = jax.device_get(self.run_state.replace(state=None))
        if forgets:
            blank = jax.tree.map(np.zeros_like, stats.evidence["recent"])
            recent = {"recent": jax.device_put(blank, self._program.device)}
            self.run_state = self.run_state.replace(evidence=self.run_state.evidence | recent)
        return stats

    def stop(self, rows: Collection[Row], no_signal: Mapping[int, str] = {}) -> None:
        """Ends the runs of these rows, which were just logged. The others go on unchanged.

        Their final scores come from fresh episodes, since the logged ones decided the stop. That
        is not so for the runs that `no_signal` gives a reason for.
        """
        by_run, iteration = {row["run"]: row for row in rows}, self.progress.iteration
        stopping = [index for index, spec in self.alive() if spec.run in by_run]
        learned = self.batch.learned(self.run_state) if stopping else {}
        for index, policy in self.policies(stopping).items():
            spec = self.batch.specs[index]
            scores, snapshots = (
                (self.scores(index), self._shown(index))
                if spec.run in no_signal
                else self.fresh_evaluation(index)
            )
            trained = {k: x for k, x in metrics_of(by_run[spec.run]).items() if k not in scores}
            final = trained | to_numbers(scores)
            error = _nonfinite(faulty_names(scores))
            if error := error or (spec.algorithm.failure(final) if iteration else None):
                self._fail(spec, iteration, error)
            else:
                last = Outcome(policy=policy, snapshots=snapshots, learned=learned.get(spec.run))
                self.kept.last[spec.run] = on_host(last)
                self.progress.stops[str(spec.run)] = {"iteration": iteration, "final": final}
        for run, reason in no_signal.items():
            if stop := self.progress.stops.get(str(run)):
                stop["no_signal"], stop["has_state"] = reason, not self.alive()
        if stopping:
            self._inputs, self.run_state = self._without_ended((self._inputs, self.run_state))

    def outcomes(self) -> Outcomes:
        """The last policy of each run that has not diverged, and the best ones."""
        last = dict(self.kept.last)
        for index, policy in self.policies([index for index, _ in self.alive()]).items():
            last[self.batch.specs[index].run] = Outcome(policy=policy, snapshots=self._shown(index))
        return Outcomes(last=dict(sorted(last.items())), best=dict(sorted(self.kept.best.items())))

    def samples(self) -> list[Row]:
        """What the latest evaluation shows for people to read, if anything."""
        return [
            self._labels(spec) | sample
            for index, spec in (self.alive() if self._program.has_snapshots else ())
            for sample in spec.algorithm.samples(self.batch.problem.problem, self._shown(index))
        ]

    def alive(self) -> list[tuple[int, RunSpec]]:
        """The runs that have not ended, with their places in the batch."""
        ended = self.progress.ended_runs
        return [(i, spec) for i, spec in enumerate(self.batch.specs) if spec.run not in ended]

    def policies(self, indices: Collection[int]) -> dict[int, Policy]:
        """The current ones, by the runs' places."""
        if not indices:
            return {}
        found = self._program.policies(self._inputs[0], self.run_state.state, list(indices))
        return dict(zip(indices, found, strict=True))

    def scores(self, index: int) -> Tallies:
        """Those that a run logs at this iteration."""
        scores: Tallies = select_run(self._evaluation()[0], index)
        return scores

    def fresh_evaluation(
        self, index: int, problem: StaticProblem | None = None
    ) -> tuple[Tallies, Any]:
        """A run's scores and snapshots under a key that no row has, perhaps on another problem."""
        # The counter only selects the key, and no iteration is negative.
        counter = ~self.progress.iteration
        spec, state = self.batch.specs[index], self.run_state.state
        if problem is None:
            found = select_run(self._evaluation(counter), index)
        elif self.batch.is_compiled:
            with _tracing:
                found = _evaluate_one(problem, (*self._inputs, state), index, np.int32(counter))
        else:
            seed: Any = np.uint32(spec.seed)
            found = evaluate_run(problem, spec.algorithm, seed, state, jnp.int32(counter))
        scores, snapshots = lockstep.agreed(found)
        return scores, snapshots if self._program.has_snapshots else None

    def _shown(self, index: int) -> Any:
        return select_run(self._evaluation()[1], index) if self._program.has_snapshots else None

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
            self.warn(spec, spec.algorithm.warnings(numbers | trained))
        logged = trained if error else numbers | trained
        return {name: x if math.isfinite(x) else None for name, x in logged.items()}

    def _evaluation(self, counter: int | None = None) -> Any:
        counter = self.progress.iteration if counter is None else counter
        if counter not in self._evaluated:
            outcome = self._program.evaluate(*self._inputs, self.run_state.state, np.int32(counter))
            self._evaluated[counter] = jax.device_get(outcome)
        return self._evaluated[counter]

    def _without_ended(self, tree: Any) -> Any:
        """Puts a live run in the place of ended ones, whose endless resets might slow it."""
        alive = [index for index, _ in self.alive()]
        if not alive or not self.progress.ended_runs:
            return tree
        for index in sorted(set(range(self.batch.width)).difference(alive)):
            tree = _copy_run(tree, alive[0], index)
        return tree

    def _fail(self, spec: RunSpec, iteration: int, error: str) -> None:
        step = iteration * self._steps_per_iteration
        self.progress.failures.append({"run": spec.run, "step": step, "error": error})
        warning_log.show(f"{_name(spec)} diverged at step {step}: {error}")


def _divergence(scores: Tallies, stats: RunState, iteration: int, is_last: bool) -> str | None:
    """How a run has diverged, if it has."""
    # A budget too short to exhaust the patience must not hide a run that never worked.
    patience = min(PATIENCE, iteration) if is_last else PATIENCE
    causes = [name for name, streak in stats.streaks.items() if streak >= patience]
    if is_last:  # A final score of episodes that were mostly cut short is no score.
        broken = faulty_names(scores)
    else:
        broken = [name for name, value in to_numbers(scores).items() if not math.isfinite(value)]
    return _nonfinite(causes or broken)


def faulty_names(scores: Tallies) -> list[str]:
    """The scores that are not finite, and the counts of attempts that mostly went wrong."""
    return [name for name, tally in scores.items() if is_faulty(tally)]


def _nonfinite(names: list[str]) -> str | None:
    return f"NaN or infinite values persist ({', '.join(names)})." if names else None


@functools.partial(jax.jit, static_argnums=0)
def _evaluate_one(problem: StaticProblem, runs: Any, index: int, counter: Any) -> Any:
    algorithm, seed, state = jax.tree.map(lambda x: x[index], runs)
    return evaluate_run(problem, algorithm, seed, state, counter)


# In place, because a replay buffer may take most of the memory.
@functools.partial(jax.jit, donate_argnums=0)
def _copy_run(tree: Any, source: int, target: int) -> Any:
    return jax.tree.map(lambda x: x.at[target].set(x[source]), tree)


def _name(spec: RunSpec) -> str:
    labels = "".join(f", {name}={value}" for name, value in spec.overrides.items())
    return f"Run {spec.run} (seed {spec.seed}{labels})"
