"""`jaxrl bench off_policy_scores`: what the presets of SAC, TD3 and MFPO reach, seed by seed."""

import itertools
from typing import Any

from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.preset_scores import score_row, train
from jaxrl.experiments.comparison.tables import table_of

TASKS = ("CheetahRun", "CartpoleSwingup", "Pendulum-v1")

_ALGORITHMS = ("mfpo", "sac", "td3")
# These would double its time, so they train only if `--env` asks for their task.
_LEFT_OUT = {("CheetahRun", "mfpo"), ("CheetahRun", "td3")}
_SEEDS = 4


def measure(options: Options) -> dict[str, Any]:
    """Trains each preset for its own budget."""
    pairs = itertools.product(options.tasks, _ALGORITHMS)
    chosen = [pair for pair in pairs if pair not in _LEFT_OUT or options.tasks != TASKS]
    return {"conditions": train(chosen, _SEEDS, options, side_by_side=True)}


def tables(results: dict[str, Any]) -> str:
    """One table for each algorithm."""
    return "\n\n".join(table(results, name) for name in _ALGORITHMS)


def table(results: dict[str, Any], name: str) -> str:
    """The minutes are of all seeds together, compilation included."""
    return table_of(
        score_row(one, name.upper())
        | {"Minutes (cores)": f"{one['seconds'] / 60:.1f} ({one['cpu_cores']})"}
        for one in results["conditions"]
        if one["label"] == name
    )
