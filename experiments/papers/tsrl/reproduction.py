"""`jaxrl reproduce tsrl`: win rates against scores, from one simulated and unreliable judge."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import llm
from jaxrl.core import Metrics, option
from jaxrl.experiments.comparison import cells, summaries
from jaxrl.experiments.comparison.conditions import compare
from jaxrl.experiments.comparison.study import Study, course
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.llm.methods.tsrl.judges import Match
from jaxrl.llm.methods.tsrl.tournament import score_gaps
from jaxrl.llm.training.components import StepContext
from jaxrl.llm.training.dataset import TokenizedDataset

_NOISE, _POSITION_BIAS, _FLIPS = 0.15, 0.1, (0.0, 0.2, 0.4)
_SAMPLES = 4


class NoisyTournament(llm.Tournament):
    """Its judge sees each reply's quality with noise, and favours the first."""

    flips: float = option(0.0, "The share of verdicts that are turned round.", minimum=0, maximum=1)

    def verdicts(
        self, rng: np.random.Generator, dataset: TokenizedDataset, matches: list[Match]
    ) -> np.ndarray:
        noise = np.subtract(*rng.normal(0, _NOISE, (2, len(matches))))
        prefers_first = score_gaps(dataset, matches) + noise + _POSITION_BIAS > 0
        return np.asarray(prefers_first ^ (rng.random(len(matches)) < self.flips), float)

    def evaluate(self, key: jax.Array, context: StepContext) -> Metrics:
        """Of sampled replies. The likeliest letter at each place would only repeat itself."""
        batches = context.held_out(key, context.trainer.eval_examples, _SAMPLES)
        scores = [context.dataset.score(rows)[rows.is_live] for rows in batches]
        return {"eval/quality": jnp.hstack(scores).mean()}


class NoisyScore(NoisyTournament):
    """The baseline: the same judge's score from 1 to 5, mirrored where it would flip a verdict."""

    calls: int = option(1, "The scores to average.", minimum=1)

    def win_rates(
        self, rng: np.random.Generator, dataset: TokenizedDataset, ids: Any, texts: Sequence[str]
    ) -> np.ndarray:
        qualities = [
            dataset.task.score(x, dataset.examples[i]) for i, x in zip(ids, texts, strict=True)
        ]
        seen = qualities + rng.normal(0, _NOISE, (self.calls, len(texts)))
        scores = np.round(4 * seen).clip(0, 4) / 4
        scores = np.where(rng.random(seen.shape) < self.flips, 1 - scores, scores).mean(0)
        return np.stack([scores, np.zeros_like(scores), np.full_like(scores, self.calls)])


_REWARDS = {
    "8 anchors (16 calls)": NoisyTournament(),
    "2 anchors (4 calls)": NoisyTournament(num_anchors=2),
    "1 anchor (2 calls)": NoisyTournament(num_anchors=1),
    "Mean score (16 calls)": NoisyScore(calls=16),
    "One score (1 call)": NoisyScore(),
}
_GRPO = llm.GRPO(
    loss=llm.ClippedLoss(kl_weight=0.01), learning_rate=3e-4, max_new_tokens=13, eval_examples=64
)
_METHODS = {
    f"{label}, {100 * flips:.0f}% flipped": _GRPO.replace(reward=reward.replace(flips=flips))
    for flips in _FLIPS
    for label, reward in _REWARDS.items()
}

STUDY = Study(
    start=course("Wordsmith", 600, {"train_size": 4096}, max_new_tokens=13),
    compared=compare("Wordsmith", _METHODS, 60 * _GRPO.steps_per_iteration, 5, evaluations=4),
    series=("eval/quality",),
    side_by_side=True,
)
conditions, measure = STUDY.conditions, STUDY.measure
figure = summaries.curves(
    {"eval/quality": "hidden quality"}, groups=[{"reward.flips": x} for x in _FLIPS]
)


def tables(results: dict[str, Any]) -> str:
    """The hidden quality of sampled replies to held-out prompts."""
    found, quality = results["conditions"], summaries.last("eval/quality")
    by_label = {one["label"]: cells.label(one, summaries.cell(one, quality)) for one in found}
    titles = [f"{100 * flips:.0f}% flipped" for flips in _FLIPS]
    start = summaries.cell(found[0], summaries.first("eval/quality"))
    rows = [["Hidden quality, %", *titles], ["Starting model", *[start] * len(titles)]]
    rows += ([name, *(by_label.get(f"{name}, {x}", "-") for x in titles)] for name in _REWARDS)
    return summaries.report(results, markdown_table(rows))
