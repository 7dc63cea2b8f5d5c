"""From the arguments of `train` to a `Plan`."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxrl.core import Algorithm, ConfigError, warning_log
from jaxrl.core.behaviour import comparison, edits, fingerprints
from jaxrl.core.defaults import unset_options
from jaxrl.core.differences import differences
from jaxrl.core.files import PathLike
from jaxrl.core.problem import Problem
from jaxrl.runner.plan import defaults, overwriting, resuming, warm_start
from jaxrl.runner.plan.budget import Budget
from jaxrl.runner.plan.description import describe_sweep
from jaxrl.runner.plan.growth import Growth
from jaxrl.runner.plan.monitoring import Monitoring
from jaxrl.runner.plan.sweep import GridOrList, Sweep
from jaxrl.runner.plan.warm_start import WarmStart
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.history import History
from jaxrl.storage.progress import BatchRecord
from jaxrl.storage.removal import Removal

# What is a process's own. Its code may hold values that have no effect, such as its rank.
_UNSHARED = {"machines", "warnings", "runs_at_once", comparison.SECTION}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `train` that decide which runs there are, and where."""

    algorithm: Algorithm
    problem: Problem
    seeds: Iterable[int]
    sweep: GridOrList
    budget: Budget
    workdir: PathLike | None
    runs_at_once: int | None
    assume_unchanged: bool
    overwrite: bool
    monitoring: Monitoring
    init_from: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Runs that have passed every check but that of memory."""

    sweep: Sweep
    budget: Budget
    config: dict[str, Any]
    """What `config.json` will hold, but for the batches."""
    directory: RunDirectory | None
    history: History | None
    """What the locked directory holds, if there is one and it is not to be overwritten."""
    unstarted: list[BatchRecord]
    """The stored batches that have saved nothing, if all their runs keep their numbers."""
    warm_start: WarmStart | None
    removal: Removal | None
    """The leader's, of the run that this one replaces."""
    spans_processes: bool
    """Whether every process takes part in each run."""

    def begin(self, config: dict[str, Any], group: ProcessGroup) -> History | None:
        """The history of the directory, once any run that this one replaces is gone."""
        if self.history or self.directory is None:
            return self.history
        if self.removal:
            warning_log.show(self.removal.describe())
            self.removal.replace_by(config)
        group.gather("overwritten")
        return History(self.directory)


@contextlib.contextmanager
def planning(request: Request, group: ProcessGroup) -> Iterator[Plan]:
    """The plan holds within the block, as does the lock on its directory."""
    workdir, stored = request.workdir, None
    if workdir and not request.overwrite:
        # A bad argument must not create the directory, so this first look is without the lock.
        stored = History(RunDirectory(Path(workdir).expanduser())).config
    with contextlib.ExitStack() as scope:
        scope.enter_context(request.algorithm.following((stored or {}).get("sources", [])))
        sweep, growth, config = _checked_sweep(request, stored)
        spans_processes = _spans_processes(sweep, group)
        start = warm_start.planned(request.init_from, sweep, request.budget, workdir, stored)
        config |= {"init_from": start.record} if start else {}
        config |= {"runs_at_once": request.runs_at_once} | request.monitoring.settings(
            sweep, stored
        )
        scope.enter_context(fingerprints.using(request.problem))
        directory = history = removal = None
        if workdir is not None and group.is_leader:
            directory = scope.enter_context(RunDirectory.locked(workdir))
            if request.overwrite:
                removal = overwriting.planned(directory, config)
            else:
                history = History(directory)
                config = resuming.continued(history, growth, config, request.assume_unchanged)
        agreed, overwrites = group.broadcast("config", [config, request.overwrite])
        if workdir is not None and not group.is_leader:  # The leader has found these locks free.
            own = config | {"overwrite": request.overwrite}
            _check_same_settings(agreed | {"overwrite": overwrites}, own)
            directory = scope.enter_context(RunDirectory.locked(workdir, group.index))
            history = None if overwrites else History(directory)
        is_kept = growth and growth.keeps_all
        yield Plan(
            sweep=sweep,
            budget=request.budget,
            config=agreed,
            directory=directory,
            history=history,
            unstarted=history.batches[len(history.started) :] if history and is_kept else [],
            warm_start=start,
            removal=removal,
            spans_processes=spans_processes,
        )


def _checked_sweep(
    request: Request, stored: dict[str, Any] | None
) -> tuple[Sweep, Growth | None, dict[str, Any]]:
    """The runs with their schedules fitted, how they continue the stored ones, and their config."""
    problem, budget = request.problem, request.budget
    algorithm = warm_start.prepared(request.algorithm, request.init_from)
    algorithm, listed = defaults.spelled_out(algorithm, request.sweep)
    unset = sorted(unset_options(algorithm))
    edited, algorithm = edits.count(), resuming.as_recorded(algorithm, stored)
    sweep = Sweep.create(algorithm, problem, request.seeds, listed)
    for spec in sweep.variants():
        spec.algorithm.check(spec.problem.problem)
    growth = Growth(stored, sweep, algorithm, problem) if stored else None
    sweep = growth.sweep if growth else sweep
    first = sweep.specs[0].problem.problem
    sweep = sweep.fitted(schedule := resuming.budget_of_schedules(algorithm, first, budget, stored))
    config = describe_sweep(algorithm, problem, sweep, budget, schedule)
    config |= {"unset": unset} if unset else {}
    for spec in sweep.variants():
        iterations = budget.total_iterations(spec.algorithm.steps_on(spec.problem.problem))
        if warning := spec.algorithm.budget_warning(iterations):
            warning_log.show(warning)
    return sweep if edits.count() == edited else sweep.refreshed(), growth, config


def _spans_processes(sweep: Sweep, group: ProcessGroup) -> bool:
    answers = {spec.algorithm.spans_processes for spec in sweep.variants()}
    if True in answers and group.size == 1:
        raise ConfigError(
            "This mesh needs the devices of several processes. Pass distributed=True in each."
        )
    if len(answers) > 1:
        raise ConfigError(
            "Some meshes of this sweep fit in one process, and others need all. Train them apart."
        )
    return True in answers


def _check_same_settings(leaders: dict[str, Any], own: dict[str, Any]) -> None:
    names = sorted((leaders.keys() | own.keys()) - _UNSHARED)
    settings = [str(x) for k in names for x in differences((k,), leaders.get(k), own.get(k))]
    if changes := settings or comparison.changes(leaders, own):
        what = "settings" if settings else "code or data"
        raise ConfigError(f"The processes have different {what}:\n  " + "\n  ".join(changes))
