"""`jaxrl bench ppo`: our PPO beside brax's and the bare engine, and its scaling with seeds."""

import contextlib
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import jax

from jaxrl import envs
from jaxrl.config import describe, list_options, override
from jaxrl.control import PPO
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.errors import ConfigError
from jaxrl.experiments.benchmarks import Options, markdown_table
from jaxrl.experiments.benchmarks.workers import Worker, peer_python
from jaxrl.experiments.presets import preset
from jaxrl.runner.layout import format_bytes

TASKS = ("CheetahRun", "HopperStand")

# brax's trainers fail on jax 0.10 and later.
_BRAX = ("brax==0.14.2", "playground==0.2.0", "flax==0.12.6", "mujoco==3.6.0")
_BRAX_FOR_PLATFORM = {
    "cpu": ("jax==0.9.2", "mujoco-mjx==3.6.0"),
    "gpu": ("jax[cuda12]==0.9.2", "mujoco-mjx[warp]==3.6.0"),
}
_OUR_WORKER = (sys.executable, "-m", "jaxrl.experiments.benchmarks.ppo_worker")
_WARM_UP_ROUNDS, _TIMED_ROUNDS = 1, 5  # brax compiles again in its second epoch.
_SEED_COUNTS = (1, 8, 64)


def measure(options: Options) -> dict[str, Any]:
    """Times every task, then sweeps of the first."""
    if others := [task for task in options.tasks if "-v" in task]:
        raise ConfigError(f"This benchmark is of Playground's tasks, and {others[0]} is not one.")
    engine, platform = resolve_engine(options.physics), jax.default_backend()
    if platform == "tpu":
        raise ConfigError("This benchmark runs several processes at once, and a TPU admits one.")
    brax = None
    if options.peers:
        python = options.peer_python or peer_python("brax", _BRAX + _BRAX_FOR_PLATFORM[platform])
        script = Path(__file__).with_name("brax_ppo_worker.py")
        # -P keeps the script's neighbours off the import path.
        brax = (os.path.abspath(python) if os.sep in python else python, "-P", str(script))
    settings = [_settings(task, engine, options.quick) for task in options.tasks]
    return {
        "tasks": [_compare(one, brax) for one in settings],
        "sweeps": [_sweep(settings[0], n) for n in ((1, 2) if options.quick else _SEED_COUNTS)],
    }


def tables(results: dict[str, Any]) -> str:
    """Rates are medians over rounds, and ratios are medians of the rounds' own ratios."""
    columns = [_task_column(task) for task in results["tasks"]]
    comparison = [[label, *(column[label] for column in columns)] for label in columns[0]]
    sweeps = [["Seeds", "At once", "Steps a second, all seeds", "Peak host memory"]]
    on_device = bool(results["sweeps"][0]["device_bytes"])
    sweeps[0] += ["Peak device memory"] * on_device
    for sweep in results["sweeps"]:
        sizes = [sweep["host_bytes"], *[sweep["device_bytes"]] * on_device]
        counts = (str(sweep["seeds"]), str(sweep["runs_at_once"]))
        sweeps.append([*counts, _rate(sweep["steps_per_second"]), *map(format_bytes, sizes)])
    return f"{markdown_table(comparison)}\n\n{markdown_table(sweeps)}"


def _settings(task: str, engine: str, quick: bool) -> dict[str, Any]:
    on_cpu = jax.default_backend() == "cpu"
    ppo: Any = PPO() if on_cpu else preset("ppo", "CheetahRun", hardware="accelerator").algorithm
    # As brax's policy is.
    ppo = override(ppo, {"state_dependent_std": True, "decay_steps": 0})
    # Where a reset is costly, a round spans an episode so as to pay for one.
    env: Any = envs.make(task, physics="c")
    steps = env.episode_length if env.task.settle_steps else env.episode_length // 4
    return {
        "task": task,
        "physics": engine,
        "ppo": {one.name: describe(one.value) for one in list_options(ppo)},
        "iterations": 1 if quick else -(-steps // ppo.unroll_length),
        "rounds": _WARM_UP_ROUNDS + (1 if quick else _TIMED_ROUNDS),
    }


def _compare(settings: dict[str, Any], brax: tuple[str, ...] | None) -> dict[str, Any]:
    commands = {"jaxrl": _OUR_WORKER, "engine": _OUR_WORKER, **({"brax": brax} if brax else {})}
    workers: dict[str, Worker] = {}
    sides: dict[str, dict[str, Any]] = {}
    with contextlib.ExitStack() as stack:
        for role, command in commands.items():
            print(f"{settings['task']}: starting {role}", file=sys.stderr)
            worker = Worker(command, {**settings, "role": role})
            workers[role] = stack.enter_context(contextlib.closing(worker))
            reply = worker.reply()
            sides[role] = {key: reply[key] for key in ("versions", "platform") if key in reply}
            if "trained_at" in reply:
                sides[role]["first_update_seconds"] = reply["trained_at"] - worker.started
        print(f"{settings['task']}: timing {settings['rounds']} rounds", file=sys.stderr)
        rounds = [
            {role: worker.time_round() for role, worker in workers.items()}
            for _ in range(settings["rounds"])
        ]
    for role, side in sides.items():
        side["round_seconds"] = [seconds[role] for seconds in rounds[_WARM_UP_ROUNDS:]]
    if brax:
        if sides["brax"]["platform"] != jax.default_backend():
            raise ConfigError(f"brax ran on a {sides['brax']['platform']}, and jaxrl did not.")
        # brax reports only whole epochs, so take off the updates after the first.
        epoch = statistics.median(sides["brax"]["round_seconds"])
        sides["brax"]["first_update_seconds"] -= epoch * (1 - 1 / settings["iterations"])
    return {"settings": settings, **sides}


def _sweep(settings: dict[str, Any], seeds: int) -> dict[str, Any]:
    print(f"{settings['task']}: {seeds} seeds", file=sys.stderr)
    worker = Worker(_OUR_WORKER, {**settings, "role": "sweep", "seeds": seeds})
    with contextlib.closing(worker):
        return {"task": settings["task"], "seeds": seeds, **worker.reply()}


def _task_column(task: dict[str, Any]) -> dict[str, str]:
    settings, ours = task["settings"], task["jaxrl"]
    steps = settings["iterations"] * settings["ppo"]["num_envs"] * settings["ppo"]["unroll_length"]

    def rate(role: str) -> str:
        return _rate(steps / statistics.median(task[role]["round_seconds"]))

    def speedups(role: str) -> list[float]:
        pairs = zip(task[role]["round_seconds"], ours["round_seconds"], strict=True)
        return [theirs / own for theirs, own in pairs]

    column = {
        "Task": settings["task"],
        "jaxrl, steps a second": rate("jaxrl"),
        "Bare engine, steps a second": rate("engine"),
        "Share of the engine's rate": f"{statistics.median(speedups('engine')):.0%}",
        "jaxrl, seconds to the first update": f"{ours['first_update_seconds']:.1f}",
    }
    if "brax" in task:
        ratios, start_up = speedups("brax"), task["brax"]["first_update_seconds"]
        column |= {
            "brax, steps a second": rate("brax"),
            "brax, seconds to the first update": f"{start_up:.1f}",
            "Rate against brax (range over rounds)": (
                f"{statistics.median(ratios):.1f}× ({min(ratios):.1f} to {max(ratios):.1f})"
            ),
            "First update against brax": f"{start_up / ours['first_update_seconds']:.1f}× sooner",
        }
    return column


def _rate(steps_per_second: float) -> str:
    return f"{float(f'{steps_per_second:.3g}'):,.0f}"
