"""`jaxrl.train`."""

import contextlib
import itertools
import json
import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jaxrl import hardware
from jaxrl.algorithm import Algorithm
from jaxrl.config import checked, describe
from jaxrl.disk_cache import keeping_programs
from jaxrl.errors import ConfigError, DivergedError
from jaxrl.files import PathLike
from jaxrl.problem import Problem
from jaxrl.runner.console import Console
from jaxrl.runner.directory import RunDirectory
from jaxrl.runner.layout import Batch, Planner
from jaxrl.runner.ledger import Ledger
from jaxrl.runner.loop import Loop
from jaxrl.runner.result import Result
from jaxrl.runner.sweep import Budget, Sweep
from jaxrl.runner.team import Team
from jaxrl.runner.tensorboard import TensorBoardLog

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

    Raises:
      ConfigError: An argument cannot work, or does not continue the run in `workdir`.
      StorageError: `workdir` is in use, or cannot be read or written.
      DivergedError: Every run diverged. If only some do, they are marked in the result.
    """
    began, team = time.perf_counter(), Team(checked("distributed", distributed, bool))
    with team.sharing_failures(), keeping_programs(), contextlib.ExitStack() as locks:
        _check_arguments(algorithm, problem, workdir, tensorboard, distributed)
        budget = Budget(steps=steps, iterations=iterations, eval_every=eval_every)
        plan = Sweep.create(algorithm, problem, seeds, sweep or {})
        _check_variants(plan, budget)
        console, lanes = Console(progress and team.leads), hardware.lanes()
        lane_counts = team.gather("lanes", len(lanes))
        planner = Planner(
            lanes=len(lanes),
            all_lanes=sum(lane_counts),
            runs_at_once=checked("runs_at_once", runs_at_once, int | None, minimum=1),
            max_memory_gb=checked("max_memory_gb", max_memory_gb, float | None, above=0),
            announce=console.announce,
        )
        config = _describe_sweep(algorithm.pinned(), problem, plan, budget)

        def lock() -> Any:
            if workdir is not None:
                return locks.enter_context(RunDirectory.locked(workdir, team.index))

        if team.leads:
            ledger = _open_ledger(lock(), planner, plan, budget, config, tensorboard)
            owners = _deal([job.index for job in ledger.pending()], lane_counts)
            team.gather("plan", [config, owners])
        else:
            own, (config, owners) = config, team.gather("plan")[0]
            ledger = _join_ledger(lock(), plan, budget, own, config)
        team.gather("ready")
        Loop(ledger, planner, console, team, began).run(dict(owners), lanes)
        team.gather("finished")
    return _reviewed(ledger.result(config))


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


def _check_variants(plan: Sweep, budget: Budget) -> None:
    variants = {(jax.tree.structure(one.algorithm), one.problem): one for one in plan.members}
    for member in variants.values():
        algorithm, problem = member.algorithm, member.problem.problem
        algorithm.check(problem)
        if warning := algorithm.budget_warning(
            budget.total_iterations(algorithm.steps_on(problem))
        ):
            _logger.warning(warning)


def _describe_sweep(
    algorithm: Algorithm, problem: Problem, plan: Sweep, budget: Budget
) -> dict[str, Any]:
    config = {
        "algorithm": {"name": algorithm.label, **describe(algorithm)},
        "env": problem.describe(),
        "seeds": plan.seeds,
        "sweep": plan.grid,
        "score_metric": algorithm.score_metric,
        "minimizes_score": algorithm.minimizes_score,
        "steps": budget.steps,
        "iterations": budget.iterations,
        "machines": [hardware.describe_machine()],
    }
    # As it will read back, for comparing with a stored one.
    return dict(json.loads(json.dumps(config), parse_constant=str))


def _open_ledger(
    directory: RunDirectory | None,
    planner: Planner,
    plan: Sweep,
    budget: Budget,
    config: dict[str, Any],
    tensorboard: bool,
) -> Ledger:
    """Keeps the recorded batches, plans the others, and completes `config`."""
    ledger, earlier = Ledger(directory, budget), directory and directory.earlier_config(config)
    for batch in _recorded_batches(plan, earlier["batches"]) if earlier else ():
        if not ledger.add(batch).is_finished:
            planner.check_recorded(batch)
    unstarted = _recorded_batches(plan, earlier["unstarted"]) if earlier else []
    for batch in unstarted if all(map(planner.allows, unstarted)) else ():
        ledger.add(batch)
    placed = {member.run for job in ledger.jobs for member in job.batch.members}
    for batch in planner.split([member for member in plan.members if member.run not in placed]):
        ledger.add(batch)
    config["batches"] = [
        {"runs": [member.run for member in job.batch.members], "width": job.batch.width}
        for job in ledger.jobs
    ]
    if earlier:
        unseen = [one for one in config["machines"] if one != earlier["machines"][-1]]
        config["machines"] = earlier["machines"] + unseen
    ledger.open(config, tensorboard)
    return ledger


def _join_ledger(
    directory: RunDirectory,
    plan: Sweep,
    budget: Budget,
    own: dict[str, Any],
    planned: dict[str, Any],
) -> Ledger:
    directory.check_shared(own, planned)
    ledger = Ledger(directory, budget)
    for batch in _recorded_batches(plan, planned["batches"]):
        ledger.add(batch)
    return ledger


def _recorded_batches(plan: Sweep, entries: list[dict[str, Any]]) -> list[Batch]:
    return [
        Batch(members=[plan.members[run] for run in entry["runs"]], width=entry["width"])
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
        _logger.warning("Runs %s met NaN or infinite values; see their nonfinite counts.", touched)
    return result
