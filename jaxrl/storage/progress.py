"""What a batch and its runs have done so far. The logs are rebuilt from it."""

import dataclasses
from typing import Any, Literal, NotRequired, TypedDict

Row = dict[str, Any]
Status = Literal["ok", "stopped", "no_signal", "diverged", "unfinished"]
ROW_LABELS = ("run", "seed", "step", "iteration")
SIGNAL_TOPIC = "signal"
"""That of the warning of a run that goes on without one."""


class BatchRecord(TypedDict):
    """A batch in `config.json`."""

    runs: list[int]
    width: int


class Stop(TypedDict):
    """Where a run was stopped, and the metrics of its weights there."""

    iteration: int
    final: dict[str, float]
    no_signal: NotRequired[str]
    """Why it had nothing to learn from, unless it was a callback that stopped it."""
    has_state: NotRequired[bool]
    """Whether its batch ended with it, so that the checkpoint has all that it needs to go on."""


class Best(TypedDict):
    """Where a run logged its best score, and what those weights scored on fresh episodes."""

    iteration: int
    logged: float
    scores: dict[str, float]


@dataclasses.dataclass(kw_only=True)
class Progress:
    """Plain JSON data, which each checkpoint holds."""

    iteration: int = 0
    rows: list[Row] = dataclasses.field(default_factory=list)
    failures: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The `run`, `step` and `error` of each run that diverged."""
    stops: dict[str, Stop] = dataclasses.field(default_factory=dict)
    best: dict[str, Best] = dataclasses.field(default_factory=dict)
    samples: list[Row] = dataclasses.field(default_factory=list)
    policy_checksums: dict[str, int | None] = dataclasses.field(default_factory=dict)
    snapshot_checksums: dict[str, int | None] = dataclasses.field(default_factory=dict)
    best_checksums: dict[str, dict[str, int | None]] = dataclasses.field(default_factory=dict)
    """By run: those of its best `policy`, and of that policy's `snapshots`."""
    has_models: bool = False
    """Whether finished runs are exported for other libraries."""
    warnings: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """By run, and then by topic."""
    sweep_warnings: dict[str, str] = dataclasses.field(default_factory=dict)
    """Those of the commands that trained this batch, by topic."""
    first_update_seconds: float | None = None
    compile_seconds: float = 0.0
    training_seconds: float = 0.0
    other_seconds: float = 0.0
    """Spent on starting, evaluating, logging and saving."""

    @property
    def failed_runs(self) -> set[int]:
        """The runs that diverged."""
        return {failure["run"] for failure in self.failures}

    @property
    def ended_runs(self) -> set[int]:
        """Those that train no further under any budget: they diverged, or were stopped."""
        return self.failed_runs.union(map(int, self.stops))

    def iteration_of(self, run: int) -> int:
        """That of a run's last policy."""
        return self.stops[str(run)]["iteration"] if str(run) in self.stops else self.iteration

    def reopen(self) -> None:
        """Lets the runs that were stopped for lack of a signal go on, where they can."""
        for run in [run for run, stop in self.stops.items() if stop.get("has_state")]:
            self.warn(int(run), SIGNAL_TOPIC, self.stops.pop(run)["no_signal"])

    def warn(self, run: int, topic: str, text: str) -> None:
        """Notes a run's warning, unless it has one on this topic."""
        self.warnings.setdefault(str(run), {}).setdefault(topic, text)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """One seed of one configuration.

    Attributes:
      run: Its number in the sweep.
      overrides: Its values of the swept options.
      status: `ok` once it has used its whole budget, `stopped` if a callback ended it sooner, and
        `no_signal` if it was stopped because it had nothing to learn from.
      steps: The environment steps that it took.
      final: The metrics of its last weights, if it finished or was stopped.
      nonfinite: The `transitions` that were dropped and the `updates` that were skipped.
      error: Why it diverged or had no signal, if so.
      warnings: What was found wrong with this run, over every command that trained it.
      best_step: With `keep_best`, the step at which it logged its best score.
      best: The scores of that step's weights, on episodes that took no part in choosing them.
    """

    run: int
    seed: int
    overrides: dict[str, Any]
    status: Status
    steps: int
    final: dict[str, float]
    nonfinite: dict[str, int] = dataclasses.field(default_factory=dict)
    error: str | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    best_step: int | None = None
    best: dict[str, float] = dataclasses.field(default_factory=dict)
