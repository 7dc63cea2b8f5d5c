"""What the benchmarks of scores share: presets trained for their own budget, seed by seed."""

import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path

from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.comparison import cells, conditions, scores, training
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.presets import preset
from jaxrl.reporting.tables import format_number


def train(
    pairs: Iterable[tuple[str, str]], seeds: int, options: Options, *, side_by_side: bool
) -> list[Described]:
    """Each pair is a task and an algorithm."""
    listed = []
    for task, name in pairs:
        found = preset(name, task)
        steps = 1 if options.quick else found.steps
        listed += conditions.compare(task, {name: found.algorithm}, steps, seeds, evaluations=5)
    with tempfile.TemporaryDirectory() as workdir:
        where = conditions.Options(
            scale="cpu", workdir=Path(workdir), tasks=options.tasks, physics=options.physics
        )
        return [describe(*pair) for pair in training.train(listed, where, side_by_side)]


def score_row(sweep: Described, title: str = "Task") -> dict[str, str]:
    """The scores that a preset reached on a task."""
    finals = [seed["returns"][-1] for seed in scores.counted_seeds(sweep)]
    diverged = len(finals) - len(scores.finished_seeds(sweep))
    return {
        title: sweep["env"]["name"],
        "Steps": f"{sweep['steps']:,}",
        "Untrained": cells.untrained(sweep),
        "Mean": cells.estimate(finals),
        "Median": format_number(statistics.median(finals)),
        "Seeds": ", ".join(f"{x:.0f}" for x in finals) + f" ({diverged} diverged)" * bool(diverged),
    }
