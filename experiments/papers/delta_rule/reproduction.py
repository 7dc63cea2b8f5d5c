"""`jaxrl reproduce delta_rule`: regression and MQAR with and without preconditioning, and a cue."""

import itertools
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.core import StorageError, config, files
from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.tables import Row, markdown_table, table_of, task_tables
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.papers.delta_rule import mqar, regression
from jaxrl.experiments.papers.delta_rule.mqar import Mqar
from jaxrl.experiments.presets import preset
from jaxrl.kernels.delta.layers import Rule
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_number

_CUE, _MQAR, _REGRESSION = "CueRecall", "MQAR", "Regression"
OTHER_TASKS = _REGRESSION, _MQAR
_MEMORIES = {"ppo_delta": "Delta rule", "ppo_gru": "GRU", "ppo": "No memory"}
_SEEDS = {"smoke": 2, "cpu": 3, "paper": 3}
_REGRESSION_SEEDS = 20
_SMALL = Mqar(
    vocabulary=64,
    length=64,
    pairs=16,
    width=32,
    key_size=8,
    hidden_ratio=2,
    batch_size=32,
    updates=3000,
)
_LARGE = _SMALL.replace(
    vocabulary=8192, width=128, key_size=64, hidden_ratio=4, batch_size=256, updates=22_500
)
_PAPER_TASKS = (64, 512), (64, 1024), (64, 2048), (128, 1024), (256, 1024), (256, 2048)
# The sizes, the rules and the learning rates.
MQAR_GRIDS: dict[str, tuple[Sequence[Mqar], Sequence[Rule], Sequence[float]]] = {
    "smoke": ([_SMALL.replace(length=8, pairs=2, updates=2)], ("dn", "pdn"), (1e-2,)),
    "cpu": ([_SMALL], ("dn", "pdn"), (5e-3, 1e-2)),
    "paper": (
        [_LARGE.replace(pairs=pairs, length=length) for pairs, length in _PAPER_TASKS],
        ("dn", "pdn", "gdn", "pgdn"),
        (1e-3, 3.2e-3, 1e-2, 3.2e-2),
    ),
}


def conditions(scale: str) -> list[Condition]:
    """PPO with each memory and with none, at one budget."""
    listed = []
    for name, label in _MEMORIES.items():
        found = preset(name, _CUE, hardware="accelerator" if scale == "paper" else "cpu")
        algorithm, steps = found.algorithm, found.steps
        if scale == "smoke":
            algorithm, steps = algorithm.replace(num_envs=2, batch_size=128, eval_episodes=2), 256
        listed += compare(_CUE, {label: algorithm}, steps, _SEEDS[scale])
    return listed


def measure(options: Options) -> dict[str, Any]:
    """Each finished run of MQAR is stored, so that a repeated command skips it."""
    results: dict[str, Any] = {"regression": [], "mqar": []}
    if _REGRESSION in options.tasks:
        results["regression"] = regression.measure(_REGRESSION_SEEDS)
    results["conditions"] = [describe(*pair) for pair in train(conditions(options.scale), options)]
    if _MQAR in options.tasks:
        seeds = range(_SEEDS[options.scale])
        for sizes, rule, rate in itertools.product(*MQAR_GRIDS[options.scale]):
            runs = [_stored_run(options.workdir / _MQAR, sizes, rule, rate, x) for x in seeds]
            results["mqar"].append(
                {"sizes": config.describe(sizes), "rule": rule, "rate": rate, "seeds": runs}
            )
    return results


def _stored_run(folder: Path, sizes: Mqar, rule: Rule, rate: float, seed: int) -> dict[str, Any]:
    path = folder / f"{sizes.pairs}_pairs_{sizes.length}_tokens_{rule}_{rate:g}_seed_{seed}.json"
    if not path.exists():
        print(f"{_MQAR}: {path.stem}", file=sys.stderr)
        files.check_writable(path)
        run = mqar.train(sizes, rule, rate, seed)
        files.write_document(path, {"sizes": config.describe(sizes), "run": run})
    stored = files.read_document(path, "sizes", "run")
    if stored["sizes"] != config.describe(sizes):
        raise StorageError(f"{path} is of other sizes than this scale's. Move it away.")
    return dict(stored["run"])


def tables(results: dict[str, Any]) -> str:
    """One for each task that was chosen."""
    parts = _regression_table(results["regression"]) if results["regression"] else []
    for _, group in itertools.groupby(results["mqar"], lambda one: one["sizes"]):
        parts += _mqar_table(list(group))
    if results["conditions"]:
        parts.append(task_tables(results["conditions"], _cue_row))
    return "\n\n".join(parts)


def _cue_row(condition: Described) -> Row:
    return {
        "Memory": cells.label(condition),
        "Untrained": cells.untrained(condition),
        "Return": cells.final(condition),
        "Seeds": ", ".join(map(format_number, scores.final_values(condition))),
    }


def _regression_table(measured: list[dict[str, Any]]) -> list[str]:
    rows: dict[tuple[str, str], list[str]] = {}
    for one in measured:
        error = cells.estimate(regression.late_errors(one))
        rows.setdefault((one["rule"].upper(), f"{one['beta']:g}"), []).append(error)
    header = ["Rule", "β", *dict.fromkeys(f"Error, {x['keys']} keys" for x in measured)]
    return [
        f"**Online regression**, {len(measured[0]['errors'])} seeds",
        markdown_table([header, *([*name, *errors] for name, errors in rows.items())]),
    ]


def _final_accuracies(one: dict[str, Any]) -> list[float]:
    return [100 * seed["accuracies"][-1] for seed in one["seeds"]]


def _mqar_table(group: list[dict[str, Any]]) -> list[str]:
    title = "**MQAR**, {pairs} pairs in {length:,} tokens, {updates:,} updates"
    rows = (
        {
            "Rule": one["rule"].upper(),
            "Rate": f"{one['rate']:g}",
            "Accuracy, %": cells.estimate(_final_accuracies(one)),
            "Seeds": ", ".join(map(format_number, _final_accuracies(one))),
        }
        for one in group
    )
    return [title.format(**group[0]["sizes"]), table_of(rows)]


def figure(results: dict[str, Any]) -> Figure:
    """Errors on uneven keys, each rule's best rate on the last size of MQAR, and returns."""
    painters = {"regression": _draw_regression, "mqar": _draw_mqar, "conditions": _draw_cue}
    chosen = [name for name in painters if results[name]]
    made, places = panels.grid(len(chosen), len(chosen), (4, 3.2))
    for axes, name in zip(places, chosen, strict=True):
        painters[name](axes, results[name])
    return made


def _draw_regression(axes: Axes, measured: list[dict[str, Any]]) -> None:
    curves = {}
    for one in measured[:2]:
        points = np.transpose(one["errors"])
        middles = (np.arange(len(points)) + 0.5) * regression.LENGTH / len(points)
        curves[one["rule"].upper()] = dict(zip(middles, map(mean, points), strict=True))
    panels.draw_curves(axes, curves)
    axes.set(title="Online regression", xlabel="tokens", ylabel="squared error", yscale="log")


def _draw_mqar(axes: Axes, measured: list[dict[str, Any]]) -> None:
    last, curves = [one for one in measured if one["sizes"] == measured[-1]["sizes"]], {}
    for rule, group in itertools.groupby(last, lambda one: one["rule"]):
        best = max(group, key=lambda one: statistics.fmean(_final_accuracies(one)))
        points = map(mean, np.transpose([seed["accuracies"] for seed in best["seeds"]]))
        label = f"{rule.upper()}, {best['rate']:g}"
        curves[label] = dict(zip(best["seeds"][0]["updates"], points, strict=True))
    panels.draw_curves(axes, curves)
    axes.set(title=_MQAR, xlabel="updates", ylabel="accuracy", ylim=(0, 1.02))


def _draw_cue(axes: Axes, described: list[Described]) -> None:
    panels.draw_means(axes, described, title=_CUE, ylim=(0, 1.02))
