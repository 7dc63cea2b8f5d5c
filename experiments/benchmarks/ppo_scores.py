"""`jaxrl bench ppo_scores`: what the presets reach, seed by seed."""

import sys
from typing import Any

import jaxrl
from jaxrl import envs
from jaxrl.experiments.benchmarks import SCORE_COLUMNS, Options, markdown_table, score_cells
from jaxrl.experiments.presets import preset

TASKS = (
    *("CartPole-v1", "Pendulum-v1", "CartpoleBalance", "CartpoleSwingup", "CheetahRun"),
    *("ReacherEasy", "Reacher-v5", "Hopper-v5"),
)
_SEEDS = range(4)


def measure(options: Options) -> dict[str, Any]:
    """Trains each task's preset for its own budget."""
    return {"tasks": [_train(task, options) for task in options.tasks]}


def tables(results: dict[str, Any]) -> str:
    """One row for each task."""
    return markdown_table([SCORE_COLUMNS, *map(score_cells, results["tasks"])])


def _train(task: str, options: Options) -> dict[str, Any]:
    print(task, file=sys.stderr)
    tuned = preset("ppo", task)
    steps = 1 if options.quick else tuned.steps
    env = envs.make(task, physics=options.physics)
    result = jaxrl.train(tuned.algorithm, env, steps=steps, seeds=_SEEDS, eval_every=-(-steps // 5))
    seeds = []
    for run in result.runs:
        at_steps, returns = result.curve("eval/return", run.run)
        curve = {"steps": at_steps.tolist(), "returns": returns.tolist()}
        seeds.append({"seed": run.seed, "status": run.status, **curve})
    config = {name: result.config[name] for name in ("env", "algorithm", "steps")}
    return {**config, "seeds": seeds}
