"""From the arguments of `train` to a `Plan`."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrl.core import Algorithm, ConfigError, warning_log
from jaxrl.core.behaviour import comparison, edits, fingerprints
from jaxrl.core.differences import differences
from jaxrl.core.files import PathLike
from jaxrl.core.problem import Problem
from jaxrl.runner.plan import resuming
from jaxrl.runner.plan.budget import Budget
from jaxrl.runner.plan.description import describe_sweep
from jaxrl.runner.plan.sweep import Sweep
from jaxrl.runner.process_group import ProcessGroup
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.history import History


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """Runs that have passed every check but that of memory."""

    sweep: Sweep
    budget: Budget
    config: dict[str, Any]
    """What `config.json` will hold, but for the batches."""
    history: History | None
    """What the locked directory holds, if there is one."""


@contextlib.contextmanager
def planning(
    algorithm: Algorithm,
    problem: Problem,
    seeds: Iterable[int],
    grid: Mapping[str, Iterable[Any]] | None,
    budget: Budget,
    workdir: PathLike | None,
    assume_unchanged: bool,
    group: ProcessGroup,
) -> Iterator[Plan]:
    """The plan holds within the block, as does the lock on its directory."""
    # A bad argument must not create the directory, so this first look is without the lock.
    stored = History(RunDirectory(Path(workdir).expanduser())).config if workdir else None
    with contextlib.ExitStack() as scope:
        scope.enter_context(algorithm.following(stored.get("sources", []) if stored else []))
        sweep, config = _checked_sweep(algorithm, problem, seeds, grid or {}, budget, stored)
        scope.enter_context(fingerprints.using(problem))
        history = None
        if workdir is not None and group.is_leader:
            history = History(scope.enter_context(RunDirectory.locked(workdir)))
            config = resuming.continued(history, config, assume_unchanged)
        agreed = group.broadcast("config", config)
        if workdir is not None and not group.is_leader:  # The leader has found these locks free.
            _check_same_settings(agreed, config)
            history = History(scope.enter_context(RunDirectory.locked(workdir, group.index)))
        yield Plan(sweep=sweep, budget=budget, config=agreed, history=history)


def _checked_sweep(
    algorithm: Algorithm,
    problem: Problem,
    seeds: Iterable[int],
    grid: Mapping[str, Iterable[Any]],
    budget: Budget,
    stored: dict[str, Any] | None,
) -> tuple[Sweep, dict[str, Any]]:
    """The runs, with their schedules fitted, and their config."""
    edited, algorithm = edits.count(), resuming.as_recorded(algorithm, stored)
    sweep = Sweep.create(algorithm, problem, seeds, grid)
    for spec in sweep.variants():
        spec.algorithm.check(spec.problem.problem)
    first = sweep.specs[0].problem.problem
    sweep = sweep.fitted(schedule := resuming.budget_of_schedules(algorithm, first, budget, stored))
    config = describe_sweep(algorithm, problem, sweep, budget, schedule)
    for spec in sweep.variants():
        iterations = budget.total_iterations(spec.algorithm.steps_on(spec.problem.problem))
        if warning := spec.algorithm.budget_warning(iterations):
            warning_log.show(warning)
    return sweep if edits.count() == edited else sweep.refreshed(), config


def _check_same_settings(leaders: dict[str, Any], own: dict[str, Any]) -> None:
    # Code may hold values that are the process's own and have no effect, such as its rank.
    sections = sorted(own.keys() - {"machines", comparison.SECTION})
    settings = [str(x) for name in sections for x in differences((name,), leaders[name], own[name])]
    if changes := settings or comparison.changes(leaders, own):
        what = "settings" if settings else "code or data"
        raise ConfigError(f"The processes have different {what}:\n  " + "\n  ".join(changes))
