"""`jaxrl bench gorl`: GoRL's whole schedule, refits included, beside the PPO that it wraps."""

import statistics
import sys
import time
from typing import Any

import jax

from jaxrl import envs
from jaxrl.control import ActionDecoder
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import describe
from jaxrl.experiments import gorl_presets, ppo_presets
from jaxrl.experiments.benchmarks import Options, format_rate, format_ratios, markdown_table
from jaxrl.experiments.benchmarks.rounds import Rounds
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
    gorl_presets.with_ppo(task, False)  # Refuses a discrete task.
    on_accelerator = jax.default_backend() != "cpu"
    ppo = ppo_presets.for_task(task, on_accelerator)[0].replace(decay_steps=0)
    if quick:
        ppo = ppo.replace(num_envs=2, unroll_length=2, batch_size=4, num_epochs=1)
    steps = _ITERATIONS * ppo.steps_per_iteration
    gorl = gorl_presets.staged(ppo, steps, on_accelerator)[0]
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
            began = time.perf_counter()
            run.train(_ITERATIONS // _TURNS)
            seconds[label].append(time.perf_counter() - began)
    return seconds


def _table(task: dict[str, Any]) -> str:
    baseline = task["methods"][0]["turn_seconds"]
    first_stage = len(baseline[0]) // 3
    spans = {
        "Against PPO (range over rounds)": slice(None),
        "In stage 0": slice(first_stage),
        "In later stages": slice(first_stage, None),
    }
    rows = [["Method", "Steps a second", *spans]]
    for method in task["methods"]:
        rounds = method["turn_seconds"]
        pairs = list(zip(baseline, rounds, strict=True))
        ratios = [
            [sum(ppo[span]) / sum(own[span]) for ppo, own in pairs] for span in spans.values()
        ]
        cells = ["" if rounds is baseline else format_ratios(one, 2) for one in ratios]
        rate = task["steps"] / statistics.median(map(sum, rounds))
        rows.append([method["label"], format_rate(rate), *cells])
    return markdown_table(rows)
