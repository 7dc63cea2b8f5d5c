"""The conditions of a comparison: sweeps of seeds, each in a run directory of its own."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.core import Algorithm, Record

SCALES = ("smoke", "cpu", "paper")
OWN_TEXT = "Corpus"
"""The task whose files and tokenizer the user names."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `jaxrl reproduce`."""

    scale: str
    workdir: Path
    tasks: tuple[str, ...]
    physics: str
    data: str | None = None
    tokenizer: str | None = None


class Condition(Record):
    """One configuration on one task."""

    task: str
    label: str
    algorithm: Algorithm
    steps: int
    num_seeds: int
    evaluations: int = 10
    task_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        """For messages."""
        return f"{self.task}: {self.label}"

    def directory(self, workdir: Path) -> Path:
        """Its run directory."""
        return workdir / self.task / re.sub(r"[^a-z0-9]+", "_", self.label.lower()).strip("_")


def compare(
    task: str, algorithms: Mapping[str, Algorithm], steps: int, num_seeds: int, **shared: Any
) -> list[Condition]:
    """A condition for each algorithm, by label. `shared` has their other fields."""
    shared |= {"task": task, "steps": steps, "num_seeds": num_seeds}
    return [Condition(label=label, algorithm=x, **shared) for label, x in algorithms.items()]


def tasks_of(reproduction: ModuleType, scale: str) -> tuple[str, ...]:
    """Those that `--env` can choose from."""
    trained = (condition.task for condition in reproduction.conditions(scale))
    return (*getattr(reproduction, "OTHER_TASKS", ()), *dict.fromkeys(trained))
