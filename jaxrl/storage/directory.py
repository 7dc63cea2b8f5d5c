"""A run directory, held by one command at a time."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import filelock

from jaxrl.core import ConfigError, StorageError, files
from jaxrl.storage import checksums
from jaxrl.storage.artifacts import Artifacts
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.paths import CONFIG_FILE, METRICS_FILE, SAMPLES_FILE, SUMMARY_FILE
from jaxrl.storage.progress import Row, Run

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
        required = ("algorithm", "env", "sweep", "seeds", "batches", "machines")
        return checksums.read(self.path / CONFIG_FILE, *required)

    def wait_for_config(self, config: dict[str, Any]) -> None:
        """Refuses a directory in which the config that another process wrote does not show."""
        for _ in range(_SECONDS_FOR_A_FILE_TO_SHOW):
            with contextlib.suppress(StorageError):
                if config.items() <= files.read_document(self.path / CONFIG_FILE).items():
                    return
            time.sleep(1)
        raise StorageError(
            f"{self.path} does not hold what the first process wrote. The workdir must be on a "
            "disk that all processes share."
        )

    def checkpoints(self, batch_index: int) -> Checkpoints:
        """The checkpoints of one batch."""
        return Checkpoints.of_batch(self.path, batch_index)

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
