"""`jaxrl bench off_policy_scores`: what the presets of SAC, TD3 and MFPO reach, seed by seed."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.comparison import conditions
from jaxrl.experiments.comparison.results import describe
from jaxrl.experiments.comparison.tables import score_row, table_of
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.presets import preset

TASKS = ("CheetahRun", "CartpoleSwingup", "Pendulum-v1")

_ALGORITHMS = ("mfpo", "sac", "td3")
# These would double its time, so they train only if `--env` asks for their task.
_LEFT_OUT = {("mfpo", "CheetahRun"), ("td3", "CheetahRun")}
_SEEDS = 4


def measure(options: Options) -> dict[str, Any]:
    """Trains each preset for its own budget."""
    listed = []
    for task, name in itertools.product(options.tasks, _ALGORITHMS):
        if (name, task) not in _LEFT_OUT or options.tasks != TASKS:
            found = preset(name, task)
            steps = 1 if options.quick else found.steps
            listed += conditions.compare(
                task, {name: found.algorithm}, steps, _SEEDS, evaluations=5
            )
    with tempfile.TemporaryDirectory() as workdir:
        where = conditions.Options(
            scale="cpu", workdir=Path(workdir), tasks=options.tasks, physics=options.physics
        )
        return {"conditions": [describe(*pair) for pair in train(listed, where)]}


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
