"""`jaxrl bench steps`: how fast each method's preset trains here. One process, so TPUs too."""

import statistics
import sys
from typing import Any

from jaxrl import envs
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.rates import format_rate
from jaxrl.experiments.benchmarks.rounds import Rounds, time_in_turns
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.experiments.presets import ALGORITHMS, preset

TASKS = ("ppo", "sac_pave", "mfpo", "gorl", "rfo", "dbc_pamd", "rspg", "cvar_q", "grpo")
ALLOWED_TASKS = tuple(ALGORITHMS)

# Any other family trains on its first task.
_PROBLEMS = {"control": "CartpoleSwingup", "mean_field": "ClassicBeachBar"}


def measure(options: Options) -> dict[str, Any]:
    """One seed of each, past its warm-up. All compile before any is timed."""
    runs, described = {}, list[dict[str, Any]]()
    for name in options.tasks:
        print(f"Compiling {name}", file=sys.stderr)
        family = ALGORITHMS[name].family
        found = preset(name, task := _PROBLEMS.get(family) or envs.names(family)[0])
        engine = resolve_engine(options.physics, gradients=found.algorithm.differentiates_problem)
        problem = envs.make(task, physics=engine, pixels=found.pixels)
        runs[name] = Rounds(found.algorithm, problem)
        steps = found.algorithm.steps_on(problem)
        described.append({"name": name, "env": problem.describe(), "steps_per_iteration": steps})
    for run in runs.values():
        run.train(1 if options.quick else run.algorithm.warmup_iterations + 1)
    timing = (1, 0.001) if options.quick else (3, 0.5)
    seconds = time_in_turns({name: run.train for name, run in runs.items()}, *timing)
    return {"methods": [one | {"round_seconds": seconds[one["name"]]} for one in described]}


def tables(results: dict[str, Any]) -> str:
    """Medians over rounds."""
    rows = [["Method", "Task", "Milliseconds an iteration", "Steps a second"]]
    for one in results["methods"]:
        seconds = statistics.median(one["round_seconds"])
        rate = format_rate(one["steps_per_iteration"] / seconds)
        rows.append([f"`{one['name']}`", one["env"]["name"], f"{1000 * seconds:.1f}", rate])
    return markdown_table(rows)
