"""`jaxrl bench mean_field`: the games' steps, RSPG's updates, and the solvers beside MFGLib."""

import statistics
import sys
from typing import Any

from jaxrl import envs
from jaxrl.core.files import format_bytes
from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.peers import peer_command, refuse_tpu
from jaxrl.experiments.benchmarks.rates import ratio_cell
from jaxrl.experiments.benchmarks.workers import ask, own_command, take_turns
from jaxrl.experiments.comparison.tables import table_of
from jaxrl.mean_field import RSPG

TASKS = ALLOWED_TASKS = ("LinearQuadratic", "BeachBar", "Macroeconomy")

# Of CWibault/mfax at commit e22ab46, on 2 AMD EPYC cores. It has no licence, so it is not run here.
# The economy was timed on a busy machine, so its figures are CPU seconds.
_RECORDED: dict[str, dict[str, Any]] = {
    "LinearQuadratic": {"paths": 8, "step": 24e-6, "update_seconds": 0.16, "bytes": 1.0e9},
    "BeachBar": {"paths": 128, "step": 28e-6, "update_seconds": 2.1, "bytes": 2.6e9},
    "Macroeconomy": {"paths": 8, "step": 1.4e-3, "update_cpu_seconds": 17, "bytes": 6.0e9},
}
_TEN_TIMES_THE_STATES = {
    "LinearQuadratic": {"num_states": 990},
    "Macroeconomy": {"wealth_points": 2000},
}
_SOLVERS = {"fictitious_play": "Fictitious play", "omd": "Online mirror descent"}
_CLASSIC_SIZES = ({"num_states": 10, "horizon": 11}, {"num_states": 100, "horizon": 31})
_OWN_WORKER = own_command("mean_field_worker")
_QUICK_NETWORK = {"embedding_size": 2, "hidden_sizes": [2], "memory_size": 2}


def measure(options: Options) -> dict[str, Any]:
    """Every measurement has a process of its own, so that its peak memory is its own."""
    refuse_tpu()
    commands = {"jaxrl": _OWN_WORKER}
    if options.peers:
        commands["mfglib"] = peer_command("mfglib", "mfglib_worker.py", options.peer_python)
    games = [_measure_game(task, options.quick) for task in options.tasks]
    shared = {"learning_rate": 0.1, "iterations": 30, "rounds": 2 if options.quick else 6}
    solvers = []
    for sizes in _CLASSIC_SIZES[: 1 if options.quick else None]:
        for solver in _SOLVERS:
            settings = {"task": "ClassicBeachBar", "options": sizes, "solver": solver, **shared}
            solvers.append({"settings": settings, **take_turns(commands, settings, 1)})
    return {"games": games, "solvers": solvers}


def tables(results: dict[str, Any]) -> str:
    """Times are medians over rounds."""
    games = results["games"]
    groups = [
        [_step_row(game) for game in games],
        [_update_row(game, update) for game in games for update in game["updates"]],
        [_solver_row(solver) for solver in results["solvers"]],
    ]
    return "\n\n".join(map(table_of, groups))


def _measure_game(task: str, quick: bool) -> dict[str, Any]:
    shortened = {"horizon": 3} if quick else {}

    def run(role: str, options: dict[str, Any], **settings: Any) -> dict[str, Any]:
        print(f"{task}: timing {role}", file=sys.stderr)
        settings |= {"task": task, "role": role, "options": options | shortened}
        settings["rounds"] = 1 if quick else 3 if options else 7
        return {"settings": settings, **ask(_OWN_WORKER, settings)}

    def updates(options: dict[str, Any], enumerated: bool) -> dict[str, Any]:
        rspg = {"num_envs": _RECORDED[task]["paths"], "enumerate_noise": enumerated}
        rspg |= _QUICK_NETWORK if quick else {}
        game = envs.make(task, **options)
        sizes = {"states": game.num_states, "paths": RSPG(**rspg).count_training_paths(game)}
        return {**sizes, **run("updates", options, rspg=rspg)}

    measured = [updates({}, enumerated=False)]
    if envs.make(task).list_noise():
        measured.append(updates({}, enumerated=True))
    if task in _TEN_TIMES_THE_STATES:
        measured.append(updates(_TEN_TIMES_THE_STATES[task], enumerated=False))
    return {"task": task, "steps": run("steps", {}, population_size=10_000), "updates": measured}


def _milliseconds(seconds: list[float]) -> str:
    return f"{float(f'{1000 * statistics.median(seconds):.3g}'):,g}"


def _step_row(game: dict[str, Any]) -> dict[str, str]:
    exact, recorded = game["steps"]["exact_step_seconds"], _RECORDED[game["task"]]["step"]
    return {
        "Game": game["task"],
        "Exact step, ms": _milliseconds(exact),
        "Speed against the recorded figure": ratio_cell(recorded, exact, 1),
        "Step of 10,000 agents, ms": _milliseconds(game["steps"]["sampled_step_seconds"]),
    }


def _update_row(game: dict[str, Any], update: dict[str, Any]) -> dict[str, str]:
    recorded, default, settings = _RECORDED[game["task"]], game["updates"][0], update["settings"]
    peak = max(update["host_bytes"], update["device_bytes"] or 0)
    if update["states"] == default["states"]:
        clock = "update_seconds" if "update_seconds" in recorded else "update_cpu_seconds"
        speed = ratio_cell(recorded[clock], update[clock], 1)
        speed += " in CPU time" * (clock == "update_cpu_seconds")
        memory = f"{peak / recorded['bytes']:.0%}"
    else:
        larger, smaller = (statistics.median(x["update_seconds"]) for x in (update, default))
        speed = f"takes {larger / smaller:.1f}× the time of {default['states']:,} states"
        memory = ""
    kind = "all" if settings["rspg"]["enumerate_noise"] else "drawn"
    return {
        "Game": game["task"],
        "States": f"{update['states']:,}",
        "Paths": f"{update['paths']}, {kind}",
        "RSPG update, ms": _milliseconds(update["update_seconds"]),
        "CPU ms": _milliseconds(update["update_cpu_seconds"]),
        "Speed against the recorded figure": speed,
        "Peak memory": format_bytes(round(peak, -7)),
        "Share of the recorded peak": memory,
        "Compiling, s": f"{update['compile_seconds']:.0f}",
    }


def _solver_row(solver: dict[str, Any]) -> dict[str, str]:
    settings, own = solver["settings"], solver["jaxrl"]["round_seconds"]
    sides = {name: solver[name.lower()] for name in ("jaxrl", "MFGLib") if name.lower() in solver}
    row = {
        "Solver on ClassicBeachBar": _SOLVERS[settings["solver"]],
        "States, horizon": "{num_states}, {horizon}".format(**settings["options"]),
    }
    for name, side in sides.items():
        seconds = [x / settings["iterations"] for x in side["round_seconds"]]
        row[f"{name}, ms an iteration"] = _milliseconds(seconds)
    if "mfglib" in solver:
        row["Speed against MFGLib"] = ratio_cell(solver["mfglib"]["round_seconds"], own, 0)
    row["Final exploitability"] = " and ".join(f"{side['score']:.4g}" for side in sides.values())
    return row
