"""How alike a model ranks the candidates in different languages."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Mean, checked
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.llm.cache import derived
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.token_scores import scores_of
from jaxrl.llm.methods.dco.questions import Questions
from jaxrl.llm.models import sharding
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import packing, sizing
from jaxrl.llm.training.dataset import fair_sample, in_batches
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.rows import Prompts, Rows, token_mean
from jaxrl.llm.training.subject import read_task

Ranking = Literal["sum", "mean"]


def measure_consistency(
    policy: LanguagePolicy,
    task: TextTask,
    *,
    examples: int = 500,
    languages: tuple[str, ...] = (),
    separator: str | None = None,
    ranking: Ranking = "sum",
) -> dict[str, float]:
    """What DCO's evaluations report, for any causal policy. The options are DCO's."""
    count = checked("examples", examples, int, minimum=1)
    ranking = checked("ranking", ranking, Ranking)
    languages = checked("languages", languages, tuple[str, ...])
    task.refresh()
    questions = Questions(read_task(policy, as_choices(task), None, 1), languages, separator)
    return to_numbers(as_tallies(evaluate(policy.model, questions, count, ranking)))


@derived
def as_choices(task: TextTask) -> TextTask:
    """Its answers only name the right candidate, so no completion has to fit them."""
    task = task.with_examples(task.train, task.held_out)
    task.exact = False
    return task


def evaluate(model: Decoder, questions: Questions, count: int, ranking: Ranking) -> dict[str, Any]:
    """On so many held-out questions, and under `eval/trained_` on as many of the others."""
    metrics: dict[str, Mean] = {}
    for prefix, chosen in first_questions(questions, count).items():
        forms = questions.forms[chosen]
        sums, scores = candidate_scores(model, questions, chosen, ranking)
        answers = np.where(forms >= 0, questions.answers[forms], -1)
        measured = measure(sums, scores, answers, tuple(questions.languages))
        metrics |= {f"eval/{prefix}{name}": x for name, x in measured.items()}
    # A form that is too long is answered wrongly, and agrees with none of its question's others.
    dataset, others = questions.dataset, len(questions.languages) - 1
    share = min(count / questions.held_out_size, 1)
    asked = math.ceil(share * len(dataset.task.held_out))
    wrong = {"eval/accuracy": 0.0} if questions.answers.max() >= 0 else {}
    found = dataset.with_skipped(metrics, asked, wrong)
    alone = {"eval/rankc": 0.0, "eval/top_agreement": 0.0}
    found = dataset.with_skipped(found, asked, alone, others)
    return found | (
        {"eval/unpaired": jnp.float32(questions.unpaired)} if questions.unpaired else {}
    )


def first_questions(questions: Questions, count: int) -> dict[str, np.ndarray]:
    """By the prefix of their metrics."""
    task, train_size = questions.dataset.task, questions.train_size
    return {
        "": train_size + np.array(fair_sample(task, questions.held_out_size, count)),
        "trained_": np.array(fair_sample(task, train_size, count)),
    }


def candidate_scores(
    model: Decoder, questions: Questions, chosen: np.ndarray, ranking: Ranking = "sum"
) -> tuple[jax.Array, jax.Array]:
    """Log-probabilities and what to rank by, [questions, languages, candidates]. -∞ pads them."""
    forms, most = questions.forms[chosen], int(questions.counts.max())
    width = questions.dataset.prompt_length
    length = questions.length + width * (ranking == "mean")
    room = packing.Room(*sizing.scored_at_once(model, width + length))
    parts = []
    for batch in in_batches(forms.ravel(), max(room.rows // most, 1)):
        rows = questions.rows(batch, np.tile(np.arange(most), (len(batch), 1)))
        sums = packing.log_probs(model, questions.dataset, rows, room).sum(1)
        scores = _mean_with_prompt(model, rows, sums) if ranking == "mean" else sums
        parts.append(jnp.where(rows.is_live, jnp.stack([sums, scores]), -jnp.inf))
    sums, scores = jnp.hstack(parts)[:, : forms.size * most].reshape(2, *forms.shape, most)
    return sums, scores


@functools.partial(jax.jit, static_argnums=3)
def measure(sums: jax.Array, scores: jax.Array, answers: Any, languages: tuple[str, ...]) -> Any:
    """Each pair of a question's forms counts once."""
    has_form, tops = (scores != -jnp.inf).any(2), scores.argmax(2)
    first, second = np.triu_indices(len(languages), 1)
    has_pair = has_form[:, first] & has_form[:, second]
    overlaps = jax.lax.map(lambda x: rank_consistency(x[first], x[second]), scores, batch_size=16)
    is_right, is_known = tops == answers, has_form & (answers >= 0)
    return {
        "rankc": token_mean(overlaps, has_pair),
        "top_agreement": token_mean(tops[:, first] == tops[:, second], has_pair),
        "candidate_mass": token_mean(jnp.exp(sums).sum(2), has_form),
        "confidence": token_mean(jax.nn.softmax(sums).max(2), has_form),
        "accuracy": token_mean(is_right, is_known),
        **{
            f"accuracy_{name}": token_mean(is_right[:, index], is_known[:, index])
            for index, name in enumerate(languages)
        },
    }


def rank_consistency(first: jax.Array, second: jax.Array) -> jax.Array:
    """RankC of scores [..., candidates]: the overlaps of the top j, weighted by exp(-j)."""
    depths = jnp.arange(1, first.shape[-1] + 1)
    later_rank = jnp.maximum(*(jnp.argsort(-x).argsort() for x in (first, second)))
    overlaps = (later_rank[..., None, :] < depths[:, None]).sum(-1) / depths
    weights = jnp.exp(-depths) * (depths <= (first != -jnp.inf).sum(-1, keepdims=True))
    value = (weights * overlaps).sum(-1) / weights.sum(-1)
    return jnp.where(jnp.isnan(first + second).any(-1), jnp.nan, value)


@jax.jit
def _mean_with_prompt(model: Decoder, rows: Rows, sums: jax.Array) -> jax.Array:
    prompts: Prompts = rows.prompts
    hidden = model.hidden(prompts.tokens, prompts.mask)[0][:, :-1]
    is_predicted = prompts.mask[:, :-1]
    read = scores_of(model, hidden, (prompts.tokens * prompts.mask)[:, 1:], Sampling())[0]
    read = sharding.replicated(model.mesh, read)
    total, count = (x.sum(1).repeat(rows.per_prompt) for x in (read * is_predicted, is_predicted))
    return (total + sums) / (count + rows.mask.sum(1))
