"""One run, as summaries count it."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxrl.storage.progress import Row, Run
from jaxrl.storage.result import SweepResult

# Two runs of one seed that differ by less have only rounded differently.
_RELATIVE_ROUNDING = 1e-4
NO_SCORE = "without a score"
STOPPED, NO_SIGNAL = "stopped early", "without a signal"
FAILED_EPISODES = "eval/nonfinite_episodes"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seed:
    """A run, with its rows and the sweep that it is from."""

    source: str
    result: SweepResult
    run: Run
    rows: list[Row]
    status: Literal["ok", "diverged", "unfinished", "unscored"]
    """A run that lost its score counts as diverged. In a sweep that has none, it is unscored.

    One that a callback stopped is ok, with the score that it had there.
    """

    @property
    def is_stopped(self) -> bool:
        """Whether a callback, or the lack of any gradient, ended it before its budget."""
        return self.run.status in ("stopped", "no_signal")

    @property
    def score(self) -> float:
        """NaN unless it is ok."""
        metric = self.result.config["score_metric"]
        return float(self.run.final[metric]) if self.status == "ok" else math.nan

    @property
    def outcome(self) -> str:
        """Its status, in words for a reader."""
        if self.status == "diverged" and self.run.status != "diverged":
            return NO_SCORE
        return {"stopped": STOPPED, "no_signal": NO_SIGNAL}.get(self.run.status, self.status)

    @property
    def cause(self) -> str:
        """Why it diverged or had no signal, if so."""
        return "Its evaluation failed." if self.outcome == NO_SCORE else self.run.error or ""

    def contradicts(self, other: "Seed") -> bool:
        """Whether two runs of one seed ended differently, which a repetition would not."""
        if {self.run.status, other.run.status} & {"unfinished", "stopped", "no_signal"}:
            return False
        if self.status == other.status == "ok":
            return not math.isclose(self.score, other.score, rel_tol=_RELATIVE_ROUNDING)
        return self.status != other.status

    def is_lost_at(self, row: Row) -> bool:
        """Whether it had diverged by this row of its own."""
        return self.status == "diverged" and row["step"] >= self.run.steps

    def values(self, metric: str, against: str, places: Sequence[int]) -> tuple[Any, Any]:
        """A metric at these steps or iterations, NaN where it has none, and where it was lost.

        Seeds that were added to a sweep may have logged at other steps than the first ones, so
        each is interpolated between its own points.
        """
        rows = [row for row in self.rows if metric in row and not self.is_lost_at(row)]
        if not rows:
            return np.full(len(places), np.nan), np.full(len(places), self.status == "diverged")
        own, logged = [x[against] for x in rows], np.array([x[metric] for x in rows], float)
        is_null = ~np.isfinite(logged)
        values = np.interp(places, own, np.where(is_null, 0, logged), left=np.nan, right=np.nan)
        lost = np.interp(places, own, is_null, left=0, right=self.status == "diverged") > 0
        return np.where(lost, np.nan, values), lost


def seeds_of(result: SweepResult, source: str) -> list[Seed]:
    """One for each run."""
    rows, metric = collections.defaultdict(list), result.config["score_metric"]
    for row in result.metrics:
        # An evaluation whose episodes failed may have logged no score.
        rows[row["run"]].append(
            row | {metric: row.get(metric)} if row.get(FAILED_EPISODES) else row
        )
    is_scored = any(metric in x for x in (*result.metrics, *(run.final for run in result.runs)))

    def status(run: Run) -> Any:
        score = run.final.get(metric)
        if run.status in ("diverged", "unfinished"):
            return run.status
        if score is not None and math.isfinite(score):
            return "ok"
        return "diverged" if is_scored or run.final.get(FAILED_EPISODES) else "unscored"

    return [
        Seed(source=source, result=result, run=run, rows=rows[run.run], status=status(run))
        for run in result.runs
    ]
