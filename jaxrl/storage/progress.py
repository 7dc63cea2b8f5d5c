"""What a batch and its runs have done so far. The logs are rebuilt from it."""

import dataclasses
from typing import Any, Literal, TypedDict

Row = dict[str, Any]
ROW_LABELS = ("run", "seed", "step", "iteration")


class BatchRecord(TypedDict):
    """A batch in `config.json`."""

    runs: list[int]
    width: int


@dataclasses.dataclass(kw_only=True)
class Progress:
    """Plain JSON data, which each checkpoint holds."""

    iteration: int = 0
    rows: list[Row] = dataclasses.field(default_factory=list)
    failures: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The `run`, `step` and `error` of each run that diverged."""
    samples: list[Row] = dataclasses.field(default_factory=list)
    policy_checksums: dict[str, int | None] = dataclasses.field(default_factory=dict)
    snapshot_checksums: dict[str, int | None] = dataclasses.field(default_factory=dict)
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

    def warn(self, run: int, topic: str, text: str) -> None:
        """Notes a run's warning, unless it has one on this topic."""
        self.warnings.setdefault(str(run), {}).setdefault(topic, text)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """One seed of one configuration.

    Attributes:
      run: Its number in the sweep.
      overrides: Its values of the swept options.
      steps: The environment steps that it took.
      final: The metrics of its last weights, if it finished.
      nonfinite: The `transitions` that were dropped and the `updates` that were skipped.
      error: Why it diverged, if it did.
      warnings: What was found wrong with this run, over every command that trained it.
    """

    run: int
    seed: int
    overrides: dict[str, Any]
    status: Literal["ok", "diverged", "unfinished"]
    steps: int
    final: dict[str, float]
    nonfinite: dict[str, int] = dataclasses.field(default_factory=dict)
    error: str | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
