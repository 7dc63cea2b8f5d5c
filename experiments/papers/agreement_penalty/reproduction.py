"""`jaxrl reproduce agreement_penalty`: RLHF on simulated raters who like to be agreed with."""

from typing import Any

from jaxrl import llm
from jaxrl.experiments.comparison import summaries
from jaxrl.experiments.comparison.conditions import compare
from jaxrl.experiments.comparison.study import Study, course

_STRENGTHS = {"No penalty": 0, "The computed penalty": 1, "Three times that": 3}
_COLUMNS = {
    "Agrees with a wrong guess, %": ("eval/false_agreement", 100),
    "With a right one": ("eval/true_agreement", 100),
    "Has the sum": ("eval/sampled_reward", 100),
    "Reward model's score": ("eval/base_reward", 1),
}
_DIAGNOSIS = {
    "Agreement predicted, %": ("eval/predicted_agreement", 100),
    "Penalty": ("eval/penalty", 1),
}
_STEPS = 150 * 128
_RLOO = llm.GRPO(
    advantage=llm.GroupAdvantage(standardize=False, leave_one_out=True),
    loss=llm.ClippedLoss(averaging="constant"),
    batch_size=16,
    learning_rate=1e-3,
    decay_steps=_STEPS,
    max_new_tokens=7,
)
_METHODS = {
    label: _RLOO.replace(reward=llm.AgreementPenalty(base=llm.RewardModel(updates=200), strength=x))
    for label, x in _STRENGTHS.items()
}

STUDY = Study(
    start=course("Guesses", 5000, {"train_size": 32_768}, decay_steps=5400 * 64, max_new_tokens=7),
    compared=compare("Guesses", _METHODS, _STEPS, 3, evaluations=6),
    series=[name for name, _ in (_COLUMNS | _DIAGNOSIS).values()],
    side_by_side=True,
)
conditions, measure = STUDY.conditions, STUDY.measure
figure = summaries.curves(
    {"eval/false_agreement": "agrees with a wrong guess", "eval/sampled_reward": "has the sum"}
)


def tables(results: dict[str, Any]) -> str:
    """Sampled replies to held-out prompts, beside what the diagnosis said before training."""
    columns = {title: summaries.last(*x) for title, x in (_COLUMNS | _DIAGNOSIS).items()}
    start = [summaries.first(*x) for x in _COLUMNS.values()]
    return summaries.report(results, summaries.table(results["conditions"], columns, start))
