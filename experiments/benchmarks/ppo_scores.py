"""`jaxrl bench ppo_scores`: what the presets reach, seed by seed."""

import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import jaxrl
from jaxrl import envs
from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.comparison import panels
from jaxrl.experiments.comparison.results import OF_A_SWEEP, describe_seeds, read
from jaxrl.experiments.comparison.scores import mean_curve
from jaxrl.experiments.comparison.tables import score_row, table_of
from jaxrl.experiments.presets import preset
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
    return table_of(map(score_row, results["tasks"]))


def figure(results: dict[str, Any]) -> Figure:
    """The curves that the README shows."""
    made, places = panels.grid(len(_PICTURED), len(_PICTURED), (2.5, 2.4))
    by_name = {task["env"]["name"]: task for task in results["tasks"]}
    for axes, name in zip(places, _PICTURED, strict=True):
        draw_curve(axes, 0, mean_curve(by_name[name]), band_opacity=panels.BAND_OPACITY)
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
    config = {name: result.config.get(name) for name in OF_A_SWEEP}
    return {**config, "seeds": describe_seeds(result)}


if __name__ == "__main__":
    figure(read(Path(sys.argv[1]))).savefig(sys.argv[2], dpi=110)
