"""`jaxrl bench release`: the time to start, and the rate of sweeps, beside the first release's."""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from jaxrl.core.files import format_bytes
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.experiments.benchmarks import Options, peers
from jaxrl.experiments.benchmarks.rates import rate_cell, ratio_cell
from jaxrl.experiments.benchmarks.workers import Worker, ask, take_turns
from jaxrl.experiments.comparison.tables import table_of

TASKS = ("CheetahRun",)

_SCRIPT = "release_worker.py"
_OUR_WORKER = peers.peer_command("jaxrl", _SCRIPT, sys.executable)
_ROUNDS = 3
# Without a warm-up, the first iteration has an update.
_STARTS: dict[str, dict[str, Any]] = {"ppo": {}, "mfpo": {"warmup_steps": 0}}
# Each round spans an episode.
_SWEEPS: dict[str, tuple[int, dict[str, Any]]] = {
    "ppo": (32, {"eval_episodes": 1}),
    "sac": (1000, {"eval_episodes": 1, "eval_diagnostics": False, "warmup_steps": 0}),
}
_SEED_COUNTS = (1, 8)
_MANY_CORES, _MANY_SEEDS = 64, 256


def measure(options: Options) -> dict[str, Any]:
    """Both versions run in this environment, in processes that take turns."""
    peers.refuse_tpu()
    base: dict[str, Any] = {"task": options.tasks[0], "physics": resolve_engine(options.physics)}
    rounds, names = (1, ["ppo"]) if options.quick else (_ROUNDS, None)
    with tempfile.TemporaryDirectory() as scratch:
        release = peers.release_command(_SCRIPT, Path(scratch)) if options.peers else None
        starts = [_time_starts(base, name, release, rounds) for name in names or _STARTS]
        commands = {"jaxrl": _OUR_WORKER, **({"release": release} if release else {})}
        sweeps = []
        for name in names or _SWEEPS:
            iterations, changes = _SWEEPS[name]
            for count in (2,) if options.quick else _SEED_COUNTS:
                settings = base | {"algo": name, "options": changes, "seeds": list(range(count))}
                settings |= {"iterations": 1 if options.quick else iterations, "rounds": rounds}
                sweeps.append({"settings": settings, **take_turns(commands, settings, 0)})
    many = _plan_for_many_cores(base, *((4, 4) if options.quick else (_MANY_CORES, _MANY_SEEDS)))
    return {"starts": starts, "sweeps": sweeps, "many_cores": many}


def tables(results: dict[str, Any]) -> str:
    """Times and rates are medians over rounds, and ratios are medians of the rounds' own ratios."""
    starts = table_of(map(_start_cells, results["starts"]))
    sweeps = table_of(map(_sweep_cells, results["sweeps"]))
    many = results["many_cores"]
    return (
        f"{starts}\n\n{sweeps}\n\n"
        f"Planned for {many['cores']} cores, {many['seeds']} seeds of PPO train in "
        f"{many['batches']} batches of {many['width']} at once, and the process peaks at "
        f"{format_bytes(many['host_bytes'])}."
    )


def _time_starts(
    base: dict[str, Any], name: str, release: tuple[str, ...] | None, rounds: int
) -> dict[str, Any]:
    """The repeated command has another seed and another learning rate."""

    def seconds(command: tuple[str, ...], cache: str, seed: int) -> float:
        changes = _STARTS[name] | {"learning_rate": 1e-3 / (seed + 1)}
        settings = base | {"algo": name, "options": changes, "seeds": [seed], "iterations": 1}
        with contextlib.closing(Worker(command, settings, cache)) as worker:
            return float(worker.reply()["trained_at"] - worker.started)

    sides = {"release": (release, 0), "cold": (_OUR_WORKER, 0), "repeated": (_OUR_WORKER, 1)}
    times: dict[str, list[float]] = {}
    for _ in range(rounds):
        print(f"{base['task']}: starting {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as cache:
            for side, (command, seed) in sides.items():
                if command:
                    times.setdefault(side, []).append(seconds(command, cache, seed))
    return {"algo": name, **times}


def _plan_for_many_cores(base: dict[str, Any], cores: int, seeds: int) -> dict[str, Any]:
    """It shows the memory that so many cores would take, and nothing about their speed."""
    print(f"{base['task']}: {seeds} seeds, as on {cores} cores", file=sys.stderr)
    settings = base | {"algo": "ppo", "options": _SWEEPS["ppo"][1], "seeds": list(range(seeds))}
    measured = ask(_OUR_WORKER, settings | {"iterations": 2, "cores": cores})
    return {"cores": cores, "seeds": seeds, **measured}


def _start_cells(start: dict[str, Any]) -> dict[str, str]:
    sides = {"release": "Release", "cold": "Cold", "repeated": "Repeated"}
    cells = {"First update": f"`{start['algo']}`"}
    cells |= {f"{sides[x]}, s": f"{statistics.median(start[x]):.1f}" for x in sides if x in start}
    for side in ("cold", "repeated") if "release" in start else ():
        cells[f"{sides[side]} against the release"] = ratio_cell(start[side], start["release"], 2)
    return cells | {"Repeated against cold": ratio_cell(start["repeated"], start["cold"], 2)}


def _sweep_cells(sweep: dict[str, Any]) -> dict[str, str]:
    settings = sweep["settings"]
    steps = len(settings["seeds"]) * settings["iterations"] * sweep["jaxrl"]["score"]
    seconds = {x: sweep[x]["round_seconds"] for x in ("release", "jaxrl") if x in sweep}
    cells = {"Training": f"`{settings['algo']}`", "Seeds": str(len(settings["seeds"]))}
    for side, rounds in seconds.items():
        label = "Release" if side == "release" else "Now"
        cells[f"{label}, steps a second"] = rate_cell(steps, rounds)
    if "release" in seconds:
        cells["Rate against the release"] = ratio_cell(seconds["release"], seconds["jaxrl"], 2)
    return cells
