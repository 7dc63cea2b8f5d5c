"""Benchmarks. Each is a module with `TASKS`, `measure(options)` and `tables(results)`.

One that does not take every control task sets `ALLOWED_TASKS`.
"""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from jaxrl.experiments.arm_scores import counted_seeds
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate, format_number

BENCHMARKS = {
    "ppo": f"{__name__}.ppo_speed",
    "ppo_scores": f"{__name__}.ppo_scores",
    "ppo_sweep": f"{__name__}.ppo_sweep",
    "release": f"{__name__}.release_speed",
    "sac": f"{__name__}.sac_speed",
    "off_policy_scores": f"{__name__}.off_policy_scores",
    "gorl": f"{__name__}.gorl_speed",
    "mean_field": f"{__name__}.mean_field_speed",
    "cvar": f"{__name__}.cvar_speed",
    "pamd": f"{__name__}.pamd_speed",
    "delta_rule": f"{__name__}.delta_rule_speed",
    "llm": f"{__name__}.llm_speed",
    "steps": f"{__name__}.step_rates",
    "seeds": f"{__name__}.many_seeds",
}
SCORE_COLUMNS = ("Task", "Steps", "Untrained", "Mean", "Median", "Seeds")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `jaxrl bench`."""

    tasks: tuple[str, ...]
    physics: str
    peers: bool
    peer_python: str | None
    quick: bool


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header, as the manual shows it."""
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def format_rate(steps_per_second: float) -> str:
    """Three significant digits."""
    return f"{float(f'{steps_per_second:.3g}'):,.0f}"


def format_ratios(ratios: Sequence[float], digits: int) -> str:
    """The median and the range."""
    middle, low, high = (f"{pick(ratios):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{middle}× ({low} to {high})"


def score_cells(sweep: dict[str, Any]) -> list[str]:
    """The cells under `SCORE_COLUMNS`, for a sweep with each seed's `status` and `returns`."""
    scores = [seed["returns"][-1] for seed in counted_seeds(sweep)]
    diverged = sum(seed["status"] != "ok" for seed in sweep["seeds"])
    return [
        sweep["env"]["name"],
        f"{sweep['steps']:,}",
        format_number(statistics.fmean(seed["returns"][0] for seed in counted_seeds(sweep))),
        format_estimate(mean(scores)),
        format_number(statistics.median(scores)),
        ", ".join(f"{score:.0f}" for score in scores) + f" ({diverged} diverged)" * bool(diverged),
    ]
