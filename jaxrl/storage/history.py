"""What earlier commands have left in a run directory."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxrl.core import StorageError
from jaxrl.storage import manifest, removal
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.paths import CONFIG_FILE, METRICS_FILE, OUR_NAMES
from jaxrl.storage.progress import BatchRecord, Progress, Row
from jaxrl.storage.result import read_summary


class History:
    """As a command finds it, before it writes anything.

    Batches that have saved nothing bind nobody: their runs and their split may still change.

    Attributes:
      config: The stored one, if any batch has started.
      batches: Those of the stored config.
      started: The batches up to the last that has saved anything.
      reported: The runs of the summary, or none if it is missing or damaged.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory, stored = directory, directory.stored_config()
        try:
            runs, summary = read_summary(directory.path)
        except StorageError:
            runs, self._trained = [], directory.artifacts.runs()
            self._trained |= {run for run, iteration in self._logged if iteration}
        else:
            # Without a manifest, a policy may have been written ahead of the first checkpoint.
            self._trained = directory.artifacts.runs() if "manifest" in summary else set()
            self._trained |= {run.run for run in runs if run.steps}
        self.reported = {run.run: run for run in runs}
        self.batches: list[BatchRecord] = stored["batches"] if stored else []
        self.started = list(self.batches)
        while self.started and not self._has_started(len(self.started) - 1):
            self.started.pop()
        self.config: dict[str, Any] | None = stored if self.started else None

    @property
    def started_runs(self) -> int:
        """How many runs there are up to the last in `started`. They must keep their numbers."""
        return max((max(batch["runs"]) + 1 for batch in self.started), default=0)

    def check_no_foreign_files(self) -> None:
        """Refuses a directory without a config in which something has one of our names."""
        path = self.directory.path
        if removal.was_interrupted(path):
            raise StorageError(
                f"A command was stopped while it removed the run in {path}. To finish that and "
                "start again, give --overwrite, or overwrite=True."
            )
        taken = next((x for name in OUR_NAMES for x in path.glob(name)), None)
        if taken and not (path / CONFIG_FILE).exists():
            raise StorageError(
                f"{path} has {taken.relative_to(path)} but no {CONFIG_FILE}, so "
                "training would overwrite something unknown. Use another workdir."
            )

    def progress(self, batch_index: int, seeds: Mapping[int, int]) -> Progress:
        """That of the newest whole checkpoint of a batch, given the seed of each of its runs."""
        checkpoints = self.directory.checkpoints(batch_index)
        progress = checkpoints.latest_progress(self.contradicts)
        if progress and {(row["run"], row["seed"]) for row in progress.rows} != seeds.items():
            raise StorageError(f"{checkpoints.directory} holds the checkpoints of other runs.")
        if progress is None and self._trained & seeds.keys():
            raise StorageError(
                f"{checkpoints.directory} has no whole checkpoint, so this run cannot continue, "
                "and starting again would overwrite its results. Use another workdir."
            )
        return progress or Progress()

    def contradicts(self, progress: Progress) -> bool:
        """Whether the log has other numbers for any of these rows."""
        return any(self._logged.get((x["run"], x["iteration"]), x) != x for x in progress.rows)

    def lacks_artifacts(self, finished: Progress) -> bool:
        """Whether any file of a finished batch is missing, or is not that of its checkpoint."""
        artifacts = self.directory.artifacts
        return (
            artifacts.lacks_files(finished)
            or any(self.lacks_model(finished, int(run)) for run in finished.policy_checksums)
            or any(artifacts.lacks_best_model(finished, int(run)) for run in finished.best)
        )

    def lacks_model(self, finished: Progress, run: int) -> bool:
        """The same for the model of one of its runs."""
        was_finished = run in self.reported and self.reported[run].status == "ok"
        return self.directory.artifacts.lacks_model(finished, run, was_finished)

    def _has_started(self, index: int) -> bool:
        saved = self.directory.checkpoints(index).iterations()
        return bool(saved or self._trained.intersection(self.batches[index]["runs"]))

    @functools.cached_property
    def _logged(self) -> dict[tuple[int, int], Row]:
        try:
            rows = manifest.read_rows(self.directory.path / METRICS_FILE, skip_damaged=True)
        except StorageError:
            return {}
        return {(row["run"], row["iteration"]): row for row in rows}
