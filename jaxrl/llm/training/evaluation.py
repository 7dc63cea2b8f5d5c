"""Scores on held-out examples."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Faults, Mean
from jaxrl.core.metrics import Snapshot, Tallies, add_tallies, as_tallies
from jaxrl.llm.generation.text import texts_of
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import episodes, sizing
from jaxrl.llm.training.dataset import SHOWN, TokenizedDataset
from jaxrl.llm.training.decoding import complete
from jaxrl.llm.training.rows import Rows, lowest, mean_of_all, token_mean, with_rewards

TARGETS_AT_ONCE = 128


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
    for ids, counts in dataset.held_out_batches(count, batch_size):
        rows = dataset.targets(ids).trimmed()
        rows = rows.replace(mask=rows.mask & counts.repeat(rows.per_prompt)[:, None])
        total = add_tallies(total, as_tallies(measure(rows)))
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
    temperature: float = 0.0,
    score: Callable[[Rows], jax.Array] | None = None,
    score_range: tuple[float, float] | None = None,
    unmasking: Unmasking | None = None,
) -> dict[str, Mean | Faults | Snapshot]:
    """The task's scores of the model's completions, and the first few completions themselves.

    `score` replaces the task's, and `score_range` is its own.
    """
    worst = lowest(score_range if score else dataset.task.score_range)
    batch_size = batch_size or sizing.rows_at_once(model, dataset, max_new_tokens)
    total: Tallies = {}
    shown: dict[str, Any] = {}
    rollout: Callable[..., Rows] = functools.partial(complete, unmasking=unmasking)
    if dataset.task.environment and not unmasking:
        rollout = episodes.play
    for index, (ids, counts) in enumerate(dataset.held_out_batches(count, batch_size)):
        rows = rollout(
            jax.random.fold_in(key, index),
            model,
            dataset,
            dataset.prompts(ids),
            group_size=1,
            sampling=Sampling(temperature=temperature),
            max_new_tokens=max_new_tokens,
        )
        scored = with_rewards(rows, (score or dataset.score)(rows))
        if dataset.task.environment:
            of_episodes, rows, scored = _first_turns(rows, scored, counts)
            total = add_tallies(total, of_episodes)
        total = add_tallies(total, _scores(dataset, rows, scored.rewards, counts, worst))
        shown = shown or {"tokens": rows.tokens, "mask": rows.mask, "reward": scored.rewards}
    scores = {f"eval/{name}": tally for name, tally in total.items()}
    shares = dict.fromkeys(("eval/accuracy", "eval/lenient_accuracy", "eval/success"), 0.0)
    return {
        **dataset.with_skipped(scores, count, {"eval/reward": worst, **shares}),
        **{f"eval/sample_{name}": Snapshot(array=x[:SHOWN]) for name, x in shown.items()},
    }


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


def _scores(
    dataset: TokenizedDataset, rows: Rows, rewards: jax.Array, counts: Any, worst: float | None
) -> Tallies:
    shares = {}
    if dataset.task.is_verifiable:
        shares["accuracy"] = rewards
    if dataset.task.lenient_reward and not dataset.is_exact:
        lenient = functools.partial(dataset.task.score, lenient=True)
        shares["lenient_accuracy"] = dataset.score_texts(lenient, rows)
    return _tally(dataset.tokenizer.end_tokens, worst, rows, rewards, counts, shares)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tally(
    end_tokens: tuple[int, ...],
    worst: float | None,
    rows: Rows,
    rewards: jax.Array,
    counts: jax.Array,
    shares: dict[str, jax.Array],
) -> Tallies:
    failed = counts & jnp.isnan(rewards)
    return as_tallies(
        {
            "reward": mean_of_all(rewards, counts, worst),
            **{name: mean_of_all(x, counts, 0.0) for name, x in shares.items()},
            "length": token_mean(rows.mask.sum(1), counts),
            "truncated": token_mean(rows.is_cut_short(end_tokens), counts),
            "nonfinite_episodes": Faults(count=failed.sum(), attempts=counts.sum()),
        }
    )
