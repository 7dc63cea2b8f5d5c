"""`jaxrl bench ppo_scores`: what the presets reach, seed by seed."""

import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.preset_scores import score_row, train
from jaxrl.experiments.comparison import panels
from jaxrl.experiments.comparison.results import read
from jaxrl.experiments.comparison.scores import mean_curve
from jaxrl.experiments.comparison.tables import table_of
from jaxrl.reporting.figures import draw_curve, style_step_axis

TASKS = (
    *("CartPole-v1", "Pendulum-v1", "CartpoleBalance", "CartpoleSwingup", "CheetahRun"),
    *("ReacherEasy", "Reacher-v5", "Hopper-v5"),
)
_PICTURED = ("CheetahRun", "CartpoleSwingup", "ReacherEasy", "Hopper-v5")


def measure(options: Options, seeds: int = 4) -> dict[str, Any]:
    """Trains each task's preset for its own budget."""
    pairs = [(task, "ppo") for task in options.tasks]
    return {"tasks": train(pairs, seeds, options, side_by_side=False)}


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


if __name__ == "__main__":
    figure(read(Path(sys.argv[1]))).savefig(sys.argv[2], dpi=110)
