"""`jaxrl.train`."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.core import Algorithm, ConfigError, Policy, activity, checked, warning_log
from jaxrl.core.errors import DivergedError, NoSignalError
from jaxrl.core.files import PathLike
from jaxrl.core.problem import Problem
from jaxrl.runner.compile.capacity import Capacity
from jaxrl.runner.compile.disk_cache import compilation_cache, shared_or_none
from jaxrl.runner.compile.workload import compile_plan
from jaxrl.runner.console import Console
from jaxrl.runner.plan.budget import Budget
from jaxrl.runner.plan.init_from import InitFrom
from jaxrl.runner.plan.monitoring import Callback, Monitoring
from jaxrl.runner.plan.planning import Request, planning
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.runner.result import Result
from jaxrl.runner.run.loop import Loop
from jaxrl.runner.store.run_store import RunStore
from jaxrl.storage.tensorboard import TensorBoardLog


def train(
    algorithm: Algorithm,
    problem: Problem,
    *,
    steps: int | None = None,
    iterations: int | None = None,
    seeds: Iterable[int] = (0,),
    sweep: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]] | None = None,
    workdir: PathLike | None = None,
    init_from: InitFrom | Result | Policy | PathLike | None = None,
    eval_every: int | None = None,
    runs_at_once: int | None = None,
    max_memory_gb: float | None = None,
    tensorboard: bool = False,
    wandb: str | None = None,
    callback: Callback | None = None,
    keep_best: bool = False,
    allow_no_signal: bool = False,
    progress: bool = True,
    distributed: bool = False,
    assume_unchanged: bool = False,
    overwrite: bool = False,
) -> Result:
    """Trains every seed with every configuration of a sweep.

    Args:
      algorithm: For example `jaxrl.PPO()`.
      problem: For example `jaxrl.envs.make("CheetahRun")`.
      steps: Environment steps for each run, rounded up to a whole iteration.
      iterations: The budget in iterations instead.
      seeds: For example `range(8)`.
      sweep: Lists of values by option, for every combination of them. Or a list of dicts, each
        with the options that one configuration changes. Dotted names reach nested options, and
        the prefix `env.` those of the problem.
      workdir: Where logs, checkpoints and policies go. The same call continues what it finds
        there, and a larger budget, more seeds or more configurations extend it. Without one,
        nothing is written.
      init_from: A run directory, a `Result`, a policy file or a `Policy`, whose weights the new
        runs start from. `jaxrl.InitFrom` chooses among a sweep's runs.
      eval_every: The period of evaluating and logging, in the budget's unit. By default a
        twentieth of the budget, and an accelerator evaluates less often. It does not affect
        training.
      runs_at_once: The most runs in a batch, which has one accelerator or one core to itself. By
        default, chosen for the hardware.
      max_memory_gb: A limit on training state and working buffers. By default 80% of the device.
      tensorboard: Whether to log to `workdir/tensorboard` too.
      wandb: A project of Weights & Biases to log to as well, as `PROJECT` or `TEAM/PROJECT`.
      callback: Called with a copy of each logged row, which has the run's swept values under
        `overrides`. If it returns `jaxrl.STOP`, that run stops and the others go on.
      keep_best: Whether to keep the policy of each run's best evaluation too, and score it on fresh
        episodes. A sweep that began with it keeps it.
      allow_no_signal: Whether to go on with a run that has nothing to learn from, as when all its
        rewards are equal. By default it is stopped. A sweep that was once given this keeps it.
      progress: Whether to show progress on standard error.
      distributed: Whether to share the sweep among the processes of `jax.distributed`. Each makes
        the same call, with a `workdir` on a shared disk, and gets the whole result. A language
        model whose `mesh` is too large for one process is sharded over all of them.
      assume_unchanged: Whether to continue a run although its code or data has been edited, as when
        a reward has gained a log message. The run then stores a warning that names the edits.
      overwrite: Whether to start again in place of the run in `workdir`. Only jaxrl's own files are
        removed, and only once the new sweep has passed its checks and compiled.

    Raises:
      ConfigError: An argument cannot work, or does not continue the run in `workdir`.
      StorageError: `workdir` is in use, or cannot be read or written.
      DivergedError: Every run diverged. If only some do, they are marked in the result.
      NoSignalError: The same for runs that were stopped because they had no signal.
    """
    began, group = time.perf_counter(), ProcessGroup(checked("distributed", distributed, bool))
    with group.sharing_failures(), compilation_cache(), contextlib.ExitStack() as scope:
        warnings = scope.enter_context(warning_log.collecting(from_workers=True))
        _check_arguments(algorithm, problem, workdir, tensorboard, distributed, overwrite)
        capacity = Capacity(runs_at_once=runs_at_once, max_memory_gb=max_memory_gb)
        request = Request(
            algorithm=algorithm,
            problem=problem,
            seeds=seeds,
            sweep={} if sweep is None else sweep,
            budget=Budget(steps=steps, iterations=iterations, eval_every=eval_every),
            workdir=workdir,
            runs_at_once=capacity.runs_at_once,
            assume_unchanged=checked("assume_unchanged", assume_unchanged, bool),
            overwrite=checked("overwrite", overwrite, bool),
            monitoring=Monitoring(
                callback=callback, keep_best=keep_best, wandb=wandb, allow_no_signal=allow_no_signal
            ),
            init_from=init_from,
        )
        console = Console(progress and group.is_leader)
        scope.enter_context(activity.shown(progress and group.is_leader))

        # 1. Plan: check the runs, lock the directory, and find what they continue there.
        scope.enter_context(group.planning_alike())
        plan = scope.enter_context(planning(request, group))
        if plan.spans_processes:
            scope.enter_context(group.in_lockstep())
            scope.enter_context(shared_or_none())

        # 2. Compile: split the runs into batches that fit, and deal those out to the processes.
        workload = compile_plan(plan, capacity, group, console)

        # 3. Run: train each batch, and hand its logs and checkpoints to the store.
        history = plan.begin(workload.config, group)
        store = RunStore(workload, history, group, tensorboard, wandb)
        scope.callback(store.close)
        if plan.warm_start and plan.directory and group.is_leader:
            plan.warm_start.keep(plan.directory.path)
        Loop(workload, store, group, console, began, warnings, callback).run()

        # 4. Store: put the logs in their final order, and gather the result.
        result = store.finish()
    return _reviewed(result)


def _check_arguments(
    algorithm: Any,
    problem: Any,
    workdir: Any,
    tensorboard: bool,
    distributed: bool,
    overwrite: bool,
) -> None:
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(f"{algorithm!r} is not an algorithm. Pass one such as jaxrl.PPO().")
    if not isinstance(problem, Problem) or isinstance(problem, type):
        raise ConfigError(f"{problem!r} is not a problem. Make one with jaxrl.envs.make(...).")
    if tensorboard:
        TensorBoardLog.check_installed()
        if workdir is None:
            raise ConfigError("tensorboard=True needs a workdir.")
    if overwrite and workdir is None:
        raise ConfigError("overwrite=True needs a workdir.")
    if distributed and workdir is None:
        raise ConfigError("distributed=True needs a workdir, on a disk that all processes share.")


def _reviewed(result: Result) -> Result:
    """Makes sure that neither NaNs nor runs without a signal go unnoticed."""
    idle = [run for run in result.runs if run.status == "no_signal"]
    advice = "To train regardless, give --allow_no_signal, or allow_no_signal=True."
    if result.config.get("allow_no_signal"):
        advice = "Its batch went on without it, so it can only start again, as with overwrite."
    if all(run.status in ("diverged", "no_signal") for run in result.runs):
        run = (idle or result.runs)[0]
        name = f"Run {run.run} (seed {run.seed})"
        error = (
            NoSignalError(
                f"{name} has no signal, and stopped at step {run.steps:,}. {run.error} {advice}"
            )
            if idle
            else DivergedError(f"Every run diverged. {name} did at step {run.steps}: {run.error}")
        )
        if result.workdir is None:  # Nothing else holds the log, or the best policies.
            vars(error)["jaxrl_result"] = result
            error.add_note("This error's attribute jaxrl_result has the runs.")
        raise error
    if idle:
        runs = [run.run for run in idle]
        warning_log.show(f"Runs {runs} were stopped, each for lack of a signal. {advice}")
    touched = [
        run.run
        for run in result.runs
        if run.status in ("ok", "stopped")
        and (any(run.nonfinite.values()) or run.final.get("eval/nonfinite_episodes"))
    ]
    if touched:
        warning_log.show(f"Runs {touched} met NaN or infinite values; see their nonfinite counts.")
    return result
