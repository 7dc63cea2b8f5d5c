"""The interface of a copy of the metrics that another tool shows."""

import abc
from collections.abc import Sequence

from jaxrl.storage.progress import ROW_LABELS, Row, Run


class Dashboard(abc.ABC):
    """One thread uses it at a time. Nothing is ever read back from it."""

    @abc.abstractmethod
    def write_metrics(self, rows: Sequence[Row]) -> None:
        """Brings the copy up to date with all the rows of the sweep, and shows none twice."""

    @abc.abstractmethod
    def append_metrics(self, rows: Sequence[Row]) -> None:
        """Adds rows."""

    def note_runs(self, runs: Sequence[Run]) -> None:
        """Takes note of how the runs stand as of their last checkpoints."""
        return

    def close(self) -> None:
        """Ends this command's use of it, however training ended."""
        return


def metrics_of(row: Row) -> dict[str, float]:
    """The numbers of a row that can be drawn."""
    return {name: x for name, x in row.items() if name not in ROW_LABELS and x is not None}
