"""Sorts runs into groups that differ only in their seed."""

import collections
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.reporting.statistics import Estimate, mean
from jaxrl.runner.progress import ROW_LABELS, Row
from jaxrl.runner.result import Result, Run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Group:
    """The seeds of one configuration in one sweep."""

    label: str
    result: Result
    runs: list[Run]
    rows: list[Row]
    """Of the runs that did not diverge."""

    @property
    def score_metric(self) -> str:
        """The metric that ranks configurations."""
        return str(self.result.config["score_metric"])

    @property
    def is_of_a_game(self) -> bool:
        """Whether it trained on a mean-field game."""
        return bool(self.result.config["env"].get("family") == "mean_field")

    @property
    def scores(self) -> list[float]:
        """The final score of each finished seed."""
        return [run.final[self.score_metric] for run in self.runs if run.status == "ok"]

    @property
    def metrics(self) -> set[str]:
        """The names of what was logged."""
        return {name for row in self.rows for name in row}.difference(ROW_LABELS)

    def curve(self, metric: str, against: str = "step") -> dict[int, Estimate]:
        """The mean over seeds at each logged step, or iteration.

        Seeds that were added to a sweep may have logged at other steps than the first ones. Each
        is interpolated between its own points, so that all points rest on the same seeds.
        """
        by_run = collections.defaultdict(list)
        for row in self.rows:
            if row.get(metric) is not None:
                by_run[row["run"]].append((row[against], row[metric]))
        steps = sorted({step for points in by_run.values() for step, _ in points})
        table = np.array(
            [
                np.interp(
                    steps, [x for x, _ in points], [y for _, y in points], left=np.nan, right=np.nan
                )
                for points in by_run.values()
            ]
        )
        return {step: mean(x[~np.isnan(x)]) for step, x in zip(steps, table.T, strict=True)}


def group_runs(result: Result, source: str = "") -> list[Group]:
    """One group for each configuration of a sweep."""
    rows = collections.defaultdict(list)
    for row in result.metrics:
        rows[row["run"]].append(row)
    by_label = collections.defaultdict(list)
    for run in result.runs:
        parts = [result.config["algorithm"]["name"], format_overrides(run.overrides)]
        by_label[" ".join(filter(None, [source and f"{source}:", *parts]))].append(run)
    return [
        Group(
            label=label,
            result=result,
            runs=runs,
            rows=[row for run in runs if run.status != "diverged" for row in rows[run.run]],
        )
        for label, runs in by_label.items()
    ]


def groups_of(results: Sequence[Result]) -> list[Group]:
    """Those of several sweeps, whose labels name their sweep if a task has more than one."""
    sweeps = collections.Counter(result.config["env"]["name"] for result in results)
    return [
        group
        for name, result in zip(source_names(results), results, strict=True)
        for group in group_runs(result, name if sweeps[result.config["env"]["name"]] > 1 else "")
    ]


def by_task(groups: Sequence[Group]) -> dict[tuple[str, str], list[Group]]:
    """By the task's name and the score."""
    found = collections.defaultdict(list)
    for group in groups:
        found[group.result.config["env"]["name"], group.score_metric].append(group)
    return found


def source_names(results: Sequence[Result]) -> list[str]:
    """Short names that tell sweeps apart, without the directories that they share."""
    parents = [result.workdir.parent for result in results if result.workdir]
    shared = Path(os.path.commonpath(parents)) if parents else Path()
    return [
        result.workdir.relative_to(shared).as_posix() if result.workdir else f"result {index + 1}"
        for index, result in enumerate(results)
    ]


def format_overrides(overrides: dict[str, Any]) -> str:
    """Swept values as `name=value`."""
    return " ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for name, value in overrides.items()
    )
