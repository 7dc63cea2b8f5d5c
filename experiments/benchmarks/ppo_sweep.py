"""`jaxrl bench ppo_sweep`: the scores of the README's sweep of eight seeds."""

from typing import Any

from jaxrl.experiments.benchmarks import Options, ppo_scores

TASKS = ("CheetahRun",)


def measure(options: Options) -> dict[str, Any]:
    """Trains the preset for its own budget."""
    return {"tasks": [ppo_scores.train(task, options, range(8)) for task in options.tasks]}


tables = ppo_scores.tables
