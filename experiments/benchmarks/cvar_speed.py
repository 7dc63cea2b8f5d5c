"""`jaxrl bench cvar`: time and memory against the grid's size, and a sweep beside NumPy."""

import statistics
import sys
from typing import Any

import numpy as np

from jaxrl.core.files import format_bytes
from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.peers import refuse_tpu
from jaxrl.experiments.benchmarks.rates import format_rate, rate_cell, ratio_cell
from jaxrl.experiments.benchmarks.workers import ask, own_command, take_turns
from jaxrl.experiments.comparison import cells
from jaxrl.experiments.comparison.tables import Row, table_of
from jaxrl.reporting.tables import format_number

TASKS = ALLOWED_TASKS = ("CraterWalk",)

_WORKER = own_command("cvar_worker")
_GRID_SIZES = (30_001, 100_001, 300_001)
_SWEEP = {"seeds": 64, "grid_size": 5001, "steps": 16_384, "rounds": 3}
_QUICK_SWEEP = {"seeds": 2, "grid_size": 11, "steps": 1024, "rounds": 1}
_SIDES = {"jaxrl": "jaxrl", "numpy": "NumPy", "numpy_pool": "NumPy, a process for each core"}
_COSTS = ("solve_seconds", "solve_bytes", "transition_seconds", "learning_bytes")


def measure(options: Options) -> dict[str, Any]:
    """Every grid has a process of its own, so that its peak memory is its own."""
    refuse_tpu()
    roles = list(_SIDES) if options.peers else ["jaxrl"]
    measured = []
    for task in options.tasks:
        sizes = (11, 21) if options.quick else _GRID_SIZES
        grids = [_measure_grid(task, size, options.quick) for size in sizes]
        settings = {"task": task, **(_QUICK_SWEEP if options.quick else _SWEEP)}
        sides = take_turns(dict.fromkeys(roles, _WORKER), settings, 0)
        measured.append({"task": task, "grids": grids, "sweep": {"settings": settings, **sides}})
    return {"tasks": measured}


def tables(results: dict[str, Any]) -> str:
    """Times are medians over rounds."""
    parts = []
    for task in results["tasks"]:
        sweep = "**{task}**, {seeds} seeds of {steps:,} steps, {grid_size:,} budgets"
        parts += [f"**{task['task']}**, by the size of the grid", _grid_table(task["grids"])]
        parts += [sweep.format(**task["sweep"]["settings"]), _sweep_table(task["sweep"])]
    return "\n\n".join(parts)


def _measure_grid(task: str, size: int, quick: bool) -> dict[str, Any]:
    print(f"{task}: timing {size:,} budgets", file=sys.stderr)
    settings = {"task": task, "role": "grid", "grid_size": size, "rounds": 1 if quick else 3}
    return {"grid_size": size, **ask(_WORKER, settings | {"iterations": 2})}


def _grid_table(grids: list[dict[str, Any]]) -> str:
    sizes = [grid["grid_size"] for grid in grids]
    costs = [
        [grid["bounds"][1] - grid["bounds"][0], *(np.median(grid[name]) for name in _COSTS)]
        for grid in grids
    ]
    rows = [
        {
            "Budgets": f"{size:,}",
            "Bracket's width at α = 0.1": format_number(width),
            "Value iteration, s": format_number(solving),
            "Its peak memory": format_bytes(int(round(peak, -6))),
            "Q-learning, µs a step": format_rate(1e6 * learning),
            "Its state and buffers": format_bytes(int(round(state, -5))),
        }
        for size, (width, solving, peak, learning, state) in zip(sizes, costs, strict=True)
    ]
    powers = (
        f"{np.polyfit(np.log(sizes), np.log(column), 1)[0]:.2f}" if min(column) > 0 else "-"
        for column in np.transpose(costs)
    )
    return table_of([*rows, dict(zip(rows[0], ["Fitted power of the size", *powers], strict=True))])


def _sweep_table(sweep: dict[str, Any]) -> str:
    steps, own = sweep["settings"]["seeds"] * sweep["settings"]["steps"], sweep["jaxrl"]

    def row(role: str) -> Row:
        seconds, is_own = sweep[role]["round_seconds"], role == "jaxrl"
        speed = "" if is_own else ratio_cell(seconds, own["round_seconds"], 1)
        return {
            "Program": _SIDES[role],
            "Seconds": format_number(statistics.median(seconds)),
            "Steps a second": rate_cell(steps, seconds),
            "Speed of jaxrl (range over rounds)": speed,
            "Seconds with start-up": format_number(own["first_update_seconds"]) if is_own else "",
            "Mean error of Q": cells.estimate(sweep[role]["score"]),
        }

    return table_of(row(role) for role in _SIDES if role in sweep)
