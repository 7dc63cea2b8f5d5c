"""`jaxrl reproduce bcr`: a shared limit, against no pressure, a limit of its own, and a price."""

from typing import Any

import jax

from jaxrl import llm
from jaxrl.core import option
from jaxrl.experiments.comparison import summaries
from jaxrl.experiments.comparison.conditions import Condition, compare
from jaxrl.experiments.comparison.study import Study, course
from jaxrl.llm.training.components import StepContext

_SIZES, _LOOSE, _SHARED = (1, 2, 3, 4), 24, 27
_TOKENS = summaries.Cost("tokens generated", lambda _, seed: seed["train/length"])


class LengthPenalty(llm.PackReward):
    """The baseline that prices every token."""

    price: float = option(1.0, "Of a reply that reaches the limit.", minimum=0)

    def assess(self, key: jax.Array, context: StepContext, rows: llm.Rows) -> llm.Rows:
        rows = super().assess(key, context, rows)
        share = rows.mask.sum(1) / context.dataset.max_new_tokens
        return rows.replace(rewards=rows.rewards - self.price * share)


def _condition(label: str, size: int, limit: int, iterations: int, reward: llm.Reward) -> Condition:
    grpo = llm.GRPO(
        prompts=llm.Packing(size=size, passes=2),
        reward=reward,
        batch_size=16,
        learning_rate=2e-4,
        max_new_tokens=limit,
        eval_max_new_tokens=_LOOSE,
        eval_examples=192,
    )
    steps = iterations * grpo.steps_per_iteration
    return compare("RunningSum", {label: grpo}, steps, 3, evaluations=4)[0]


STUDY = Study(
    start=course(
        "RunningSum",
        4800,
        {"packs": (3, 4, 2, 1) * 6},
        batch_size=16,
        ramp_steps=1600,
        max_new_tokens=_LOOSE,
    ),
    compared=[
        _condition("BCR, N=3", 3, _SHARED, 32, llm.PackReward()),
        _condition("N=1, a third of its limit", 1, _SHARED // 3, 96, llm.PackReward()),
        _condition("N=1, loose limit", 1, _LOOSE, 56, llm.PackReward()),
        _condition("N=1, length penalty", 1, _LOOSE, 88, LengthPenalty()),
    ],
    series=(
        "train/length",
        "train/reward",
        *(f"eval/{name}_at_{size}" for name in ("reward", "tokens") for size in _SIZES),
    ),
    side_by_side=True,
)
conditions, measure = STUDY.conditions, STUDY.measure
figure = summaries.curves(
    {"eval/reward_at_1": "held-out accuracy at N=1", "eval/tokens_at_1": "held-out tokens at N=1"},
    against=[_TOKENS],
)


def tables(results: dict[str, Any]) -> str:
    """Accuracy and length at equal generated tokens, and what each condition learnt."""
    found, tokens = results["conditions"], _TOKENS.add_to(results["conditions"])
    parts = []
    for name, corner, factor in (("reward", "Accuracy, %", 100), ("tokens", "Tokens a problem", 1)):
        series = {f"N={size}": f"eval/{name}_at_{size}" for size in _SIZES}
        columns = {title: _TOKENS.at(tokens, x, factor) for title, x in series.items()}
        start = [summaries.first(x, factor) for x in series.values()]
        parts.append(summaries.table(found, columns, start, corner))
    ends = {
        "First quarter": summaries.first("train/reward"),
        "Last quarter": summaries.last("train/reward"),
    }
    parts.append(summaries.table(found, ends, corner="Own reward, %"))
    return summaries.report(results, *parts, budget=f"{tokens:,.0f} generated tokens")
