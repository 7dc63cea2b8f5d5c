"""A copy of the metrics for TensorBoard."""

import importlib.util
import shutil
from collections.abc import Sequence
from pathlib import Path

from jaxrl import files
from jaxrl.errors import ConfigError
from jaxrl.runner.progress import ROW_LABELS, Row


class TensorBoardLog:
    """One event file for each run, under `directory/run_<n>`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @staticmethod
    def check_installed() -> None:
        """Raises `ConfigError` without tensorboardX."""
        if importlib.util.find_spec("tensorboardX") is None:
            raise ConfigError("TensorBoard logs need tensorboardX: pip install tensorboardX.")

    def write_metrics(self, rows: Sequence[Row]) -> None:
        """Replaces the log, so that a resumed run shows no step twice."""
        shutil.rmtree(self._directory, ignore_errors=True)
        self.append_metrics(rows)

    def append_metrics(self, rows: Sequence[Row]) -> None:
        """Adds rows."""
        # The record format without `SummaryWriter`, which keeps a thread and a file open per run.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        for row in rows:
            event = Event(step=row["step"])
            for name, value in row.items():
                if name not in ROW_LABELS and value is not None:
                    event.summary.value.add(tag=name, simple_value=value)
            payload = event.SerializeToString()
            path = self._directory / f"run_{row['run']}" / "events.out.tfevents.jaxrl"
            with files.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    for part in (len(payload).to_bytes(8, "little"), payload):
                        file.write(part + masked_crc32c(part).to_bytes(4, "little"))
