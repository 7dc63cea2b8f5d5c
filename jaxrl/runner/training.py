"""`jaxrl.train`."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrl.core import hardware, warning_log
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.behaviour import comparison, edits, fingerprints
from jaxrl.core.config import checked
from jaxrl.core.errors import ConfigError, DivergedError
from jaxrl.core.files import PathLike
from jaxrl.core.problem import Problem
from jaxrl.runner.compile.batch import Batch, Batcher
from jaxrl.runner.compile.disk_cache import compilation_cache
from jaxrl.runner.console import Console
from jaxrl.runner.plan import resuming
from jaxrl.runner.plan.budget import Budget
from jaxrl.runner.plan.description import describe_sweep
from jaxrl.runner.plan.sweep import Sweep
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.runner.result import Result
from jaxrl.runner.run.loop import Loop
from jaxrl.runner.store.run_store import RunStore
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.tensorboard import TensorBoardLog

_logger = logging.getLogger("jaxrl")


def train(
    algorithm: Algorithm,
    problem: Problem,
    *,
    steps: int | None = None,
    iterations: int | None = None,
    seeds: Iterable[int] = (0,),
    sweep: Mapping[str, Iterable[Any]] | None = None,
    workdir: PathLike | None = None,
    eval_every: int | None = None,
    runs_at_once: int | None = None,
    max_memory_gb: float | None = None,
    tensorboard: bool = False,
    progress: bool = True,
    distributed: bool = False,
    assume_unchanged: bool = False,
) -> Result:
    """Trains every seed with every combination of the swept options.

    Args:
      algorithm: For example `jaxrl.PPO()`.
      problem: For example `jaxrl.envs.make("CheetahRun")`.
      steps: Environment steps for each run, rounded up to a whole iteration.
      iterations: The budget in iterations instead.
      seeds: For example `range(8)`.
      sweep: Lists of values, by option. Dotted names reach nested options, and the prefix
        `env.` those of the problem.
      workdir: Where logs, checkpoints and policies go. The same call continues what it finds
        there, and a larger budget or more seeds extend it. Without one, nothing is written.
      eval_every: The period of evaluating and logging, in the budget's unit. By default a
        twentieth of the budget, and an accelerator evaluates less often. It does not affect
        training.
      runs_at_once: The most runs in a batch, which has one accelerator or one core to itself. By
        default, chosen for the hardware.
      max_memory_gb: A limit on training state and working buffers. By default 80% of the device.
      tensorboard: Whether to log to `workdir/tensorboard` too.
      progress: Whether to show progress on standard error.
      distributed: Whether to share the sweep among the processes of `jax.distributed`. Each makes
        the same call, with a `workdir` on a shared disk, and gets the whole result.
      assume_unchanged: Whether to continue a run although its code or data has been edited, as when
        a reward has gained a log message. The run then stores a warning that names the edits.

    Raises:
      ConfigError: An argument cannot work, or does not continue the run in `workdir`.
      StorageError: `workdir` is in use, or cannot be read or written.
      DivergedError: Every run diverged. If only some do, they are marked in the result.
    """
    began, group = time.perf_counter(), ProcessGroup(checked("distributed", distributed, bool))
    with group.sharing_failures(), compilation_cache(), contextlib.ExitStack() as locks:
        warnings = locks.enter_context(warning_log.collecting(from_workers=True))
        _check_arguments(algorithm, problem, workdir, tensorboard, distributed)
        checked("assume_unchanged", assume_unchanged, bool)
        budget = Budget(steps=steps, iterations=iterations, eval_every=eval_every)
        stored = _stored_config(workdir)
        locks.enter_context(algorithm.following(stored.get("sources", []) if stored else []))
        plan, config = _plan(algorithm, problem, seeds, sweep or {}, budget, stored)
        locks.enter_context(fingerprints.using(problem))
        console, lanes = Console(progress and group.leads), hardware.lanes()
        lane_counts = group.gather("lanes", len(lanes))
        batcher = Batcher(
            lanes=len(lanes),
            all_lanes=sum(lane_counts),
            runs_at_once=checked("runs_at_once", runs_at_once, int | None, minimum=1),
            max_memory_gb=checked("max_memory_gb", max_memory_gb, float | None, above=0),
            announce=console.announce,
        )

        def lock() -> Any:
            if workdir is not None:
                return locks.enter_context(RunDirectory.locked(workdir, group.index))

        if group.leads:
            directory = lock()
            earlier = directory and _continued(directory, config, assume_unchanged)
            store = _fill_ledger(RunStore(directory, budget), batcher, plan, config, earlier)
            store.open(config, tensorboard)
            owners = _deal([job.index for job in store.pending()], lane_counts)
            group.gather("plan", [config, owners])
        else:
            own, (config, owners) = config, group.gather("plan")[0]
            store = _join_ledger(lock(), plan, budget, own, config)
        group.gather("ready")
        Loop(store, batcher, console, group, began, warnings).run(dict(owners), lanes)
        group.gather("finished")
    return _reviewed(store.result(config))


def _check_arguments(
    algorithm: Any, problem: Any, workdir: Any, tensorboard: bool, distributed: bool
) -> None:
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(f"{algorithm!r} is not an algorithm. Pass one such as jaxrl.PPO().")
    if not isinstance(problem, Problem) or isinstance(problem, type):
        raise ConfigError(f"{problem!r} is not a problem. Make one with jaxrl.envs.make(...).")
    if tensorboard:
        TensorBoardLog.check_installed()
        if workdir is None:
            raise ConfigError("tensorboard=True needs a workdir.")
    if distributed and workdir is None:
        raise ConfigError("distributed=True needs a workdir, on a disk that all processes share.")


def _stored_config(workdir: PathLike | None) -> dict[str, Any] | None:
    """That of a run that has started. Whether it continues is decided later, under the lock."""
    directory = RunDirectory(Path(workdir).expanduser()) if workdir else None
    return directory.stored_config() if directory and directory.has_started() else None


def _plan(
    algorithm: Algorithm,
    problem: Problem,
    seeds: Iterable[int],
    grid: Mapping[str, Iterable[Any]],
    budget: Budget,
    stored: dict[str, Any] | None,
) -> tuple[Sweep, dict[str, Any]]:
    """The checked runs, and their config."""
    edited, algorithm = edits.count(), resuming.as_recorded(algorithm, stored)
    plan = Sweep.create(algorithm, problem, seeds, grid)
    for spec in plan.variants():
        spec.algorithm.check(spec.problem.problem)
    first = plan.specs[0].problem.problem
    plan = plan.fitted(schedule := resuming.budget_of_schedules(algorithm, first, budget, stored))
    config = describe_sweep(algorithm, problem, plan, budget, schedule)
    for spec in plan.variants():
        iterations = budget.total_iterations(spec.algorithm.steps_on(spec.problem.problem))
        if warning := spec.algorithm.budget_warning(iterations):
            _logger.warning(warning, extra=warning_log.NOT_STORED)
    return plan if edits.count() == edited else plan.refreshed(), config


def _continued(
    directory: RunDirectory, config: dict[str, Any], assume_unchanged: bool
) -> dict[str, Any] | None:
    """The stored config, if there is one. Refuses one that `config` does not continue."""
    earlier = directory.earlier_config(config)
    if earlier:
        resuming.check_precision(directory.path, earlier, config)
        assumed = resuming.check_behaviour(directory.path, earlier, config, assume_unchanged)
        # Beside the new fingerprint, since there may be no further checkpoint to hold it.
        if texts := [*earlier.get("warnings", ()), *assumed]:
            config["warnings"] = texts
    return earlier


def _fill_ledger(
    store: RunStore,
    batcher: Batcher,
    plan: Sweep,
    config: dict[str, Any],
    earlier: dict[str, Any] | None,
) -> RunStore:
    """Keeps the recorded batches, plans the others, and completes `config`."""
    for batch in _recorded_batches(plan, earlier["batches"]) if earlier else ():
        if not store.add(batch).is_finished:
            batcher.check_recorded(batch)
    unstarted = _recorded_batches(plan, earlier["unstarted"]) if earlier else []
    for batch in unstarted if all(map(batcher.allows, unstarted)) else ():
        store.add(batch)
    placed = {spec.run for job in store.jobs for spec in job.batch.specs}
    for batch in batcher.split([spec for spec in plan.specs if spec.run not in placed]):
        store.add(batch)
    config["batches"] = [
        {"runs": [spec.run for spec in job.batch.specs], "width": job.batch.width}
        for job in store.jobs
    ]
    if earlier:
        unseen = [one for one in config["machines"] if one != earlier["machines"][-1]]
        config["machines"] = earlier["machines"] + unseen
    return store


def _join_ledger(
    directory: RunDirectory,
    plan: Sweep,
    budget: Budget,
    own: dict[str, Any],
    planned: dict[str, Any],
) -> RunStore:
    # Code may hold values that are the process's own and have no effect, such as its rank.
    directory.check_shared({x: own[x] for x in own if x != comparison.SECTION}, planned)
    if changes := comparison.changes(planned, own):
        raise ConfigError("The processes have different code or data:\n  " + "\n  ".join(changes))
    store = RunStore(directory, budget)
    for batch in _recorded_batches(plan, planned["batches"]):
        store.add(batch)
    return store


def _recorded_batches(plan: Sweep, entries: list[dict[str, Any]]) -> list[Batch]:
    return [
        Batch(specs=[plan.specs[run] for run in entry["runs"]], width=entry["width"])
        for entry in entries
    ]


def _deal(jobs: list[int], lane_counts: list[int]) -> list[tuple[int, int]]:
    """Each job with its process. Every process gets one before any gets a second."""
    seats = sorted((seat, process) for process, n in enumerate(lane_counts) for seat in range(n))
    return [(job, process) for job, (_, process) in zip(jobs, itertools.cycle(seats))]


def _reviewed(result: Result) -> Result:
    """Makes sure that NaNs do not go unnoticed."""
    if all(run.status == "diverged" for run in result.runs):
        run = result.runs[0]
        raise DivergedError(
            f"Every run diverged. Run {run.run} (seed {run.seed}) did at step {run.steps}: "
            f"{run.error}"
        )
    touched = [
        run.run
        for run in result.runs
        if run.status == "ok"
        and (any(run.nonfinite.values()) or run.final.get("eval/nonfinite_episodes"))
    ]
    if touched:
        text = "Runs %s met NaN or infinite values; see their nonfinite counts."
        _logger.warning(text, touched, extra=warning_log.NOT_STORED)
    return result
