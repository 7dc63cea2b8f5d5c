"""Corpora, scored by the loss on their held-out text."""

from jaxrl.core import Policy
from jaxrl.core.family import EvalRequest, Family, Scores
from jaxrl.core.problem import variant
from jaxrl.llm import family as text
from jaxrl.llm.pretraining.corpus import Corpus


def _score(policy: Policy, corpus: Corpus, request: EvalRequest) -> Scores:
    from jaxrl import llm  # A report needs the family, and no model.

    return llm.Pretrain.score_saved(policy, corpus, request)


FAMILY = Family(
    name="corpus",
    score=_score,
    package="jaxrl.llm",
    tasks="jaxrl.envs.text.corpora",
    title="Corpora",
    example_observation=text.FAMILY.example_observation,
    unseen=lambda corpus, options: variant(corpus, is_unseen=True),
    data_task="Corpus",
    scored_data=lambda path: {"path": None, "held_out_path": path, "held_out_bytes": None},
    file_options=("path", "held_out_path"),
    x_label="tokens",
    companion_metrics=("eval/bits_per_byte",),
)
