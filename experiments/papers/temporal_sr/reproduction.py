"""`jaxrl reproduce temporal_sr`: four runs of DPO each, judged by the model and by the truth."""

from typing import Any

from jaxrl import llm
from jaxrl.experiments.comparison import summaries
from jaxrl.experiments.comparison.conditions import compare
from jaxrl.experiments.comparison.study import Study, course

_RUNS = 4
_TEMPORAL = llm.SelfRewarding(max_new_tokens=9, eval_examples=256)
_METHODS = {
    "Temporal": _TEMPORAL,
    "Past only": _TEMPORAL.replace(looks_ahead=False),
    "Self-rewarding": _TEMPORAL.replace(looks_ahead=False, anchored=False),
}
_JUDGES = {"own judge": llm.SelfJudge(), "true score": llm.SelfJudge(function="task")}
_JUDGED = {
    f"{label}, {name}": algorithm.replace(judge=judge)
    for name, judge in _JUDGES.items()
    for label, algorithm in _METHODS.items()
}
_CURVES = {
    "eval/sampled_reward": "true quality, sampled",
    "train/score_gap": "score gap",
    "train/pairs": "prompts with a pair",
    "eval/pair_cosine": "cosine of best and worst",
    "grad_norm": "gradient norm",
}

STUDY = Study(
    start=course(
        "Drafts",
        4000,
        {"judging_share": 0.6, "train_size": 131_072},
        decay_steps=4400 * 64,
        max_new_tokens=9,
    ),
    compared=compare("Drafts", _JUDGED, _RUNS * _TEMPORAL.round_prompts, 3, evaluations=_RUNS),
    series=(*_CURVES, "eval/judge_agreement"),
    shrink=lambda algorithm: algorithm.replace(round_prompts=algorithm.batch_size),
)
conditions, measure = STUDY.conditions, STUDY.measure
figure = summaries.curves(_CURVES, against=["prompts"], groups=[{"judge.function": None}])


def tables(results: dict[str, Any]) -> str:
    """True quality on held-out prompts, from 0 to 5, and the pairs of the last run."""
    held_out = {
        "Quality, sampled": ("eval/sampled_reward", 1),
        "Greedy": ("returns", 1),
        "Judge's agreement, %": ("eval/judge_agreement", 100),
    }
    pairs = {"Score gap": ("train/score_gap", 1), "Prompts with a pair, %": ("train/pairs", 100)}
    columns = {title: summaries.last(*x) for title, x in (held_out | pairs).items()}
    start = [summaries.first(*x) for x in held_out.values()]
    table = summaries.table(results["conditions"], columns, start)
    return summaries.report(results, table, budget=f"{_RUNS} runs of DPO")
