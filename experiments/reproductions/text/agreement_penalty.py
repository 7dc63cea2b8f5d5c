"""`jaxrl reproduce agreement_penalty`: RLHF on simulated raters who like to be agreed with."""

from typing import Any

from matplotlib.figure import Figure

from jaxrl import llm
from jaxrl.experiments.arms import Arm
from jaxrl.experiments.reproductions.text import summaries
from jaxrl.experiments.reproductions.text.study import Study, course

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


def _arm(label: str, strength: float) -> Arm:
    grpo = llm.GRPO(
        reward=llm.AgreementPenalty(base=llm.RewardModel(updates=200), strength=strength),
        advantage=llm.GroupAdvantage(standardize=False, leave_one_out=True),
        loss=llm.ClippedLoss(averaging="constant"),
        batch_size=16,
        learning_rate=1e-3,
        decay_steps=(steps := 150 * 128),
        max_new_tokens=7,
    )
    return Arm(task="Guesses", label=label, algorithm=grpo, steps=steps, num_seeds=3, evaluations=6)


STUDY = Study(
    start=course("Guesses", 5000, {"train_size": 32_768}, decay_steps=5400 * 64, max_new_tokens=7),
    compared=[_arm(*pair) for pair in _STRENGTHS.items()],
    series=[name for name, _ in (_COLUMNS | _DIAGNOSIS).values()],
    side_by_side=True,
)
arms, tasks, measure = STUDY.arms, STUDY.tasks, STUDY.measure


def tables(results: dict[str, Any]) -> str:
    """Sampled replies to held-out prompts, beside what the diagnosis said before training."""
    columns = {title: summaries.last(*x) for title, x in (_COLUMNS | _DIAGNOSIS).items()}
    table = summaries.table(
        results["arms"], columns, [summaries.first(*x) for x in _COLUMNS.values()]
    )
    return f"{summaries.heading(results)}\n\n{table}"


def figure(results: dict[str, Any]) -> Figure:
    """Agreement with wrong guesses, and accuracy."""
    made, (left, right) = summaries.panels(2)
    summaries.draw(
        left, results["arms"], "eval/false_agreement", ylabel="agrees with a wrong guess"
    )
    summaries.draw(right, results["arms"], "eval/sampled_reward", ylabel="has the sum")
    return made
