"""The source of a fine-tuned run, and which of its runs each new seed starts from."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import ConfigError, Policy, StorageError, checked
from jaxrl.core.files import PathLike
from jaxrl.core.policy import load_policy
from jaxrl.rl.transfer import Transfer
from jaxrl.storage import first_weights
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.first_weights import FirstWeights
from jaxrl.storage.paths import BEST_FOLDER, CONFIG_FILE, policy_path
from jaxrl.storage.progress import Run
from jaxrl.storage.result import SweepResult, read_result

_CHOOSING = "--init_runs={0}, or in Python jaxrl.InitFrom(source, runs=[{0}])"
_MOST_LISTED = 8


@dataclasses.dataclass(frozen=True)
class InitFrom:
    """The value of `init_from`, where its source alone does not say enough.

    Attributes:
      source: A run directory or a `Result`, whose learned weights are all taken. Or a policy file,
        a `Policy` or a run's folder `policies` or `best`, of which the policy's are.
      runs: The numbers of the source's runs to use, all of one configuration. Every new seed
        starts from the one with the same seed, or else from the only one.
      critic_warmup_steps: The steps for which the policy stays as it is while the critics learn.
        By default a tenth of the budget if the source has no critics, and otherwise none.
    """

    source: SweepResult | Policy | PathLike
    _: dataclasses.KW_ONLY
    runs: Sequence[int] | None = None
    critic_warmup_steps: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.source, SweepResult | Policy | str | os.PathLike) or (
            isinstance(self.source, str) and not self.source
        ):
            raise ConfigError(
                f"init_from={self.source!r:.100} must be a run directory, a Result, a policy file "
                "or a Policy."
            )
        runs = list(self.runs) if isinstance(self.runs, range) else self.runs
        runs = checked("init_runs", runs, tuple[int, ...] | None, minimum=0)
        if runs == ():
            raise ConfigError("init_runs must name at least one run.")
        steps = checked("critic_warmup_steps", self.critic_warmup_steps, int | None, minimum=0)
        vars(self).update(runs=runs and sorted(set(runs)), critic_warmup_steps=steps)

    @property
    def path(self) -> Path | None:
        """Where the source is, unless it is only in memory."""
        if isinstance(self.source, Policy):
            return None
        if isinstance(result := self.source, SweepResult):
            return result.workdir and result.workdir / (BEST_FOLDER if result.is_best else "")
        return Path(result).expanduser().resolve()

    @property
    def name(self) -> str:
        """For messages."""
        return str(self.path or ("the policy" if isinstance(self.source, Policy) else "the result"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
    """What one seed starts from. A lone policy has no `run` and no `steps`."""

    weights: FirstWeights
    run: int | None = None
    steps: int | None = None


def read_origins(
    request: InitFrom, seeds: Sequence[int], transfers: Sequence[Transfer]
) -> dict[int, Origin]:
    """By seed, with all that any of the new runs would take. It writes nothing."""
    source, only_policies = _opened(request)
    if isinstance(source, Policy):
        if request.runs:
            raise ConfigError(f"init_runs chooses among several runs, and {request.name} is one.")
        return dict.fromkeys(seeds, Origin(weights=FirstWeights(policy=source)))
    paired = _paired(request, source, seeds)
    runs = {run.run: run for run in paired.values()}
    weights = {number: FirstWeights(policy=source.policy(number)) for number in runs}
    if not only_policies:
        wanted = {name: x for transfer in transfers for name, x in transfer.learned.items()}
        learned = _in_checkpoints(source, runs, wanted) if source.workdir else source._learned
        for number, run in runs.items():
            if (own := learned.get(number)) is None:
                policies = source.workdir and policy_path(source.workdir, 0).parent
                raise StorageError(
                    f"Of run {number}, {request.name} has kept only the policy, and not its whole "
                    f"last state. Start from {policies or f'result.policy({number})'}."
                )
            arrays = {name: x for name, x in own.items() if name in wanted}
            weights[number] = weights[number].replace(arrays=arrays, options=_options(source, run))
    steps = {k: run.best_step if source.is_best else run.steps for k, run in runs.items()}
    return {
        seed: Origin(weights=weights[run.run], run=run.run, steps=steps[run.run])
        for seed, run in paired.items()
    }


def flattened(described: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Described options, by dotted name."""
    found: dict[str, Any] = {}
    for name, x in described.items():
        found |= flattened(x, f"{prefix}{name}.") if isinstance(x, dict) else {prefix + name: x}
    return found


def run_directory(path: Path) -> Path:
    """The run whose folder of policies this is, or else the path itself."""
    for name in (policy_path(path, 0).parent.name, BEST_FOLDER):
        path = path.parent if path.name == name and not (path / CONFIG_FILE).exists() else path
    return path


def _opened(request: InitFrom) -> tuple[SweepResult | Policy, bool]:
    """The source, and whether it offers only policies."""
    source, path = request.source, request.path
    if path is not None and not path.exists():
        raise StorageError(f"There is no {path} to start from.")
    if isinstance(source, SweepResult | Policy):
        return source, isinstance(source, Policy) or source.is_best
    assert path is not None
    if not path.is_dir():
        return load_policy(path), True
    result = read_result(folder := run_directory(path))
    return result.at_best() if path.is_relative_to(folder / BEST_FOLDER) else result, path != folder


def _paired(request: InitFrom, result: SweepResult, seeds: Sequence[int]) -> dict[int, Run]:
    name, count = request.name, len(result.runs)
    for number in (x for x in request.runs or () if x >= count):
        raise ConfigError(f"{name} has no run {number}: they go from 0 to {count - 1}.")
    runs = [result.runs[number] for number in request.runs or range(count)]
    configurations: dict[str, list[int]] = {}
    for run in runs:
        label = ", ".join(f"{option}={value}" for option, value in run.overrides.items())
        configurations.setdefault(label or "no changes", []).append(run.run)
    if len(configurations) > 1:
        lines = [f"\n  {label}: runs {_listed(own)}" for label, own in configurations.items()]
        raise ConfigError(
            f"{name} has {len(lines)} configurations to start from:{''.join(lines[:_MOST_LISTED])}"
            f"\nChoose one with {_CHOOSING.format(_listed(next(iter(configurations.values()))))}."
        )
    by_seed = dict.fromkeys(seeds, runs[0]) if len(runs) == 1 else {x.seed: x for x in runs}
    sound = [run.run for run in runs if run.status != "diverged" and run.steps]
    advice = "Train only the seeds that it has a policy for"
    if sound:
        advice += f", or start all from one run with {_CHOOSING.format(sound[0])}"
    among = f" among its runs {_listed(request.runs)}" if request.runs else ""
    for seed in seeds:
        if seed not in by_seed:
            raise ConfigError(
                f"Each seed starts from the source's run with the same seed, and {name} has no "
                f"seed {seed}{among}, only {_listed(list(by_seed))}. {advice}."
            )
        if (run := by_seed[seed]).run not in sound:
            fault = "diverged" if run.status == "diverged" else "has saved no training yet"
            raise ConfigError(f"Run {run.run} (seed {run.seed}) of {name} {fault}. {advice}.")
    return {seed: by_seed[seed] for seed in seeds}


def _in_checkpoints(
    result: SweepResult, runs: Mapping[int, Run], wanted: Mapping[str, Any]
) -> dict[int, dict[str, Any] | None]:
    """The arrays of those runs that have a whole checkpoint, and no older than their results."""
    assert result.workdir
    found: dict[int, dict[str, Any] | None] = {}
    for index, batch in enumerate(result.config["batches"]):
        checkpoints = Checkpoints.of_batch(result.workdir, index)
        if runs.keys().isdisjoint(batch["runs"]) or not (progress := checkpoints.latest_progress()):
            continue
        stacked = first_weights.read_checkpoint(checkpoints, progress, wanted)
        steps = {row["run"]: row["step"] for row in progress.rows}
        kept = checkpoints.restore_kept(progress.iteration).last if progress.stops else {}
        for place, run in enumerate(map(runs.get, batch["runs"])):
            if run and run.run in kept:
                found[run.run] = kept[run.run].learned
            elif run and run.run not in progress.failed_runs and _is_current(run, steps):
                # A run that is stepped from Python has no axis of runs.
                found[run.run] = {
                    name: np.array(x[place] if x.ndim > wanted[name].ndim else x)
                    for name, x in stacked.items()
                    if x.ndim <= wanted[name].ndim or place < len(x)
                }
    return found


def _is_current(run: Run, saved_steps: Mapping[int, int]) -> bool:
    return run.status == "unfinished" or saved_steps.get(run.run) == run.steps


def _options(result: SweepResult, run: Run) -> dict[str, Any]:
    """A swept name may leave out the prefix of a wrapped config."""
    options = flattened(result.config["algorithm"])
    for name, value in flattened(run.overrides).items():
        longer = (x for x in options if x.partition(".")[2] == name)
        options[name if name in options else next(longer, name)] = value
    return options


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers[: _MOST_LISTED**2])) + ",..." * (
        len(numbers) > _MOST_LISTED**2
    )
