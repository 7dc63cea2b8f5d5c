"""A run directory, held by one command at a time."""

import contextlib
import functools
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import filelock

from jaxrl.core import files
from jaxrl.core.errors import ConfigError, StorageError
from jaxrl.runner.plan import resuming
from jaxrl.storage import checksums, manifest
from jaxrl.storage.artifacts import Artifacts
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.paths import OUR_NAMES
from jaxrl.storage.progress import Progress, Row
from jaxrl.storage.result import (
    CONFIG_FILE,
    METRICS_FILE,
    SAMPLES_FILE,
    SUMMARY_FILE,
    Run,
    read_summary,
)

# A network disk remembers for a while that a file was missing.
_SECONDS_FOR_A_FILE_TO_SHOW = 60


class RunDirectory:
    """Checkpoints are the truth; the metrics and the summary can be rebuilt from them."""

    def __init__(self, path: Path) -> None:
        self.path, self.artifacts = path, Artifacts(path)

    @classmethod
    @contextlib.contextmanager
    def locked(cls, workdir: files.PathLike, process: int = 0) -> Iterator[Self]:
        """Creates the directory if need be. The lock dies with the process, however that ends."""
        if "://" in str(workdir) or not str(workdir):
            raise ConfigError(f"workdir={str(workdir)!r} must be a path on a mounted disk.")
        path = Path(workdir).expanduser().resolve()
        lock = filelock.FileLock(path / f".lock{process or ''}", blocking=False)
        with files.writing(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
                # The other processes of a killed command may outlive its first.
                for other in path.glob(".lock[0-9]*") if process == 0 else ():
                    with filelock.FileLock(other, blocking=False):
                        pass
            except filelock.Timeout:
                lock.release()
                raise StorageError(
                    f"Another process is training in {path}. Wait for it, or use another workdir."
                ) from None
        try:
            yield cls(path)
        finally:
            lock.release()

    def stored_config(self) -> dict[str, Any] | None:
        """What `config.json` holds, if there is one."""
        if not (self.path / CONFIG_FILE).exists():
            return None
        required = (*resuming.FIXED_SECTIONS, "seeds", "batches", "machines")
        return checksums.read(self.path / CONFIG_FILE, *required)

    def has_started(self) -> bool:
        """Whether any batch has saved anything. Until then the stored settings bind nobody."""
        if (stored := self.stored_config()) is None:
            return False
        self._drop_unstarted(stored)
        return bool(stored["batches"])

    def earlier_config(self, config: dict[str, Any]) -> dict[str, Any] | None:
        """The stored config, if any run has started. Refuses one that `config` does not continue.

        Its `batches` are those that have started, and `unstarted` the rest of a sweep under way.
        """
        if (stored := self.stored_config()) is None:
            if taken := next((x for name in OUR_NAMES for x in self.path.glob(name)), None):
                raise StorageError(
                    f"{self.path} has {taken.relative_to(self.path)} but no {CONFIG_FILE}, so "
                    "training would overwrite something unknown. Use another workdir."
                )
            return None
        planned = list(stored["batches"])
        keeps_seeds = config["seeds"][: len(stored["seeds"])] == stored["seeds"]
        self._drop_unstarted(stored)
        if not stored["batches"]:
            return None
        stored["unstarted"] = planned[len(stored["batches"]) :] if keeps_seeds else []
        changes = list(resuming.changed_settings(stored, config))
        if config["seeds"][: len(stored["seeds"])] != stored["seeds"]:
            was, now = (_abridged(seeds) for seeds in (stored["seeds"], config["seeds"]))
            changes.append(f"seeds: {was} -> {now} (seeds can only be added at the end)")
        if changes:
            raise ConfigError(
                f"{self.path} holds a run with other settings:\n  " + "\n  ".join(changes) + "\n"
                "Repeat the earlier settings to continue it, or use another workdir."
            )
        resuming.announce_moves(stored, config)
        return stored

    def check_shared(self, own: dict[str, Any], planned: dict[str, Any]) -> None:
        """Refuses a process whose settings or disk are not those of the first, which `planned`."""
        sections = sorted(own.keys() - {"machines"})
        if changes := [
            str(x)
            for name in sections
            for x in resuming.differences((name,), planned[name], own[name])
        ]:
            raise ConfigError("The processes have different settings:\n  " + "\n  ".join(changes))
        for _ in range(_SECONDS_FOR_A_FILE_TO_SHOW):
            with contextlib.suppress(StorageError):
                if planned.items() <= files.read_document(self.path / CONFIG_FILE).items():
                    return
            time.sleep(1)
        raise StorageError(
            f"{self.path} does not hold what the first process wrote. The workdir must be on a "
            "disk that all processes share."
        )

    def _drop_unstarted(self, stored: dict[str, Any]) -> None:
        """Batches that saved nothing bind nobody: their seeds and their split may still change."""
        batches, trained = stored["batches"], self.trained_runs()
        runs_per_seed = sum(len(batch["runs"]) for batch in batches) // len(stored["seeds"])
        while batches and not (
            self.checkpoints(len(batches) - 1).iterations() or trained & set(batches[-1]["runs"])
        ):
            batches.pop()
        last_run = max((batch["runs"][-1] for batch in batches), default=-1)
        del stored["seeds"][last_run // runs_per_seed + 1 :]

    def checkpoints(self, batch_index: int) -> Checkpoints:
        """The checkpoints of one batch."""
        return Checkpoints.of_batch(self.path, batch_index)

    def reported_runs(self) -> dict[int, Run]:
        """Those of the summary, or none if it is missing or damaged."""
        try:
            return {run.run: run for run in read_summary(self.path)[0]}
        except StorageError:
            return {}

    def trained_runs(self) -> set[int]:
        """The runs that have left results of any training."""
        try:
            runs, summary = read_summary(self.path)
        except StorageError:
            return self.artifacts.runs() | {run for run, iteration in self._logged if iteration}
        # Version 0.1.0 wrote policies ahead of the first checkpoint, so there they prove nothing.
        saved = self.artifacts.runs() if "manifest" in summary else set()
        return saved | {run.run for run in runs if run.steps}

    def contradicts(self, progress: Progress) -> bool:
        """Whether the log had other numbers for any of these rows when the command began."""
        return any(self._logged.get((x["run"], x["iteration"]), x) != x for x in progress.rows)

    @functools.cached_property
    def _logged(self) -> dict[tuple[int, int], Row]:
        try:
            rows = manifest.read_rows(self.path / METRICS_FILE, skip_damaged=True)
        except StorageError:
            return {}
        return {(row["run"], row["iteration"]): row for row in rows}

    def write_config(self, config: dict[str, Any]) -> None:
        """Replaces `config.json`."""
        checksums.write(self.path / CONFIG_FILE, config)

    def write_summary(self, runs: Sequence[Run], **sections: Any) -> None:
        """Replaces `summary.json`."""
        checksums.write(self.path / SUMMARY_FILE, {"runs": list(map(vars, runs)), **sections})

    def write_metrics(self, rows: Sequence[Row]) -> None:
        """Replaces `metrics.jsonl`."""
        files.write_atomically(self.path / METRICS_FILE, _as_lines(rows))

    def append_metrics(self, rows: Sequence[Row]) -> None:
        """Adds to `metrics.jsonl`."""
        files.append(self.path / METRICS_FILE, _as_lines(rows))

    def write_samples(self, rows: Sequence[Row]) -> None:
        """Replaces `samples.jsonl`, which only a run that has samples gets."""
        if rows or (self.path / SAMPLES_FILE).exists():
            files.write_atomically(self.path / SAMPLES_FILE, _as_lines(rows))

    def append_samples(self, rows: Sequence[Row]) -> None:
        """Adds to `samples.jsonl`."""
        files.append(self.path / SAMPLES_FILE, _as_lines(rows))


def _as_lines(rows: Sequence[Row]) -> bytes:
    return "".join(f"{json.dumps(row, allow_nan=False)}\n" for row in rows).encode()


def _abridged(seeds: list[int]) -> str:
    return str(seeds) if len(seeds) <= 8 else f"[{seeds[0]}, {seeds[1]}, ..., {seeds[-1]}]"
