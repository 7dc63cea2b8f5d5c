"""`jaxrl bench off_policy_scores`: what the presets of SAC, TD3 and MFPO reach, seed by seed."""

import tempfile
from pathlib import Path
from typing import Any

from jaxrl.experiments.arms import Arm, describe_arm, train_arms
from jaxrl.experiments.benchmarks import SCORE_COLUMNS, Options, markdown_table, score_cells
from jaxrl.experiments.presets import preset

TASKS = ("CheetahRun", "CartpoleSwingup", "Pendulum-v1")

_ALGORITHMS = ("mfpo", "sac", "td3")
# These would double its time, so they train only if `--env` asks for their task.
_LEFT_OUT = {("mfpo", "CheetahRun"), ("td3", "CheetahRun")}
_SEEDS = 4


def measure(options: Options) -> dict[str, Any]:
    """Trains each preset for its own budget."""
    presets = {
        (name, task): preset(name, task)
        for task in options.tasks
        for name in _ALGORITHMS
        if (name, task) not in _LEFT_OUT or options.tasks != TASKS
    }
    arms = [
        Arm(
            task=task,
            label=name,
            algorithm=found.algorithm,
            steps=1 if options.quick else found.steps,
            num_seeds=_SEEDS,
            evaluations=5,
        )
        for (name, task), found in presets.items()
    ]
    with tempfile.TemporaryDirectory() as workdir:
        results = train_arms(arms, Path(workdir), physics=options.physics)
    return {"arms": [describe_arm(*pair) for pair in zip(arms, results, strict=True)]}


def tables(results: dict[str, Any]) -> str:
    """One table for each algorithm."""
    return "\n\n".join(table(results, name) for name in _ALGORITHMS)


def table(results: dict[str, Any], name: str) -> str:
    """The minutes are of all seeds together, compilation included."""
    rows = [[name.upper(), *SCORE_COLUMNS[1:], "Minutes (cores)"]]
    for arm in results["arms"]:
        if arm["label"] == name:
            rows.append([*score_cells(arm), f"{arm['seconds'] / 60:.1f} ({arm['cpu_cores']})"])
    return markdown_table(rows)
