"""`jaxrl reproduce pmd_mean`: the same replies and updates, with ever staler samples."""

from typing import Any

from jaxrl import llm
from jaxrl.experiments.comparison import summaries
from jaxrl.experiments.comparison.conditions import Condition, compare
from jaxrl.experiments.comparison.study import POSITIONAL, Readiness, Study, course

_TASK = {"levels": (3,), "train_size": 16_384}
_UPDATES, _PROMPTS_IN_AN_UPDATE, _STALENESS = 384, 8, (64, 16, 1)
_CENTERED = llm.GroupAdvantage(standardize=False, leave_one_out=True)


def _with_updates(updates: int) -> list[Condition]:
    grpo = llm.GRPO(
        batch_size=updates * _PROMPTS_IN_AN_UPDATE, num_minibatches=updates, learning_rate=1e-4
    )
    methods = {f"GRPO, {updates}": grpo}
    for tau in (0.1, 0.5):
        loss = llm.PMDLoss(tau=tau)
        for name, advantage in {"mean": _CENTERED, "part": llm.PartitionAdvantage(tau=tau)}.items():
            methods[f"PMD-{name} τ={tau}, {updates}"] = grpo.replace(advantage=advantage, loss=loss)
    steps = _UPDATES * _PROMPTS_IN_AN_UPDATE * grpo.group_size
    return compare("Arithmetic", methods, steps, 3, evaluations=6, task_options=_TASK)


STUDY = Study(
    start=course("Arithmetic", 300, _TASK, architecture=POSITIONAL, learning_rate=1e-3),
    readiness=Readiness(at_least=0.2),
    compared=[condition for updates in _STALENESS for condition in _with_updates(updates)],
    series=("lowest_log_ratio",),
    side_by_side=True,
)
conditions, measure = STUDY.conditions, STUDY.measure
figure = summaries.curves(
    {"returns": "held-out accuracy"}, groups=[{"num_minibatches": x} for x in _STALENESS]
)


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
        results["conditions"], columns, [summaries.first("returns")], "Loss, and updates a rollout"
    )
    return summaries.report(results, table)
