"""A copy of the metrics for TensorBoard."""

import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl.core import ConfigError, files
from jaxrl.storage.dashboard import Dashboard, metrics_of
from jaxrl.storage.manifest import by_run
from jaxrl.storage.progress import Row

_FILE = "events.out.tfevents.jaxrl"


class TensorBoardLog(Dashboard):
    """One event file for each run, under `directory/run_<n>`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @staticmethod
    def check_installed() -> None:
        """Raises `ConfigError` without tensorboardX."""
        if importlib.util.find_spec("tensorboardX") is None:
            raise ConfigError("TensorBoard logs need tensorboardX: pip install tensorboardX.")

    def is_in_use(self) -> bool:
        """Whether an earlier command began this copy, which would otherwise fall behind."""
        return any(self._files()) and importlib.util.find_spec("tensorboardX") is not None

    def write_metrics(self, rows: Sequence[Row]) -> None:
        """Replaces the log, so that a resumed run shows no step twice. Others' files stay."""
        by_file = {self._path(run): own for run, own in by_run(rows).items()}
        for path, own in by_file.items():
            files.write_atomically(path, _as_events(own))
        for path in set(self._files()).difference(by_file):
            with files.writing(path):
                path.unlink()

    def append_metrics(self, rows: Sequence[Row]) -> None:
        for run, own in by_run(rows).items():
            with files.writing(path := self._path(run)):
                path.parent.mkdir(parents=True, exist_ok=True)
            files.append(path, _as_events(own))

    def _path(self, run: int) -> Path:
        return self._directory / f"run_{run}" / _FILE

    def _files(self) -> Iterator[Path]:
        return self._directory.glob(f"run_*/{_FILE}")


def _as_events(rows: Sequence[Row]) -> bytes:
    # The record format without `SummaryWriter`, which keeps a thread and a file open per run.
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    content = bytearray()
    for row in rows:
        event = Event(step=row["step"])
        for name, value in metrics_of(row).items():
            event.summary.value.add(tag=name, simple_value=value)
        payload = event.SerializeToString()
        for part in (len(payload).to_bytes(8, "little"), payload):
            content += part + masked_crc32c(part).to_bytes(4, "little")
    return bytes(content)
