"""`jaxrl bench ppo_scores`: what the presets reach, seed by seed."""

import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import jaxrl
from jaxrl import envs
from jaxrl.core import files
from jaxrl.experiments.benchmarks import SCORE_COLUMNS, Options, markdown_table, score_cells
from jaxrl.experiments.presets import preset
from jaxrl.experiments.reproductions.presentation import mean_curve
from jaxrl.reporting.figures import draw_curve, style_step_axis

TASKS = (
    *("CartPole-v1", "Pendulum-v1", "CartpoleBalance", "CartpoleSwingup", "CheetahRun"),
    *("ReacherEasy", "Reacher-v5", "Hopper-v5"),
)
_SEEDS = range(4)
_PICTURED = ("CheetahRun", "CartpoleSwingup", "ReacherEasy", "Hopper-v5")


def measure(options: Options) -> dict[str, Any]:
    """Trains each task's preset for its own budget."""
    return {"tasks": [train(task, options, _SEEDS) for task in options.tasks]}


def tables(results: dict[str, Any]) -> str:
    """One row for each task."""
    return markdown_table([SCORE_COLUMNS, *map(score_cells, results["tasks"])])


def figure(results: dict[str, Any]) -> Figure:
    """The curves that the README shows."""
    made = Figure(figsize=(10, 2.4), layout="constrained")
    by_name = {task["env"]["name"]: task for task in results["tasks"]}
    for axes, name in zip(made.subplots(1, len(_PICTURED)), _PICTURED, strict=True):
        draw_curve(axes, 0, mean_curve(by_name[name], "returns"), band_opacity=0.15)
        style_step_axis(axes)
        axes.set_title(name, fontsize="medium")
    made.axes[0].set_ylabel("return")
    return made


def train(task: str, options: Options, chosen: range) -> dict[str, Any]:
    """The settings and the curves of these seeds."""
    print(task, file=sys.stderr)
    tuned = preset("ppo", task)
    steps = 1 if options.quick else tuned.steps
    env = envs.make(task, physics=options.physics)
    result = jaxrl.train(tuned.algorithm, env, steps=steps, seeds=chosen, eval_every=-(-steps // 5))
    seeds = []
    for run in result.runs:
        at_steps, returns = result.curve("eval/return", run.run)
        curve = {"steps": at_steps.tolist(), "returns": returns.tolist()}
        seeds.append({"seed": run.seed, "status": run.status, **curve})
    config = {name: result.config[name] for name in ("env", "algorithm", "steps")}
    return {**config, "seeds": seeds}


if __name__ == "__main__":
    figure(files.read_document(Path(sys.argv[1]))).savefig(sys.argv[2], dpi=110)
