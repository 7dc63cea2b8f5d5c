"""`jaxrl reproduce sampo`: GRPO over several turns, each of SAMPO's three parts, and all."""

from typing import Any

from jaxrl import llm
from jaxrl.experiments.comparison import summaries
from jaxrl.experiments.comparison.conditions import compare
from jaxrl.experiments.comparison.study import Study, course

_GRPO = llm.GRPO(
    rollout=llm.MultiTurn(),
    advantage=llm.StepAdvantage(step_weight=0),
    loss=llm.ClippedLoss(kl_weight=0.01),
    num_minibatches=8,
    learning_rate=2e-4,
    max_new_tokens=6,
    eval_examples=128,
)
_FILTER = {"scheduler": llm.GroupFilter(warmup_iterations=0)}
_STEPS = {"advantage": llm.StepAdvantage()}
_CLIP = llm.SequenceClippedLoss(entropy_weight=0)  # As in the other conditions.
_WIDE_CLIP = {"loss": _CLIP.replace(clip_low=0.05, clip_high=0.05)}
_CHANGES: dict[str, dict[str, Any]] = {
    "GRPO, 8 seeds": {},
    "Filtering alone": _FILTER,
    "Step advantages alone": _STEPS,
    "Sequence clipping alone": _WIDE_CLIP,
    "SAMPO with the paper's range": _FILTER | _STEPS | {"loss": _CLIP},
    "SAMPO": _FILTER | _STEPS | _WIDE_CLIP,
}
_METHODS = {label: _GRPO.replace(**changes) for label, changes in _CHANGES.items()}
_PLAIN, *_OTHERS = compare("KeyDoor", _METHODS, 20 * 64, 3, evaluations=5)
_TURNS = summaries.Cost.by_iteration("turns played", "train/replies")

STUDY = Study(
    start=course("KeyDoor", 200, {"solver_noise": 0.3, "train_size": 2048}),
    compared=[_PLAIN.replace(num_seeds=8), *_OTHERS],  # Its seeds differ the most.
    series=("eval/success", "train/replies"),
    side_by_side=True,
)
conditions, measure = STUDY.conditions, STUDY.measure
figure = summaries.curves({"eval/success": "held-out success"}, against=[_TURNS])


def tables(results: dict[str, Any]) -> str:
    """At equal updates, and at equal turns with the discarded ones."""
    found, turns = results["conditions"], _TURNS.add_to(results["conditions"])
    columns = {
        "Held-out success, %": summaries.last("eval/success"),
        f"After {turns:,.0f} turns": _TURNS.at(turns, "eval/success"),
        "Drop from its peak": summaries.drop("eval/success"),
        "Turns played, thousands": summaries.last(_TURNS.name, 1e-3),
    }
    table = summaries.table(found, columns, [summaries.first("eval/success")])
    return summaries.report(results, table, budget="{steps:,} episodes learnt from")
