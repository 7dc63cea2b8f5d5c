"""`jaxrl reproduce pmd_mean`: the same replies and updates, with ever staler samples."""

from typing import Any

from matplotlib.figure import Figure

from jaxrl import llm
from jaxrl.experiments.arms import Arm
from jaxrl.experiments.reproductions.text import summaries
from jaxrl.experiments.reproductions.text.study import POSITIONAL, Readiness, Study, course

_TASK = {"levels": (3,), "train_size": 16_384}
_UPDATES, _PROMPTS_IN_AN_UPDATE, _STALENESS = 384, 8, (64, 16, 1)


def _arm(label: str, updates: int, **parts: Any) -> Arm:
    grpo = llm.GRPO(
        batch_size=updates * _PROMPTS_IN_AN_UPDATE,
        num_minibatches=updates,
        learning_rate=1e-4,
        **parts,
    )
    steps = _UPDATES * _PROMPTS_IN_AN_UPDATE * grpo.group_size
    sizes: dict[str, Any] = {
        "steps": steps,
        "num_seeds": 3,
        "evaluations": 6,
        "task_options": _TASK,
    }
    return Arm(task="Arithmetic", label=f"{label}, {updates}", algorithm=grpo, **sizes)


def _arms_with(updates: int) -> list[Arm]:
    centered = llm.GroupAdvantage(standardize=False, leave_one_out=True)
    return [_arm("GRPO", updates)] + [
        _arm(f"{name} τ={tau}", updates, advantage=advantage, loss=llm.PMDLoss(tau=tau))
        for tau in (0.1, 0.5)
        for name, advantage in {
            "PMD-mean": centered,
            "PMD-part": llm.PartitionAdvantage(tau=tau),
        }.items()
    ]


STUDY = Study(
    start=course("Arithmetic", 300, _TASK, architecture=POSITIONAL, learning_rate=1e-3),
    readiness=Readiness(at_least=0.2),
    compared=[arm for updates in _STALENESS for arm in _arms_with(updates)],
    series=("lowest_log_ratio",),
    side_by_side=True,
)
arms, tasks, measure = STUDY.arms, STUDY.tasks, STUDY.measure


def tables(results: dict[str, Any]) -> str:
    """One row for each loss and number of updates."""
    columns = {
        "Held-out accuracy, %": summaries.last("returns"),
        "Drop from its peak": summaries.drop("returns"),
        "A minibatch's lowest D, at its worst": lambda seed: (
            round(min(seed["lowest_log_ratio"]), 3) + 0.0
        ),
    }
    table = summaries.table(
        results["arms"], columns, [summaries.first("returns")], "Loss, and updates a rollout"
    )
    return f"{summaries.heading(results)}\n\n{table}"


def figure(results: dict[str, Any]) -> Figure:
    """A panel for each number of updates."""
    made, panels = summaries.panels(len(_STALENESS))
    for axes, updates in zip(panels, _STALENESS, strict=True):
        chosen = [x for x in results["arms"] if x["algorithm"]["num_minibatches"] == updates]
        summaries.draw(axes, chosen, "returns", ylabel="held-out accuracy")
    return made
