"""Scores on held-out examples."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Faults, Mean, activity
from jaxrl.core.metrics import Snapshot, Tallies, add_tallies, as_tallies
from jaxrl.llm.generation.layout import count_slots
from jaxrl.llm.generation.text import texts_of
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models.architecture import is_tiny
from jaxrl.llm.models.decoder import Decoder, is_concrete
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import episodes, sizing
from jaxrl.llm.training.dataset import SHOWN, TokenizedDataset, batches
from jaxrl.llm.training.decoding import complete
from jaxrl.llm.training.rows import Rows, lowest, mean_of_all, token_mean, with_rewards
from jaxrl.llm.training.task_scores import named_scores

TARGETS_AT_ONCE = 128
_SHARE = (0.0, 1.0)
# With so many rows for each of the sampler's slots, few slots stand empty.
_ROWS_FOR_A_SLOT = 4


def score_targets(
    measure: Callable[[Rows], Mapping[str, Mean]],
    dataset: TokenizedDataset,
    count: int,
    batch_size: int = TARGETS_AT_ONCE,
    worst: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Adds up `measure` of the completions that held-out examples would teach.

    An example that is too long for that gets the `worst` scores.
    """
    total: Tallies = {}
    chosen = dataset.held_out_sample(count)[0]
    with _working("Computing the loss", len(chosen), "examples", jnp.zeros(())) as advance:
        for ids, counts in batches(chosen, batch_size):
            rows = dataset.targets(ids).trimmed()
            rows = rows.replace(mask=rows.mask & counts.repeat(rows.per_prompt)[:, None])
            total = add_tallies(total, as_tallies(measure(rows)))
            advance(int(counts.sum()))
    scores = {f"eval/{name}": tally for name, tally in total.items()}
    return dataset.with_skipped(scores, count, worst or {})


def score_completions(
    key: jax.Array,
    model: Decoder,
    dataset: TokenizedDataset,
    *,
    count: int,
    max_new_tokens: int,
    batch_size: int | None = None,
    sampling: Sampling | None = None,
    num_samples: int = 1,
    score: Callable[[Rows], jax.Array] | None = None,
    score_range: tuple[float, float] | None = None,
    unmasking: Unmasking | None = None,
    keep: Callable[[np.ndarray, np.ndarray, Rows, dict[str, Any]], None] | None = None,
) -> dict[str, Mean | Faults | Snapshot]:
    """The task's scores of the model's completions, and the first few completions themselves.

    The completions are greedy by default. `score` replaces the task's, and `score_range` is its
    own. `keep` is called for each batch with the id of each sample's example, whether the sample
    counts, the rows of all their turns, and their scores by name.
    """
    ranges = score_ranges(dataset.task) | ({"reward": score_range} if score else {})
    worst = {name: lowest(ends) for name, ends in ranges.items()}
    chosen, is_small = dataset.held_out_sample(count)[0], is_tiny(model.architecture)
    order = chosen if is_small else _longest_first(dataset, chosen)
    rollout: Callable[..., Rows] = functools.partial(complete, unmasking=unmasking)
    if dataset.task.environment and not unmasking:
        rollout = episodes.play
    if is_small or unmasking:
        most = batch_size or sizing.rows_at_once(model, dataset, max_new_tokens)
    else:
        sizes = len(chosen) * num_samples, len(chosen), dataset.prompt_length, max_new_tokens
        most = _ROWS_FOR_A_SLOT * count_slots(model, *sizes, batch_size)
        rollout = functools.partial(rollout, batch_size=batch_size)
    group_size = max(x for x in range(1, min(most, num_samples) + 1) if num_samples % x == 0)
    total: Tallies = {}
    shown: dict[int, Any] = {}
    in_batches = batches(order.repeat(num_samples // group_size), most // group_size)
    with _working("Scoring", len(chosen) * num_samples, "replies", key) as advance:
        for index, (prompts, counted) in enumerate(in_batches):
            turns = rows = rollout(
                jax.random.fold_in(key, index),
                model,
                dataset,
                dataset.prompts(prompts),
                group_size=group_size,
                sampling=sampling or Sampling(temperature=0.0),
                max_new_tokens=max_new_tokens,
            )
            ids, counts = prompts.repeat(group_size), counted.repeat(group_size)
            scores = _own_scores(dataset, rows, score) if score else named_scores(dataset, rows)
            scored = with_rewards(rows, scores["reward"])
            if dataset.task.environment:
                of_episodes, rows, scored = _first_turns(rows, scored, counts)
                total = add_tallies(total, of_episodes)
                scores = dict.fromkeys(scores, scored.rewards)
            scores = _completed(dataset, rows, scores | {"reward": scored.rewards})
            ends = dataset.tokenizer.end_tokens
            total = add_tallies(total, _tally(ends, tuple(worst.items()), rows, scores, counts))
            for place in np.flatnonzero(np.isin(ids, chosen[:SHOWN])):
                own = {"tokens": rows.tokens, "mask": rows.mask, "reward": scored.rewards}
                shown.setdefault(ids[place], {name: x[place] for name, x in own.items()})
            if keep:
                keep(ids, counts, turns, scores | _successes(scored))
            if is_concrete(rows.mask):
                jax.block_until_ready(total)
            advance(int(counts.sum()))
    means = {f"eval/{name}": tally for name, tally in total.items()}
    at_worst = {f"eval/{name}": x for name, x in worst.items()}
    samples = [shown[index] for index in sorted(shown)]
    return {
        **dataset.with_skipped(means, count, at_worst, num_samples),
        **{
            f"eval/sample_{name}": Snapshot(array=jnp.stack([x[name] for x in samples]))
            for name in samples[0]
        },
    }


def score_ranges(task: TextTask) -> dict[str, tuple[float, float] | None]:
    """The worst and the best value of each score that one completion may get."""
    shares = {"success": _SHARE, "accuracy": _SHARE}
    return {**shares, **task.score_ranges, "lenient_accuracy": _SHARE}


def read_samples(
    dataset: TokenizedDataset, snapshots: Mapping[str, np.ndarray]
) -> list[dict[str, Any]]:
    """The completions that `score_completions` kept, as JSON data."""
    if "eval/sample_tokens" not in snapshots:
        return []
    tokens, mask, rewards = (snapshots[f"eval/sample_{x}"] for x in ("tokens", "mask", "reward"))
    examples = dataset.examples[dataset.train_size :]
    return [
        {
            "prompt": dataset.prompt_of(example),
            "completion": text,
            "reward": float(reward) if np.isfinite(reward) else None,
        }
        for example, text, reward in zip(
            examples, texts_of(dataset.tokenizer, tokens, mask), rewards, strict=False
        )
    ]


@jax.jit
def _first_turns(rows: Rows, scored: Rows, counts: jax.Array) -> tuple[Tallies, Rows, Rows]:
    """The scores of whole episodes, and the rows that stand for them."""
    turns = len(rows.mask) // len(counts)
    scores = episodes.episode_scores(scored, counts.repeat(turns))
    firsts: Any = np.arange(0, len(rows.mask), turns)
    return scores, rows.take(firsts), scored.take(firsts)


def _longest_first(dataset: TokenizedDataset, ids: np.ndarray) -> np.ndarray:
    """Like lengths share a batch, to pad less, and a lack of memory shows in the first one."""
    return ids[np.argsort([-dataset.prompt_lengths[x] for x in ids], kind="stable")]


@contextlib.contextmanager
def _working(label: str, total: int, unit: str, array: Any) -> Iterator[Callable[[int], None]]:
    """Tracing does none of the work, and so shows none."""
    if not is_concrete(array):
        yield lambda units: None
        return
    with activity.working(label, total, unit) as advance:
        yield advance


def _successes(scored: Rows) -> dict[str, jax.Array]:
    has_won = scored.notes.get("succeeds")
    return {} if has_won is None else {"success": has_won & ~scored.has_failed}


def _own_scores(
    dataset: TokenizedDataset, rows: Rows, score: Callable[[Rows], jax.Array]
) -> dict[str, jax.Array]:
    return dict.fromkeys(["reward", *["accuracy"] * dataset.task.is_verifiable], score(rows))


def _completed(
    dataset: TokenizedDataset, rows: Rows, scores: dict[str, jax.Array]
) -> dict[str, jax.Array]:
    """With the lenient score. What a model wrote from NaN logits has no score at all."""
    if dataset.task.lenient_reward and not dataset.is_exact:
        lenient = functools.partial(dataset.task.score, lenient=True)
        scores = scores | {"lenient_accuracy": dataset.score_texts(lenient, rows)}
    is_sound = jnp.isfinite(rows.log_probs).all(1)
    return {name: jnp.where(is_sound, x, jnp.nan) for name, x in scores.items()}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tally(
    end_tokens: tuple[int, ...],
    worst: tuple[tuple[str, float | None], ...],
    rows: Rows,
    scores: dict[str, jax.Array],
    counts: jax.Array,
) -> Tallies:
    failed = counts & jnp.isnan(scores["reward"])
    return as_tallies(
        {
            **{name: mean_of_all(x, counts, dict(worst)[name]) for name, x in scores.items()},
            "length": token_mean(rows.mask.sum(1), counts),
            "truncated": token_mean(rows.is_cut_short(end_tokens), counts),
            "nonfinite_episodes": Faults(count=failed.sum(), attempts=counts.sum()),
        }
    )
