"""`jaxrl bench cvar`: time and memory against the grid's size, and a sweep beside NumPy."""

import contextlib
import statistics
import sys
from typing import Any

import numpy as np

from jaxrl.core.files import format_bytes
from jaxrl.experiments.benchmarks import Options, format_rate, format_ratios, markdown_table
from jaxrl.experiments.benchmarks.peers import refuse_tpu
from jaxrl.experiments.benchmarks.workers import Worker, take_turns
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate, format_number

TASKS = ALLOWED_TASKS = ("CraterWalk",)

_WORKER = (sys.executable, "-m", f"{__package__}.cvar_worker")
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
        settings = task["sweep"]["settings"]
        parts += [
            f"**{task['task']}**, by the size of the grid",
            _grid_table(task["grids"]),
            "**{task}**, {seeds} seeds of {steps:,} steps, {grid_size:,} budgets".format(
                **settings
            ),
            _sweep_table(task["sweep"]),
        ]
    return "\n\n".join(parts)


def _measure_grid(task: str, size: int, quick: bool) -> dict[str, Any]:
    print(f"{task}: timing {size:,} budgets", file=sys.stderr)
    settings = {"task": task, "role": "grid", "grid_size": size, "rounds": 1 if quick else 3}
    with contextlib.closing(Worker(_WORKER, settings | {"iterations": 2})) as worker:
        return {"grid_size": size, **worker.reply()}


def _grid_table(grids: list[dict[str, Any]]) -> str:
    costs = np.array([[np.median(grid[name]) for name in _COSTS] for grid in grids])
    header = [
        *("Budgets", "Bracket's width at α = 0.1", "Value iteration, s", "Its peak memory"),
        *("Q-learning, µs a step", "Its state and buffers"),
    ]
    rows = [
        [
            f"{grid['grid_size']:,}",
            format_number(grid["bounds"][1] - grid["bounds"][0]),
            format_number(solving),
            format_bytes(int(round(solving_bytes, -6))),
            format_rate(1e6 * learning),
            format_bytes(int(round(learning_bytes, -5))),
        ]
        for grid, (solving, solving_bytes, learning, learning_bytes) in zip(
            grids, costs, strict=True
        )
    ]
    sizes = np.log([grid["grid_size"] for grid in grids])
    widths = [grid["bounds"][1] - grid["bounds"][0] for grid in grids]
    powers = [
        f"{np.polyfit(sizes, np.log(column), 1)[0]:.2f}" if min(column) > 0 else "-"
        for column in (widths, *costs.T)
    ]
    return markdown_table([header, *rows, ["Fitted power of the size", *powers]])


def _sweep_table(sweep: dict[str, Any]) -> str:
    steps, own = sweep["settings"]["seeds"] * sweep["settings"]["steps"], sweep["jaxrl"]
    rows = [
        [
            *("Program", "Seconds", "Steps a second", "Speed of jaxrl (range over rounds)"),
            *("Seconds with start-up", "Mean error of Q"),
        ]
    ]
    for role, label in _SIDES.items():
        if side := sweep.get(role):
            seconds = statistics.median(side["round_seconds"])
            pairs = zip(side["round_seconds"], own["round_seconds"], strict=True)
            ratios = format_ratios([theirs / ours for theirs, ours in pairs], 1)
            rows.append(
                [
                    *(label, format_number(seconds), format_rate(steps / seconds)),
                    "" if side is own else ratios,
                    format_number(side["first_update_seconds"]) if side is own else "",
                    format_estimate(mean(side["score"])),
                ]
            )
    return markdown_table(rows)
