"""What a sweep shows while it runs. It goes to standard error."""

import contextlib
import statistics
import sys
from collections.abc import Sequence
from typing import Any

from tqdm.auto import tqdm

from jaxrl.storage.progress import Row


class Console:
    """A progress bar on a terminal or in a notebook, and a line per evaluation in a log file."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar: Any = None

    def announce(self, message: str) -> None:
        """Prints a line. Training goes on if it cannot, as when a log file's disk is full."""
        if self._enabled:
            with contextlib.suppress(OSError):
                tqdm.write(message, file=sys.stderr)

    def start(self, done: int, total: int) -> None:
        """Shows the bar, which counts the steps of all runs."""
        if self._enabled:
            self._bar = tqdm(initial=done, total=total, unit="step", unit_scale=True, disable=None)

    def advance(self, steps: int) -> None:
        """Moves the bar."""
        if self._bar is not None:
            self._bar.update(steps)

    def show(self, rows: Sequence[Row], metric: str, diverged: int) -> None:
        """Shows the mean of a metric over the rows of one logging point."""
        scores = [row[metric] for row in rows if row.get(metric) is not None]
        if self._bar is None or not scores:
            return
        first, last = rows[0]["run"], rows[-1]["run"]
        runs = f"run {first}" if first == last else f"runs {first}-{last}"
        text = f"{runs}: {metric} {statistics.fmean(scores):.5g}"
        text += f", without {diverged} that diverged" * bool(diverged)
        if self._bar.disable:
            self.announce(f"step {rows[0]['step']:,}, {text}")
        else:
            self._bar.set_postfix_str(text)

    def close(self) -> None:
        """Ends the bar."""
        if self._bar is not None:
            self._bar.close()
