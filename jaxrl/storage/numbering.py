"""Which seed and which configuration each run of a sweep has, according to its `config.json`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

RUNS = "runs"
"""The entry of a sweep whose runs are not numbered seed by seed, because it has grown."""


def configurations(sweep: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The swept values of each, from a grid or from a list."""
    if not isinstance(sweep, Mapping):
        return [dict(entry) for entry in sweep]
    return [dict(zip(sweep, x, strict=True)) for x in itertools.product(*sweep.values())]


def runs(config: Mapping[str, Any]) -> list[tuple[int, int]]:
    """By run: its seed, and its index in `configurations`."""
    if RUNS in config:
        return [(seed, index) for seed, index in config[RUNS]]
    return list(itertools.product(config["seeds"], range(len(configurations(config["sweep"])))))
