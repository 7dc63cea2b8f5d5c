"""`jaxrl bench gorl`: GoRL's whole schedule, refits included, beside the PPO that it wraps."""

import sys
from typing import Any

import jax
import numpy as np

from jaxrl import envs
from jaxrl.control import ActionDecoder
from jaxrl.core import Algorithm, describe
from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.rates import rate_cell, ratio_cell
from jaxrl.experiments.benchmarks.rounds import Rounds, seconds_of
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.experiments.papers.gorl.presets import staged
from jaxrl.experiments.presets import preset
from jaxrl.nn.networks import MLP

TASKS = ("HopperStand",)

# With this many iterations, one of them is the paper's share of a run for a refit's data.
_ITERATIONS = 360
_ROUNDS, _TURNS = 3, 30


def measure(options: Options) -> dict[str, Any]:
    """Each round trains one seed of every method, and they take turns to share any noise."""
    chosen = {task: _methods(task, options.quick) for task in options.tasks}
    measured = []
    for task, methods in chosen.items():
        env = envs.make(task, physics=options.physics)
        rounds = [
            _time_round(methods, env, seed) for seed in range(1 if options.quick else _ROUNDS)
        ]
        timed = [
            {"label": label, "options": describe(one), "turn_seconds": [x[label] for x in rounds]}
            for label, one in methods.items()
        ]
        steps = _ITERATIONS * methods["PPO"].steps_per_iteration
        measured.append({"env": env.describe(), "steps": steps, "methods": timed})
    return {"tasks": measured}


def tables(results: dict[str, Any]) -> str:
    """Rates are medians over rounds, and ratios are medians of the rounds' own ratios."""
    return "\n\n".join(
        f"**{task['env']['name']}**, {task['steps']:,} steps\n\n{_table(task)}"
        for task in results["tasks"]
    )


def _methods(task: str, quick: bool) -> dict[str, Algorithm]:
    ppo = vars(preset("gorl", task).algorithm)["learner"]
    if quick:
        ppo = ppo.replace(num_envs=2, unroll_length=2, batch_size=4, num_epochs=1)
    steps = _ITERATIONS * ppo.steps_per_iteration
    gorl = staged(ppo, steps, on_cpu=jax.default_backend() == "cpu").algorithm
    if quick:
        tiny = ActionDecoder(network=MLP(hidden_sizes=(4,)), num_epochs=1)
        return {"PPO": ppo, "GoRL, preset": gorl.replace(decoder=tiny)}
    full = gorl.replace(decoder=ActionDecoder(), refit_steps=ppo.steps_per_iteration)
    return {"PPO": ppo, "GoRL, preset": gorl, "GoRL, default decoder": full}


def _time_round(methods: dict[str, Algorithm], env: Any, seed: int) -> dict[str, list[float]]:
    print(f"{env.name}: round {seed + 1}", file=sys.stderr)
    runs = {label: Rounds(one, env, seed) for label, one in methods.items()}
    seconds: dict[str, list[float]] = {label: [] for label in methods}
    for _ in range(_TURNS):
        for label, run in runs.items():
            seconds[label].append(seconds_of(run.train, _ITERATIONS // _TURNS))
    return seconds


def _table(task: dict[str, Any]) -> str:
    baseline, *_ = turns = np.array([method["turn_seconds"] for method in task["methods"]])
    first_stage = baseline.shape[1] // 3
    spans = {
        "Against PPO (range over rounds)": np.s_[:, :],
        "In stage 0": np.s_[:, :first_stage],
        "In later stages": np.s_[:, first_stage:],
    }
    rows = [["Method", "Steps a second", *spans]]
    for method, own in zip(task["methods"], turns, strict=True):
        ratios = (ratio_cell(baseline[x].sum(1), own[x].sum(1), 2) for x in spans.values())
        cells = [""] * len(spans) if method is task["methods"][0] else ratios
        rows.append([method["label"], rate_cell(task["steps"], own.sum(1)), *cells])
    return markdown_table(rows)
