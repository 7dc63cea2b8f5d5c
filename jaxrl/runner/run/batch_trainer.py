"""Advances one batch in compiled chunks, and evaluates it between them."""

import functools
import math
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jaxrl.core import warning_log
from jaxrl.core.metrics import Tallies, is_faulty, to_numbers
from jaxrl.runner.compile.batch import Batch
from jaxrl.runner.compile.host_program import HostProgram
from jaxrl.runner.compile.program import PATIENCE, Program, RunState, select_run
from jaxrl.runner.plan.sweep import RunSpec
from jaxrl.storage.dashboard import metrics_of
from jaxrl.storage.outcomes import Outcome, Outcomes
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
        self._kept = _on_host(kept or Outcomes())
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
            self._inputs, self.run_state = self._without_ended((self._inputs, self.run_state))
        return rows

    def keep_best(self) -> None:
        """Keeps the policy of each run whose evaluation at this logging point is its best yet."""
        algorithm, improved = self.batch.algorithm, {}
        metric, sign = algorithm.score_metric, -1 if algorithm.minimizes_score else 1
        for index, spec in self._alive():
            scores = select_run(self._evaluation()[0], index)
            score, best = to_numbers(scores).get(metric), self.progress.best.get(str(spec.run))
            if metric not in scores:
                text = f"No best policy was kept, because evaluating gave no {metric}."
                self.progress.warn(spec.run, "keep_best", text)
            elif score is None or _faulty(scores):
                continue
            elif best is None or sign * score > sign * best["logged"]:
                improved[index] = score
        for index, outcome in self._outcomes(improved, fresh=True).items():
            run, scores = self.batch.specs[index].run, self._fresh_scores(index)
            self._kept.best[run] = _on_host(outcome)
            self.progress.best[str(run)] = {
                "iteration": self.progress.iteration,
                "logged": improved[index],
                "scores": _storable(
                    to_numbers(scores) | ({metric: math.nan} if _faulty(scores) else {})
                ),
            }

    def stop(self, rows: Collection[Row]) -> None:
        """Ends the runs of these rows, which were just logged. The others go on unchanged.

        Their final scores come from fresh episodes, since the logged ones decided the stop.
        """
        by_run, iteration = {row["run"]: row for row in rows}, self.progress.iteration
        stopping = [index for index, spec in self._alive() if spec.run in by_run]
        for index, outcome in self._outcomes(stopping, fresh=True).items():
            spec, scores = self.batch.specs[index], self._fresh_scores(index)
            trained = {k: x for k, x in metrics_of(by_run[spec.run]).items() if k not in scores}
            final = trained | to_numbers(scores)
            error = _nonfinite(_faulty(scores))
            if error := error or (spec.algorithm.failure(final) if iteration else None):
                self._fail(spec, iteration, error)
            else:
                self._kept.last[spec.run] = _on_host(outcome)
                self.progress.stops[str(spec.run)] = {"iteration": iteration, "final": final}
        if stopping:
            self._inputs, self.run_state = self._without_ended((self._inputs, self.run_state))

    def outcomes(self) -> Outcomes:
        """The last policy of each run that has not diverged, and the best ones."""
        current = self._outcomes([index for index, _ in self._alive()])
        last = self._kept.last | {self.batch.specs[index].run: x for index, x in current.items()}
        return Outcomes(last=dict(sorted(last.items())), best=dict(sorted(self._kept.best.items())))

    def samples(self) -> list[Row]:
        """What the latest evaluation shows for people to read, if anything."""
        return [
            self._labels(spec) | sample
            for index, spec in (self._alive() if self._program.has_snapshots else ())
            for sample in spec.algorithm.samples(
                self.batch.problem.problem, select_run(self._evaluation()[1], index)
            )
        ]

    def _outcomes(self, indices: Collection[int], *, fresh: bool = False) -> dict[int, Outcome]:
        """By the runs' places in the batch."""
        if not indices:
            return {}
        policies = self._program.policies(self._inputs[0], self.run_state.state, list(indices))
        arrays = self._evaluation(fresh=fresh)[1] if self._program.has_snapshots else None
        return {
            index: Outcome(policy=policy, snapshots=select_run(arrays, index))
            for index, policy in zip(indices, policies, strict=True)
        }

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
        return _storable(trained if error else numbers | trained)

    def _evaluation(self, *, fresh: bool = False) -> Any:
        """The scores and the snapshots. A fresh one has episodes that no logged row has."""
        # The counter only selects the random key, and no iteration is negative.
        counter = ~self.progress.iteration if fresh else self.progress.iteration
        if counter not in self._evaluated:
            outcome = self._program.evaluate(*self._inputs, self.run_state.state, np.int32(counter))
            self._evaluated[counter] = jax.device_get(outcome)
        return self._evaluated[counter]

    def _fresh_scores(self, index: int) -> Tallies:
        scores: Tallies = select_run(self._evaluation(fresh=True)[0], index)
        return scores

    def _alive(self) -> list[tuple[int, RunSpec]]:
        ended = self.progress.ended_runs
        return [(i, spec) for i, spec in enumerate(self.batch.specs) if spec.run not in ended]

    def _without_ended(self, tree: Any) -> Any:
        """Puts a live run in the place of ended ones, whose endless resets might slow it."""
        alive = [index for index, _ in self._alive()]
        if not alive or not self.progress.ended_runs:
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
        broken = _faulty(scores)
    else:
        broken = [name for name, value in to_numbers(scores).items() if not math.isfinite(value)]
    return _nonfinite(causes or broken)


def _faulty(scores: Tallies) -> list[str]:
    return [name for name, tally in scores.items() if is_faulty(tally)]


def _nonfinite(names: list[str]) -> str | None:
    return f"NaN or infinite values persist ({', '.join(names)})." if names else None


def _storable(numbers: dict[str, float]) -> dict[str, Any]:
    return {name: x if math.isfinite(x) else None for name, x in numbers.items()}


def _on_host(tree: Any) -> Any:
    """A copy that outlives the state, and takes none of an accelerator's memory."""
    return jax.tree.map(lambda x: np.array(x) if isinstance(x, jax.Array) else x, tree)


# In place, because a replay buffer may take most of the memory.
@functools.partial(jax.jit, donate_argnums=0)
def _copy_run(tree: Any, source: int, target: int) -> Any:
    return jax.tree.map(lambda x: x.at[target].set(x[source]), tree)


def _name(spec: RunSpec) -> str:
    labels = "".join(f", {name}={value}" for name, value in spec.overrides.items())
    return f"Run {spec.run} (seed {spec.seed}{labels})"
