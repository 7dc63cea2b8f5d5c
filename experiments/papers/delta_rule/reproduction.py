"""`jaxrl reproduce delta_rule`: each rule with and without preconditioning, and as a memory."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.tables import Row, markdown_table, task_tables
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.papers.delta_rule import language, recall, regression
from jaxrl.experiments.presets import preset
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_number

_CUE, _REGRESSION = "CueRecall", "Regression"
OTHER_TASKS = _REGRESSION, recall.TASK
_MEMORIES = {"ppo_delta": "Delta rule", "ppo_gru": "GRU", "ppo": "No memory"}
_CUE_SEEDS = {"smoke": 2, "cpu": 3, "paper": 3}
_REGRESSION_SEEDS = 20


def conditions(scale: str) -> list[Condition]:
    """The language models, then the agents."""
    return language.conditions(scale) + _agents(scale)


def _agents(scale: str) -> list[Condition]:
    """PPO with each memory and with none, at one budget."""
    listed = []
    for name, label in _MEMORIES.items():
        found = preset(name, _CUE, hardware="accelerator" if scale == "paper" else "cpu")
        algorithm, steps = found.algorithm, found.steps
        if scale == "smoke":
            algorithm, steps = algorithm.replace(num_envs=2, batch_size=128, eval_episodes=2), 256
        listed += compare(_CUE, {label: algorithm}, steps, _CUE_SEEDS[scale])
    return listed


def measure(options: Options) -> dict[str, Any]:
    """The language models come first, since they may refuse the user's text."""
    results: dict[str, Any] = {
        "conditions": language.measure(options),
        "regression": [],
        "mqar": [],
    }
    results["conditions"] += [describe(*pair) for pair in train(_agents(options.scale), options)]
    if _REGRESSION in options.tasks:
        results["regression"] = regression.measure(_REGRESSION_SEEDS)
    if recall.TASK in options.tasks:
        results["mqar"] = recall.measure(options.scale, options.workdir)
    return results


def tables(results: dict[str, Any]) -> str:
    """One for each task that was chosen."""
    writers = language.table, recall.tables, _regression_table, _cue_table
    return "\n\n".join(write(x) for write, x in zip(writers, _parts(results), strict=True) if x)


def figure(results: dict[str, Any]) -> Figure:
    """A panel for each of them."""
    painters = language.draw, recall.draw, _draw_regression, _draw_cue
    chosen = [(paint, x) for paint, x in zip(painters, _parts(results), strict=True) if x]
    made, places = panels.grid(len(chosen), min(len(chosen), 2), (4.5, 3.4))
    for axes, (paint, part) in zip(places, chosen, strict=True):
        paint(axes, part)
    return made


def _parts(results: dict[str, Any]) -> list[list[dict[str, Any]]]:
    models = [one for one in results["conditions"] if one["task"] != _CUE]
    agents = [one for one in results["conditions"] if one["task"] == _CUE]
    return [models, results["mqar"], results["regression"], agents]


def _cue_table(described: list[Described]) -> str:
    return task_tables(described, _cue_row)


def _cue_row(condition: Described) -> Row:
    return {
        "Memory": cells.label(condition),
        "Untrained": cells.untrained(condition),
        "Return": cells.final(condition),
        "Seeds": ", ".join(map(format_number, scores.final_values(condition))),
    }


def _regression_table(measured: list[dict[str, Any]]) -> str:
    rows: dict[tuple[str, str], list[str]] = {}
    for one in measured:
        error = cells.estimate(regression.late_errors(one))
        rows.setdefault((one["rule"].upper(), f"{one['beta']:g}"), []).append(error)
    header = ["Rule", "β", *dict.fromkeys(f"Error, {x['keys']} keys" for x in measured)]
    table = markdown_table([header, *([*name, *errors] for name, errors in rows.items())])
    return f"**Online regression**, {len(measured[0]['errors'])} seeds\n\n{table}"


def _draw_regression(axes: Axes, measured: list[dict[str, Any]]) -> None:
    curves = {}
    for one in measured[:2]:
        points = np.transpose(one["errors"])
        middles = (np.arange(len(points)) + 0.5) * regression.LENGTH / len(points)
        curves[one["rule"].upper()] = dict(zip(middles, map(mean, points), strict=True))
    panels.draw_curves(axes, curves)
    axes.set(title="Online regression", xlabel="tokens", ylabel="squared error", yscale="log")


def _draw_cue(axes: Axes, described: list[Described]) -> None:
    panels.draw_means(axes, described, title=_CUE, ylim=(0, 1.02))
