"""The rules on MQAR: each scale's sizes, its stored runs and its table."""

import functools
import itertools
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxrl.core import StorageError, config, files
from jaxrl.experiments.comparison import cells, panels
from jaxrl.experiments.comparison.tables import table_of
from jaxrl.experiments.papers.delta_rule import mqar, pairs
from jaxrl.experiments.papers.delta_rule.mqar import Mqar
from jaxrl.kernels.delta.layers import Rule
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_number

TASK = "MQAR"


class Grid(NamedTuple):
    """Every combination is a run. The sizes are those of the plain rules."""

    sizes: Sequence[Mqar]
    rules: Sequence[Rule]
    rates: Sequence[float]
    num_seeds: int


_SMALL = Mqar(
    vocabulary=64,
    length=64,
    pairs=16,
    width=32,
    key_size=12,
    mlp_size=32,
    batch_size=16,
    updates=4000,
)
_LARGE = _SMALL.replace(
    vocabulary=8192, width=128, key_size=64, mlp_size=512, batch_size=256, updates=22_500
)
_PAPER_TASKS = (64, 512), (64, 1024), (64, 2048), (128, 1024), (256, 1024), (256, 2048)
GRIDS = {
    "smoke": Grid([_SMALL.replace(length=8, pairs=2, updates=2)], pairs.RULES[:2], (1e-2,), 2),
    "cpu": Grid([_SMALL], pairs.RULES, (3e-3,), 5),
    "paper": Grid(
        [_LARGE.replace(pairs=count, length=length) for count, length in _PAPER_TASKS],
        pairs.RULES[:4],  # The paper runs no KDA on MQAR.
        (1e-3, 3.2e-3, 1e-2, 3.2e-2),
        5,
    ),
}


@functools.cache
def matched(sizes: Mqar, rule: Rule) -> Mqar:
    """With a SwiGLU narrow enough to pay for the preconditioner's weights."""

    def count(rule: Rule, size: int) -> int:
        return mqar.num_parameters(sizes.replace(mlp_size=size), rule)

    return sizes.replace(mlp_size=pairs.matched_mlp_size(rule, sizes.mlp_size, count))


def measure(scale: str, workdir: Path) -> list[dict[str, Any]]:
    """Each finished run is stored, so that a repeated command skips it."""
    grid, measured = GRIDS[scale], []
    for plain, rate, rule in itertools.product(grid.sizes, grid.rates, grid.rules):
        sizes = matched(plain, rule)
        runs = [_stored_run(workdir / TASK, sizes, rule, rate, x) for x in range(grid.num_seeds)]
        settings = {"sizes": config.describe(sizes), "rule": rule, "rate": rate}
        measured.append(settings | {"weights": mqar.num_parameters(sizes, rule), "seeds": runs})
    return measured


def _stored_run(folder: Path, sizes: Mqar, rule: Rule, rate: float, seed: int) -> dict[str, Any]:
    task, weights = f"{sizes.pairs}_pairs_{sizes.length}_tokens", mqar.num_parameters(sizes, rule)
    path = folder / f"{task}_{rule}_{weights}_weights_{rate:g}_seed_{seed}.json"
    if not path.exists():
        print(f"{TASK}: {path.stem}", file=sys.stderr)
        files.check_writable(path)
        run = mqar.train(sizes, rule, rate, seed)
        files.write_document(path, {"sizes": config.describe(sizes), "run": run})
    stored = files.read_document(path, "sizes", "run")
    if stored["sizes"] != config.describe(sizes):
        raise StorageError(f"{path} is of other sizes than this scale's. Move it away.")
    return dict(stored["run"])


def tables(measured: list[dict[str, Any]]) -> str:
    """One for each size of the task and each rate."""
    groups = itertools.groupby(measured, lambda one: (_task(one), one["rate"]))
    return "\n\n".join(_table(list(group)) for _, group in groups)


def _task(one: dict[str, Any]) -> str:
    return "{pairs} pairs in {length:,} tokens, {updates:,} updates".format(**one["sizes"])


def _final_accuracies(one: dict[str, Any]) -> list[float]:
    return [100 * seed["accuracies"][-1] for seed in one["seeds"]]


def _table(group: list[dict[str, Any]]) -> str:
    accuracies = {one["rule"]: _final_accuracies(one) for one in group}
    rows = (
        {
            "Rule": one["rule"].upper(),
            "Weights": f"{one['weights']:,}",
            "Accuracy, %": cells.estimate(accuracies[one["rule"]]),
            "Change": pairs.change(one["rule"], accuracies),
            "Seeds": ", ".join(map(format_number, accuracies[one["rule"]])),
        }
        for one in group
    )
    return f"**{TASK}**, {_task(group[0])} at a rate of {group[0]['rate']:g}\n\n{table_of(rows)}"


def draw(axes: Axes, measured: list[dict[str, Any]]) -> None:
    """Each rule at its best rate, on the last size."""
    last, curves = [one for one in measured if _task(one) == _task(measured[-1])], {}
    for rule in dict.fromkeys(one["rule"] for one in last):
        own = (one for one in last if one["rule"] == rule)
        best = max(own, key=lambda one: statistics.fmean(_final_accuracies(one)))
        points = map(mean, np.transpose([seed["accuracies"] for seed in best["seeds"]]))
        label = f"{rule.upper()}, {best['rate']:g}"
        curves[label] = dict(zip(best["seeds"][0]["updates"], points, strict=True))
    panels.draw_curves(axes, curves)
    axes.set(title=TASK, xlabel="updates", ylabel="accuracy", ylim=(0, 1.02))
