"""`jaxrl reproduce copro`: the front of a knapsack in which few choices fit."""

from typing import Any

import jax

from jaxrl import llm
from jaxrl.core import option
from jaxrl.envs.text.preferences import Knapsack
from jaxrl.experiments.comparison import scores, summaries
from jaxrl.experiments.comparison.conditions import Condition, Options
from jaxrl.experiments.comparison.study import Study, course
from jaxrl.llm.methods.copro.fronts import hypervolume


class SeparateAdvantage(llm.Advantage):
    """The baseline that standardises each objective and violation, and then adds them up."""

    violation_weight: float = option(4.0, "At 1, the two objectives outvote it.", minimum=0)

    def __call__(self, rows: llm.Rows) -> jax.Array:
        terms = jax.vmap(lambda x: llm.GroupAdvantage()(rows.replace(rewards=x)))(rows.rewards.T)
        return terms[:-1].sum(0) + self.violation_weight * terms[-1]


_GRPO = llm.GRPO(
    reward=llm.VectorReward(eval_prompts=1),
    batch_size=4,
    group_size=16,
    num_epochs=4,
    max_new_tokens=13,
    eval_examples=4,
)
_METHODS = {
    "CoPro": _GRPO.replace(advantage=llm.ProjectedWeights(), loss=llm.WeightedLikelihoodLoss()),
    "GRPO on a penalised sum": _GRPO,
    "GRPO on standardised terms": _GRPO.replace(advantage=SeparateAdvantage()),
}

STUDY = Study(
    start=course("Knapsack", 96, {}, max_new_tokens=13),
    compared=[
        Condition(
            task="Knapsack",
            label=label + ", one objective × 100" * (scale > 1),
            algorithm=grpo,
            task_options={"scale": scale},
            steps=48 * grpo.steps_per_iteration,
            num_seeds=5,
            evaluations=8,
        )
        for scale in (1, 100)
        for label, grpo in _METHODS.items()
    ],
    series=("eval/hypervolume", "eval/feasible"),
)
conditions = STUDY.conditions
figure = summaries.curves({"eval/feasible": "feasible share", "ratios": "hypervolume ratio"})


def measure(options: Options) -> dict[str, Any]:
    """With each hypervolume as a share of that of all 4,096 choices."""
    results = STUDY.measure(options)
    for condition, stored in zip(conditions(options.scale), results["conditions"], strict=True):
        whole = hypervolume(Knapsack(**condition.task_options).feasible_values(), 0)
        for seed in scores.finished_seeds(stored):
            seed["ratios"] = [round(volume / whole, 5) for volume in seed.pop("eval/hypervolume")]
    return results


def tables(results: dict[str, Any]) -> str:
    """Of 256 fresh samples."""
    columns = {
        "Feasible, %": summaries.last("eval/feasible"),
        "Hypervolume, % of the true front's": summaries.last("ratios"),
        "At its highest": lambda seed: 100 * max(seed["ratios"]),
    }
    start = [summaries.first("eval/feasible"), summaries.first("ratios")]
    table = summaries.table(results["conditions"], columns, start)
    return summaries.report(results, table)
