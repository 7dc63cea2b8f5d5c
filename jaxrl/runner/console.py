"""What a sweep shows while it runs. It goes to standard error."""

import collections
import contextlib
import statistics
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tqdm.auto import tqdm

from jaxrl.runner.plan.sweep import RunSpec
from jaxrl.storage.progress import Row

# Without tqdm's own estimate, which would count the time spent compiling.
_BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps in {elapsed}{postfix}"


class Console:
    """A progress bar on a terminal or in a notebook, and a line per evaluation in a log file."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._lock = enabled, threading.Lock()
        self._bar: Any = None
        self._done = self._total = 0
        self._score = ""
        self._seconds_left: Callable[[], float | None] = lambda: None

    def announce(self, message: str) -> None:
        """Prints a line. Training goes on if it cannot, as when a log file's disk is full."""
        if self._enabled:
            with contextlib.suppress(OSError):
                tqdm.write(message, file=sys.stderr)

    def start(self, done: int, total: int, seconds_left: Callable[[], float | None]) -> None:
        """Shows the bar, which counts the steps of all runs."""
        self._done, self._total, self._seconds_left = done, total, seconds_left
        if self._enabled:
            self._bar = tqdm(
                initial=done, total=total, unit_scale=True, bar_format=_BAR, disable=None
            )

    def advance(self, steps: int, *, dropped: int = 0) -> None:
        """Moves the bar. A batch that ends early drops the steps that it had left."""
        with self._lock:
            self._done, self._total = self._done + steps, self._total - dropped
            if self._bar is not None and not self._bar.disable:
                self._bar.total = self._total
                self._bar.set_postfix_str(_joined(self._time_left(), self._score), refresh=False)
                self._bar.update(steps)

    def show(
        self,
        rows: Sequence[Row],
        specs: Sequence[RunSpec],
        metric: str,
        diverged: Collection[int],
        beside: str | None = None,
    ) -> None:
        """Shows a metric at one logging point of a batch: each configuration's mean over seeds.

        A bar has room for one configuration, and shows the best. `beside` is a second metric.
        """
        if self._bar is None:
            return
        scores = {row["run"]: row[metric] for row in rows if row.get(metric) is not None}
        others: Any = {row["run"]: row.get(beside) for row in rows} if beside else {}
        configurations = collections.defaultdict(list)
        for spec in specs:
            configurations[_joined(*(f"{k}={x}" for k, x in spec.overrides.items()))].append(spec)
        lines = []
        for swept, own in configurations.items():
            if scored := [spec for spec in own if spec.run in scores]:
                mean = statistics.fmean(scores[spec.run] for spec in scored)
                lost = sum(spec.run in diverged for spec in own)
                runs = _joined(swept, _seeds(scored), f"without {lost} that diverged" * bool(lost))
                text, second = f"{metric} {mean:.5g}", [others.get(spec.run) for spec in scored]
                if None not in second:
                    text += f", {beside} {statistics.fmean(second):.3g}"
                lines.append((mean, f"{text} ({runs})"))
        if self._bar.disable:
            status = _joined(f"{100 * self._done // max(self._total, 1)}% done", self._time_left())
            for _, text in lines:
                self.announce(f"step {rows[0]['step']:,}: {text}; {status}")
        elif lines:
            best = (min if specs[0].algorithm.minimizes_score else max)(lines)[1]
            self._score = _joined(best, f"best of {len(lines)}" * (len(lines) > 1))
            self._bar.set_postfix_str(_joined(self._time_left(), self._score))

    def close(self) -> None:
        """Ends the bar."""
        if self._bar is not None:
            self._bar.close()

    def _time_left(self) -> str:
        seconds = self._seconds_left() if self._done < self._total else None
        return f"{tqdm.format_interval(max(seconds, 1))} left" if seconds else ""


def _seeds(specs: Sequence[RunSpec]) -> str:
    first, *others = seeds = [spec.seed for spec in specs]
    if not others:
        return f"seed {first}"
    is_range = seeds == list(range(first, first + len(seeds)))
    return f"seeds {first}-{seeds[-1]}" if is_range else f"{len(seeds)} seeds"


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))
