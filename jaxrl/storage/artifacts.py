"""What a run leaves for use: its policy, its snapshots and its exported model."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxrl.core import Policy, Record, StorageError, archive, files
from jaxrl.storage.outcomes import Outcome, Outcomes, Snapshots
from jaxrl.storage.paths import (
    BEST_FOLDER,
    DIVERGED_FOLDER,
    model_path,
    policy_path,
    snapshots_path,
)
from jaxrl.storage.progress import Progress

_ORIGIN_FILE = "jaxrl_run.json"
_PATHS = (snapshots_path, model_path, policy_path)
_FILES = {"policy": policy_path, "snapshots": snapshots_path}


class Artifacts:
    """None is replaced before its successor and the checkpoint that can rebuild it are whole."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir

    def runs(self) -> set[int]:
        """Those that have any."""
        folders = (path_of(self._workdir, 0).parent for path_of in _PATHS)
        names = (path.name for folder in folders for path in folder.glob("run_*"))
        return {int(x[1]) for name in names if (x := re.fullmatch(r"run_(\d+)(\.npz)?", name))}

    @contextlib.contextmanager
    def replacing(self, progress: Progress, outcomes: Outcomes) -> Iterator[None]:
        """Writes files and notes them in `progress`. They get their names after the block."""
        staged: dict[Path, Path] = {}

        def stage(path: Path) -> Path:
            return staged.setdefault(path, path.with_name(f"{path.name}.next"))

        def write(folder: Path, run: int, outcome: Outcome) -> dict[str, int | None]:
            records: dict[str, Record] = {"policy": outcome.policy}
            if outcome.snapshots is not None:
                records["snapshots"] = Snapshots(arrays=outcome.snapshots)
            paths = {kind: stage(_FILES[kind](folder, run)) for kind in records}
            for kind, record in records.items():
                archive.save(paths[kind], record)
            return {kind: files.checksum(path) for kind, path in paths.items()}

        try:
            last = {str(run): write(self._workdir, run, x) for run, x in outcomes.last.items()}
            progress.policy_checksums, progress.snapshot_checksums = (
                {run: x[kind] for run, x in last.items() if kind in x} for kind in _FILES
            )
            progress.best_checksums = {
                str(run): write(self._workdir / BEST_FOLDER, run, outcome)
                for run, outcome in outcomes.best.items()
            }
            kept = (*outcomes.last.values(), *outcomes.best.values())
            progress.has_models = any(_has_model(x.policy) for x in kept)
            yield
            for path, new in staged.items():
                with files.writing(path):
                    new.replace(path)
        finally:
            for new in staged.values():
                with contextlib.suppress(OSError):
                    new.unlink()

    def lacks_files(self, progress: Progress) -> bool:
        """Whether a policy or a file of snapshots is missing, or is not that of the checkpoint."""
        kinds = {
            policy_path: progress.policy_checksums,
            snapshots_path: progress.snapshot_checksums,
        }
        recorded = {
            path_of(self._workdir, int(run)): checksum
            for path_of, checksums in kinds.items()
            for run, checksum in checksums.items()
        } | {
            _FILES[kind](self._workdir / BEST_FOLDER, int(run)): checksum
            for run, checksums in progress.best_checksums.items()
            for kind, checksum in checksums.items()
        }
        return any(files.checksum(path) != checksum for path, checksum in recorded.items())

    def lacks_model(self, progress: Progress, run: int, was_finished: bool) -> bool:
        """Whether a finished run's model is missing, or is that of a shorter budget.

        A model that notes no origin is the last one if the summary said `was_finished`.
        """
        folder = model_path(self._workdir, run)
        if (iteration := _iteration_of(folder)) is None:
            return progress.has_models or (folder.exists() and not was_finished)
        return iteration != progress.iteration_of(run)

    def lacks_best_model(self, progress: Progress, run: int) -> bool:
        """Whether that of a run's best policy is missing, or is that of an earlier best."""
        iteration = _iteration_of(model_path(self._workdir / BEST_FOLDER, run))
        return progress.has_models and iteration != progress.best[str(run)]["iteration"]

    def export_model(
        self, run: int, policy: Policy, origin: dict[str, int], *, best: bool = False
    ) -> None:
        """The model that is there stays until the new one takes its place."""
        if not _has_model(policy):
            return
        folder = model_path(self._workdir / BEST_FOLDER if best else self._workdir, run)
        scratch = folder.with_name(folder.name + files.PARTIAL_SUFFIX)
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            policy._export(new := scratch / folder.name)
            files.write_document(new / _ORIGIN_FILE, origin)
            files.replace_folder(new, folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def set_aside(self, runs: set[int]) -> None:
        """What runs left before they diverged is no result, but nothing could make it again."""
        for path_of, run in ((x, run) for run in runs for x in _PATHS):
            if (path := path_of(self._workdir, run)).exists():
                aside = path_of(self._workdir / DIVERGED_FOLDER, run)
                with files.writing(aside):
                    aside.parent.mkdir(parents=True, exist_ok=True)
                    (files.replace_folder if path.is_dir() else Path.replace)(path, aside)


def _iteration_of(model: Path) -> int | None:
    try:
        return int(files.read_document(model / _ORIGIN_FILE, "iteration")["iteration"])
    except StorageError:
        return None


def _has_model(policy: Policy) -> bool:
    return type(policy)._export is not Policy._export
