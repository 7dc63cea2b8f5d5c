"""The outcome of a sweep, in memory or read back from its directory."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxrl.core import ConfigError, Policy, StorageError, archive, files, unknown_name
from jaxrl.core.files import PathLike
from jaxrl.core.policy import load_policy
from jaxrl.core.problem import as_stored
from jaxrl.storage import checksums, manifest, migrations, numbering
from jaxrl.storage.outcomes import Outcome, Outcomes
from jaxrl.storage.paths import (
    BEST_FOLDER,
    CONFIG_FILE,
    METRICS_FILE,
    SAMPLES_FILE,
    SUMMARY_FILE,
    policy_path,
    snapshots_path,
)
from jaxrl.storage.progress import ROW_LABELS, Row, Run

# A command that starts replaces the files one after another, so for a moment they may disagree.
_PAUSES_BEFORE_READING_AGAIN = (0.05, 0.2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepResult:
    """The runs of a sweep. `config`, `metrics` and `timing` are as in the run's files.

    `config` also has the entries that the file of an older run lacks.
    """

    runs: list[Run]
    config: dict[str, Any] = dataclasses.field(repr=False)
    metrics: list[Row] = dataclasses.field(repr=False)
    timing: dict[str, float | None]
    workdir: Path | None
    samples: list[Row] = dataclasses.field(default_factory=list, repr=False)
    """Some of a language model's completions at each evaluation."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    """Those that concern the whole sweep, such as those of its task. Each run has its own."""
    is_best: bool = False
    """Whether `at_best` made it, so that its final scores and policies are the best ones."""
    _outcomes: Outcomes = dataclasses.field(default_factory=Outcomes, repr=False, compare=False)
    _learned: Mapping[int, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    _manifest: manifest.Manifest = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )

    def policy(self, run: int = 0, *, best: bool = False) -> Policy:
        """The last policy of a run, or the best one that `keep_best` kept."""
        if best:
            return self.at_best().policy(run)
        found = self._find(run)
        if found.status == "diverged":
            raise ConfigError(f"Run {run} has no policy. It diverged: {found.error}")
        if self.is_best and found.best_step is None:
            raise ConfigError(f"Run {run} has no best policy, since it has saved no score.")
        if self.workdir is None:
            if run not in self._in_memory():
                raise ConfigError(f"Run {run} has no policy, since it has not started.")
            policy: Policy = jax.device_put(self._in_memory()[run].policy)
            return policy
        return load_policy(self._verified(policy_path, self.workdir, found, "policy"))

    def at_best(self) -> Self:
        """This result with each run's best policy, and its scores, in the place of the last.

        A run that diverged after its best policy counts as stopped.
        """
        if not self.config.get("keep_best"):
            raise ConfigError(
                f"{self.workdir or 'This sweep'} has no best policies. It was trained without "
                "keep_best."
            )
        return dataclasses.replace(self, runs=list(map(_at_best, self.runs)), is_best=True)

    def curve(self, metric: str = "eval/return", run: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which a run logged a metric, and its values there."""
        self._check_logged(metric)
        run = self._find(run).run
        rows = [row for row in self.metrics if row["run"] == run and metric in row]
        return np.array([row["step"] for row in rows]), np.array([r[metric] for r in rows], float)

    def snapshot(self, name: str, run: int = 0) -> np.ndarray:
        """An array from the evaluation of a run's last policy, such as `eval/population`."""
        found = self._find(run)
        if found.status == "diverged":
            raise ConfigError(f"Run {run} has no snapshot. It diverged: {found.error}")
        if self.workdir:
            path = self._verified(snapshots_path, self.workdir, found, "snapshots")
            arrays = getattr(archive.load(path), "arrays", {}) if path.exists() else {}
        else:
            arrays = getattr(self._in_memory().get(run), "snapshots", None) or {}
        if name not in arrays:
            raise unknown_name("snapshot", name, arrays)
        return np.asarray(arrays[name])

    def _in_memory(self) -> dict[int, Outcome]:
        return self._outcomes.best if self.is_best else self._outcomes.last

    def _verified(
        self, path_of: Callable[[Path, int], Path], workdir: Path, run: Run, kind: str
    ) -> Path:
        """The file of a finished run must be the one that its scores belong to."""
        path = path_of(workdir / BEST_FOLDER if self.is_best else workdir, run.run)
        entry = self._manifest.get(str(run.run), {})
        recorded = (entry.get("best", {}) if self.is_best else entry).get(kind)
        if run.status != "unfinished" and recorded is not None and files.checksum(path) != recorded:
            if not path.exists():
                raise StorageError(f"{path} is missing. {manifest.REMEDY}")
            raise StorageError(
                f"{path} is not what run {run.run} left after {run.steps:,} steps. If the run has "
                f"been extended, load its result again. If not, the file is damaged. "
                f"{manifest.REMEDY}"
            )
        return path

    def _check_logged(self, metric: str) -> None:
        known = {name for row in self.metrics for name in row}.difference(ROW_LABELS)
        if metric not in known:
            raise unknown_name("metric", metric, sorted(known))

    def _find(self, run: int) -> Run:
        if run not in range(len(self.runs)):
            raise ConfigError(f"There is no run {run!r}: they go from 0 to {len(self.runs) - 1}.")
        return self.runs[run]


def _at_best(run: Run) -> Run:
    if run.status == "diverged" and run.best_step is not None:
        warning = f"It diverged at step {run.steps:,}, after its best policy: {run.error}"
        run = dataclasses.replace(run, status="stopped", warnings=[*run.warnings, warning])
    has_ended = run.status not in ("diverged", "unfinished")
    return dataclasses.replace(run, final=run.best if has_ended else {})


def read_result(workdir: PathLike) -> SweepResult:
    """Reads a run directory, which may be unfinished or in use."""
    workdir = Path(workdir).expanduser().resolve()
    if not (workdir / CONFIG_FILE).is_file():
        reason = f"it has no {CONFIG_FILE}" if workdir.exists() else "it does not exist"
        raise StorageError(f"{workdir} is not a run directory: {reason}.")
    for pause in _PAUSES_BEFORE_READING_AGAIN:
        try:
            return _read_result(workdir)
        except StorageError:
            time.sleep(pause)
    return _read_result(workdir)


def read_summary(workdir: Path) -> tuple[list[Run], dict[str, Any]]:
    """The runs in `summary.json`, and all of it."""
    summary = checksums.read(workdir / SUMMARY_FILE, "runs", "timing")
    known = {field.name for field in dataclasses.fields(Run)}
    try:
        runs = [Run(**{name: run[name] for name in known & run.keys()}) for run in summary["runs"]]
    except (TypeError, AttributeError) as error:
        raise StorageError(f"{workdir / SUMMARY_FILE} is damaged: {error}.") from error
    return runs, summary


def _read_result(workdir: Path) -> SweepResult:
    """The summary is read before the logs, which are never behind it."""
    config = checksums.read(workdir / CONFIG_FILE, "algorithm", "env", "seeds", "sweep")
    runs, summary = read_summary(workdir)
    _check_same_sweep(workdir, config, runs)
    batches = config.get("batches", [])
    recorded = summary.get("manifest") or manifest.of_checkpoints(workdir, batches, runs)
    has_samples = (workdir / SAMPLES_FILE).exists()
    logs = {
        "metrics": manifest.read_rows(workdir / METRICS_FILE),
        "samples": manifest.read_rows(workdir / SAMPLES_FILE) if has_samples else [],
    }
    manifest.check_logs(workdir, logs, runs, recorded)
    manifest.check_batches(workdir, logs["metrics"], runs, batches)
    return SweepResult(
        runs=[
            dataclasses.replace(x, overrides=migrations.completed(as_stored(x.overrides)))
            for x in runs
        ],
        config=migrations.upgraded(config),
        metrics=logs["metrics"],
        samples=logs["samples"],
        timing=summary["timing"],
        workdir=workdir,
        warnings=summary.get("warnings", []),
        _manifest=recorded,
    )


def _check_same_sweep(workdir: Path, config: dict[str, Any], runs: list[Run]) -> None:
    """A command that adds seeds writes one file before the other, so only shared runs count."""
    planned = enumerate(seed for seed, _ in numbering.runs(config))
    if any((run.run, run.seed) != one for run, one in zip(runs, planned, strict=False)):
        raise StorageError(
            f"{workdir / SUMMARY_FILE} does not list the runs that {CONFIG_FILE} does. "
            f"{manifest.REMEDY}"
        )
