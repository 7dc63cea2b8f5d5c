"""`jaxrl reproduce tms`: what learning one path for each pair costs a model's other skills."""

from typing import Any

import numpy as np
import scipy.stats
from matplotlib.figure import Figure

from jaxrl import envs, llm
from jaxrl.experiments.comparison import cells, panels, scores, summaries
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.study import Study, course

_STAGE, _CHECKPOINTS, _SAMPLES, _PROMPTS = 12_800, 10, 16, 128
_TMS = llm.TMS(
    teacher_steps=_STAGE,
    batch_size=64,
    learning_rate=6e-4,
    decay_steps=_STAGE,
    max_new_tokens=5,
    eval_examples=256,
)
_FROM_ONE_MODEL = _TMS.replace(label_weight=0)


def _condition(label: str, algorithm: Any, stages: int = 2) -> Condition:
    evaluations = _CHECKPOINTS * stages
    return compare("Routes", {label: algorithm}, stages * _STAGE, 3, evaluations=evaluations)[0]


def _shrink(algorithm: Any) -> Any:
    is_tms = isinstance(algorithm, llm.TMS)
    return algorithm.replace(teacher_steps=1, num_checkpoints=1) if is_tms else algorithm


STUDY = Study(
    start=course("Routes", 640, {"teaches": "everything", "train_size": 65_536}, max_new_tokens=5),
    compared=[
        *(_condition(f"TMS, α={x:g}", _TMS.replace(label_weight=x)) for x in (0.25, 0, 0.5)),
        _condition("Replies of the start only", _FROM_ONE_MODEL.replace(authors="start")),
        _condition("Replies of the end only", _FROM_ONE_MODEL.replace(authors="end")),
        # The first stage alone is SFT, with the diagnostics.
        *(
            _condition(f"SFT, rate {x:g}", _TMS.replace(learning_rate=x), 1)
            for x in (2e-3, 6e-4, 2e-4)
        ),
        _condition("GRPO", llm.GRPO(max_new_tokens=5, eval_examples=256), 1),
    ],
    series=("eval/retained_reward", "eval/drift", "eval/label_divergence"),
    shrink=_shrink,
    side_by_side=True,
)
conditions = STUDY.conditions


def measure(options: Options) -> dict[str, Any]:
    """Each final model is sampled on held-out pairs, and decoded greedily on the chores."""
    task = envs.make("Routes")
    paths, chores = (
        [x for x in task.held_out if x.flag("retention", False) == side] for side in (False, True)
    )

    def judged(policy: llm.LanguagePolicy, examples: list[Any], temperature: float) -> Any:
        sampling, prompts = llm.Sampling(temperature=temperature), [x.prompt for x in examples]
        replies = policy.generate(prompts, max_new_tokens=5, sampling=sampling, batch_size=256)
        return np.array(replies), np.array([*map(task.score, replies, examples)]) > 0

    def examine(policy: llm.LanguagePolicy) -> dict[str, float]:
        drawn = judged(policy, [x for x in paths[:_PROMPTS] for _ in range(_SAMPLES)], 1)
        replies, is_valid = (x.reshape(-1, _SAMPLES) for x in drawn)
        return {
            "greedy": judged(policy, paths, 0)[1].mean(),
            "sampled": is_valid.mean(),
            "retained": judged(policy, chores, 0)[1].mean(),
            "distinct": np.mean([len({*x[ok]}) for x, ok in zip(replies, is_valid, strict=True)]),
        }

    return STUDY.measure(options, examine=examine)


def tables(results: dict[str, Any]) -> str:
    """The final models, and what the diagnostic foresees."""
    columns = {
        "Valid paths, %": summaries.examined("greedy"),
        "Sampled, %": summaries.examined("sampled"),
        "Chores retained, %": summaries.examined("retained"),
        f"Distinct valid paths in {_SAMPLES}": summaries.examined("distinct", 1),
    }
    diagnosis = {
        "PLD": summaries.last("eval/label_divergence", 1),
        "Rank correlation of drift with forgetting": _correlation,
    }
    supervised = [one for one in results["conditions"] if one["algorithm"]["name"] == "tms"]
    foreseen = summaries.table(supervised, diagnosis, [summaries.first("eval/label_divergence", 1)])
    finals = summaries.examined_table(results, columns)
    return summaries.report(results, finals, foreseen, budget=f"{_STAGE:,} examples a stage")


def figure(results: dict[str, Any]) -> Figure:
    """SFT at every checkpoint, and the other final models."""
    made, (axes,) = panels.grid(1, 1, summaries.PANEL_SIZE)
    for condition in results["conditions"]:
        seeds, is_sft = scores.finished_seeds(condition), condition["label"].startswith("SFT")
        if is_sft:
            points = [x[name] for x in seeds for name in ("eval/retained_reward", "returns")]
        else:
            points = [[x["examined"][name]] for x in seeds for name in ("retained", "greedy")]
        is_whole = len(seeds) == len(condition["seeds"])  # The mean of the others would flatter.
        mean_point: Any = np.reshape(points, (len(seeds), 2, -1)).mean(0) if is_whole else ([], [])
        axes.plot(*mean_point, ".-" if is_sft else "o", label=cells.label(condition))
    axes.set(xlabel="chores retained", ylabel="valid held-out paths")
    axes.legend(fontsize="xx-small", frameon=False)
    return made


def _correlation(seed: scores.Seed) -> float:
    """Over the checkpoints of the last stage."""
    drift, retained = (seed[f"eval/{x}"][-_CHECKPOINTS:] for x in ("drift", "retained_reward"))
    if not (np.ptp(drift) and np.ptp(retained)):
        return 0.0
    return -float(scipy.stats.spearmanr(drift, retained).statistic)
