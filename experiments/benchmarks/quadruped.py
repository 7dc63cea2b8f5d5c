"""`jaxrl bench quadruped`: how well and how soon PPO's preset learns to follow commands."""

import sys
import time
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import jaxrl
from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.comparison import cells, panels
from jaxrl.experiments.comparison.conditions import compare
from jaxrl.experiments.comparison.results import describe, read
from jaxrl.experiments.comparison.scores import counted_seeds, seed_values
from jaxrl.experiments.comparison.tables import table_of
from jaxrl.experiments.presets import preset

TASKS = ALLOWED_TASKS = ("Quadruped",)
_SEEDS, _EVALUATIONS = 4, 10
_SERIES = {
    "returns": "Return",
    "eval/mean/velocity_error": "Velocity error, m/s",
    "eval/mean/turning_error": "Turning error, rad/s",
    "eval/total/falls": "Share of episodes with a fall",
}


def measure(options: Options) -> dict[str, Any]:
    """Trains the seeds as one sweep, and times all of it."""
    began, (task,) = time.perf_counter(), options.tasks
    found = preset("ppo", task)
    steps = 1 if options.quick else found.steps
    (condition,) = compare(task, {"PPO": found.algorithm}, steps, _SEEDS)
    env, period = jaxrl.envs.make(task, physics=options.physics), -(-steps // _EVALUATIONS)
    result = jaxrl.train(found.algorithm, env, steps=steps, seeds=range(_SEEDS), eval_every=period)
    described = describe(condition, result, series=_SERIES)
    return {"conditions": [described], "seconds": time.perf_counter() - began}


def tables(results: dict[str, Any]) -> str:
    """Each measure before and after training, and the time that it took."""
    (sweep,) = results["conditions"]

    def at(series: str, index: int) -> str:
        return cells.estimate(seed_values(sweep, lambda seed: seed[series][index]))

    rows = (
        {"": label, "Untrained": at(x, 0), "Trained": at(x, -1)} for x, label in _SERIES.items()
    )
    return (
        f"{table_of(rows)}\n\n{len(counted_seeds(sweep))} seeds of {sweep['steps']:,} steps took "
        f"{results['seconds'] / 60:.1f} minutes in all on {sweep['cpu_cores']} cores."
    )


def figure(results: dict[str, Any]) -> Figure:
    """The same measures over training."""
    made, places = panels.grid(len(_SERIES), len(_SERIES), (2.6, 2.4))
    for axes, (series, label) in zip(places, _SERIES.items(), strict=True):
        panels.draw_means(axes, results["conditions"], series, ylabel=label, legend=None)
        axes.set_ylim(bottom=0)
    return made


if __name__ == "__main__":
    figure(read(Path(sys.argv[1]))).savefig(sys.argv[2], dpi=110)
