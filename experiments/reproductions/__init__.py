"""Reproductions of papers.

Each is a module with `tasks(scale)`, `measure(options)`, `tables(results)` and `figure(results)`.
One that needs the simulator's gradients sets `DIFFERENTIATES`.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jaxrl
from jaxrl.experiments.arms import Arm, train_arms

REPRODUCTIONS = {
    name: f"{__name__}.{name}"
    for name in ("cvar", "delta_rule", "gorl", "grpo", "mfpo", "pamd", "pave", "rfo", "rspg")
} | {
    name: f"{__name__}.text.{name}"
    for name in (
        "agreement_penalty",
        "agrpo",
        "bcr",
        "copro",
        "dco",
        "dopr",
        "gas",
        "pmd_mean",
        "sampo",
        "temporal_sr",
        "tms",
        "tsrl",
        "unlearning",
        "v0",
    )
}
SCALES = ("smoke", "cpu", "paper")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `jaxrl reproduce`."""

    scale: str
    workdir: Path
    tasks: tuple[str, ...]
    physics: str


def train_chosen(arms: Sequence[Arm], options: Options) -> list[tuple[Arm, jaxrl.Result]]:
    """Trains the arms on the chosen tasks."""
    chosen = [arm for arm in arms if arm.task in options.tasks]
    results = train_arms(
        chosen, options.workdir, physics=options.physics, side_by_side=options.scale != "smoke"
    )
    return list(zip(chosen, results, strict=True))
