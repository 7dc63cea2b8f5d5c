"""`jaxrl bench ppo`: our PPO beside brax's and its own limit, and its scaling with seeds."""

import statistics
import sys
from typing import Any

import jax

from jaxrl import envs
from jaxrl.control import PPO
from jaxrl.core import ConfigError, override
from jaxrl.core.files import format_bytes
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.envs.tasks.catalog import playground_names
from jaxrl.experiments.benchmarks import Options, limit, peers
from jaxrl.experiments.benchmarks.rates import format_rate, rate_cell, ratio_cell
from jaxrl.experiments.benchmarks.workers import ask, take_turns
from jaxrl.experiments.comparison.tables import markdown_table, table_by_columns
from jaxrl.experiments.presets import preset

TASKS = ("CheetahRun", "HopperStand")

_TIMED_ROUNDS, _SEED_COUNTS = 5, (1, 8, 64)


def measure(options: Options) -> dict[str, Any]:
    """Times every task, then sweeps of the first."""
    if others := [task for task in options.tasks if task not in playground_names()]:
        raise ConfigError(f"This benchmark is of Playground's tasks, and {others[0]} is not one.")
    peers.refuse_tpu()
    engine, commands = resolve_engine(options.physics), dict(limit.WORKERS)
    if options.peers:
        commands["brax"] = peers.peer_command("brax", "brax_ppo_worker.py", options.peer_python)
    settings = [_settings(task, engine, options.quick) for task in options.tasks]
    return {
        "tasks": [_compare(one, commands) for one in settings],
        "sweeps": [_sweep(settings[0], n) for n in ((1, 2) if options.quick else _SEED_COUNTS)],
    }


def tables(results: dict[str, Any]) -> str:
    """Rates are medians over rounds, and ratios are medians of the rounds' own ratios."""
    comparison = table_by_columns([_task_column(task) for task in results["tasks"]])
    sweeps = [["Seeds", "In a batch", "Steps a second, all seeds", "Peak host memory"]]
    on_device = bool(results["sweeps"][0]["device_bytes"])
    sweeps[0] += ["Peak device memory"] * on_device
    for sweep in results["sweeps"]:
        sizes = [sweep["host_bytes"], *[sweep["device_bytes"]] * on_device]
        counts = (str(sweep["seeds"]), str(sweep["runs_at_once"]))
        sweeps.append([*counts, format_rate(sweep["steps_per_second"]), *map(format_bytes, sizes)])
    return f"{comparison}\n\n{markdown_table(sweeps)}"


def _settings(task: str, engine: str, quick: bool) -> dict[str, Any]:
    on_cpu = jax.default_backend() == "cpu"
    ppo: Any = PPO() if on_cpu else preset("ppo", "CheetahRun", hardware="accelerator").algorithm
    # As brax's policy is.
    ppo = override(ppo, {"state_dependent_std": True, "decay_steps": 0})
    # Where a reset is costly, a round spans an episode so as to pay for one.
    env: Any = envs.make(task, physics="c")
    steps = env.episode_length if env.task.settle_steps else env.episode_length // 4
    iterations = 1 if quick else -(-steps // ppo.unroll_length)
    return limit.settings_for(ppo, task, engine, iterations, _TIMED_ROUNDS, quick)


def _compare(settings: dict[str, Any], commands: dict[str, tuple[str, ...]]) -> dict[str, Any]:
    sides = take_turns(commands, settings, limit.WARM_UP_ROUNDS)
    if "brax" in sides:
        # brax reports only whole epochs, so take off the updates after the first.
        epoch = statistics.median(sides["brax"]["round_seconds"])
        sides["brax"]["first_update_seconds"] -= epoch * (1 - 1 / settings["iterations"])
    return {"settings": settings, **sides}


def _sweep(settings: dict[str, Any], seeds: int) -> dict[str, Any]:
    print(f"{settings['task']}: {seeds} seeds", file=sys.stderr)
    measured = ask(limit.WORKERS["jaxrl"], settings | {"role": "sweep", "seeds": seeds})
    return {"task": settings["task"], "seeds": seeds, **measured}


def _task_column(task: dict[str, Any]) -> dict[str, str]:
    settings, ours = task["settings"], task["jaxrl"]
    steps = settings["iterations"] * settings["ppo"]["num_envs"] * settings["ppo"]["unroll_length"]
    column = {
        "Task": settings["task"],
        "jaxrl, steps a second": rate_cell(steps, ours["round_seconds"]),
        **limit.cells(task),
        "jaxrl, seconds to the first update": f"{ours['first_update_seconds']:.1f}",
    }
    if "brax" in task:
        theirs, start_up = task["brax"]["round_seconds"], task["brax"]["first_update_seconds"]
        column |= {
            "brax, steps a second": rate_cell(steps, theirs),
            "brax, seconds to the first update": f"{start_up:.1f}",
            "Rate against brax (range over rounds)": ratio_cell(theirs, ours["round_seconds"], 1),
            "First update against brax": f"{start_up / ours['first_update_seconds']:.1f}× sooner",
        }
    return column
