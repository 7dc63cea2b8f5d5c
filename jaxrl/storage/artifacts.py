"""What a run leaves for use: its policy, its snapshots and its exported model."""

import contextlib
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrl.core import Policy, StorageError, archive, files
from jaxrl.storage.paths import DIVERGED_FOLDER, model_path, policy_path, snapshots_path
from jaxrl.storage.progress import Progress
from jaxrl.storage.result import Snapshots

_ORIGIN_FILE = "jaxrl_run.json"
_PATHS = (snapshots_path, model_path, policy_path)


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
    def replacing(
        self, progress: Progress, policies: Mapping[int, Policy], snapshots: Mapping[int, Any]
    ) -> Iterator[None]:
        """Writes files and notes them in `progress`. They get their names after the block."""
        staged: dict[Path, Path] = {}

        def stage(path: Path) -> Path:
            return staged.setdefault(path, path.with_name(f"{path.name}.next"))

        try:
            progress.snapshot_checksums, progress.policy_checksums = {}, {}
            for run, arrays in snapshots.items():
                path = stage(snapshots_path(self._workdir, run))
                archive.save(path, Snapshots(arrays=arrays))
                progress.snapshot_checksums[str(run)] = files.checksum(path)
            for run, policy in policies.items():
                policy.save(path := stage(policy_path(self._workdir, run)))
                progress.policy_checksums[str(run)] = files.checksum(path)
            progress.has_models = any(map(_has_model, policies.values()))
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
        return any(
            files.checksum(path_of(self._workdir, int(run))) != checksum
            for path_of, checksums in kinds.items()
            for run, checksum in checksums.items()
        )

    def lacks_model(self, progress: Progress, run: int, was_finished: bool) -> bool:
        """Whether a finished run's model is missing, or is that of a shorter budget.

        A model that notes no origin is the last one if the summary said `was_finished`.
        """
        folder = model_path(self._workdir, run)
        try:
            origin = files.read_document(folder / _ORIGIN_FILE, "iteration")
        except StorageError:
            return progress.has_models or (folder.exists() and not was_finished)
        return bool(origin["iteration"] != progress.iteration)

    def export_model(self, run: int, policy: Policy, origin: dict[str, int]) -> None:
        """The model that is there stays until the new one takes its place."""
        if not _has_model(policy):
            return
        folder = model_path(self._workdir, run)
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


def _has_model(policy: Policy) -> bool:
    return type(policy)._export is not Policy._export
