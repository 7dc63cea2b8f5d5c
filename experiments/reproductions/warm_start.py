"""What the reproductions of changes to GRPO share: one tiny model from SFT, and arms from it."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

import jaxrl
from jaxrl import llm
from jaxrl.config import describe
from jaxrl.experiments.arms import Arm, describe_arm
from jaxrl.experiments.reproductions import Options, presentation, train_chosen
from jaxrl.reporting.figures import draw_curve, style_step_axis
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate, format_number
from jaxrl.runner.result import model_path

Described = dict[str, Any]


def supervised(task: str, task_options: dict[str, Any], steps: int) -> Arm:
    """The course that every arm starts from."""
    sft = llm.SFT(batch_size=64, learning_rate=3e-3, ramp_steps=6_400)
    sizes = {"steps": steps, "num_seeds": 1, "evaluations": 1}
    return Arm(task=task, label="Start", algorithm=sft, task_options=task_options, **sizes)


def measure(
    start: Arm | None, arms: Sequence[Arm], options: Options, series: Sequence[str]
) -> dict[str, Any]:
    """Each seed's held-out accuracy as its `returns`, and the curves of some other metrics."""
    results: dict[str, Any] = {}
    started = list(arms)
    if start:
        ((_, taught),) = train_chosen([start], options)
        results["start"] = describe_arm(start, taught, "eval/reward")
        model = str(model_path(start.directory(options.workdir), 0))
        started = [arm.replace(algorithm=arm.algorithm.replace(model=model)) for arm in arms]
    pairs = zip(arms, train_chosen(started, options), strict=True)
    return results | {"arms": [_describe(arm, result, series) for arm, (_, result) in pairs]}


def heading(results: dict[str, Any]) -> str:
    """The task, the seeds and the starting model's score."""
    first = results["arms"][0]
    accuracy = format_number(100 * first["seeds"][0]["returns"][0])
    return f"**{first['task']}**, {len(first['seeds'])} seeds, from a model that scores {accuracy}%"


def percent_cell(arm: Described, pick: Any, series: str = "returns") -> str:
    """The mean over seeds, with its 95% interval, of what `pick` makes of a curve."""
    seeds = presentation.finished_seeds(arm)
    return format_estimate(mean([100 * pick(seed[series]) for seed in seeds]))


def draw_accuracies(axes: Axes, arms: Sequence[Described]) -> None:
    """Against all replies drawn in training."""
    for index, arm in enumerate(arms):
        if curve := presentation.mean_curve(arm, "returns"):
            draw_curve(axes, index, curve, band_opacity=0.12, label=arm["label"])
    style_step_axis(axes)
    axes.set(xlabel="replies drawn", ylabel="held-out accuracy")
    if axes.lines:
        axes.legend(fontsize="small", frameon=False)


def _describe(arm: Arm, result: jaxrl.Result, series: Sequence[str]) -> Described:
    described = describe_arm(arm, result, "eval/reward")
    # Without the path of this directory's starting model.
    described["algorithm"] = {"name": arm.algorithm.label, **describe(arm.algorithm)}
    for run, seed in zip(result.runs, described["seeds"], strict=True):
        seed |= {name: result.curve(name, run.run)[1].tolist() for name in series}
    return described
