"""`jaxrl reproduce dqn`: double against plain targets, by their returns and their values."""

from typing import Any

from matplotlib.figure import Figure

from jaxrl.core import ConfigError
from jaxrl.experiments.comparison import cells, panels
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.tables import Row, task_tables
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.presets import preset

_TASK, _VALUE = "CartPole-v1", "critic/value"


def conditions(scale: str) -> list[Condition]:
    """Both have the task's CPU preset."""
    if scale == "paper":
        raise ConfigError(
            "DQN has no paper scale, since jaxrl has no Atari games. Use --scale=cpu."
        )
    found = preset("dqn", _TASK, hardware="cpu")
    double, steps, seeds = found.algorithm, found.steps, 10
    if scale == "smoke":
        double, steps, seeds = double.replace(warmup_steps=16, replay_size=64), 64, 2
    both = {"Double targets": double, "Plain targets": double.replace(double_q=False)}
    return compare(_TASK, both, steps, seeds)


def measure(options: Options) -> dict[str, Any]:
    """Trains the conditions."""
    trained = train(conditions(options.scale), options)
    return {"conditions": [describe(*x, finals=[_VALUE], series=[_VALUE]) for x in trained]}


def tables(results: dict[str, Any]) -> str:
    """The final returns, and the final mean value of replayed actions."""

    def row(condition: Described) -> Row:
        return {
            "DQN": cells.label(condition),
            "Untrained": cells.untrained(condition),
            "Return": cells.final(condition),
            "Median": cells.median(condition),
            "Mean Q": cells.final(condition, _VALUE),
        }

    return task_tables(results["conditions"], row)


def figure(results: dict[str, Any]) -> Figure:
    """The same two over training."""
    made, (returns, values) = panels.grid(2, 2, (5, 3.8))
    panels.draw_means(returns, results["conditions"], title=_TASK)
    panels.draw_means(values, results["conditions"], _VALUE, ylabel="mean Q of replayed actions")
    return made
