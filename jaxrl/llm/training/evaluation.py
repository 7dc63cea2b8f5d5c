"""Scores on held-out examples."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.metrics import Faults, Mean, Snapshot, Tallies, add_tallies, as_tallies
from jaxrl.llm.generation.text import texts_of
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import sizing
from jaxrl.llm.training.dataset import SHOWN, TokenizedDataset
from jaxrl.llm.training.losses import token_mean
from jaxrl.llm.training.means import lowest, mean_of_all, with_skipped
from jaxrl.llm.training.rewards import with_rewards
from jaxrl.llm.training.rollouts import Infilling, MultiTurn, Rollout, SingleTurn, episode_scores
from jaxrl.llm.training.rows import Rows

TARGETS_AT_ONCE = 128


def rows_at_once(
    model: Decoder, corpus: TokenizedDataset, max_new_tokens: int | None = None
) -> int:
    """How many replies to decode together."""
    length = max_new_tokens or corpus.max_new_tokens
    return sizing.sampled_at_once(model.architecture, corpus.prompt_length, length)


def held_out_batches(corpus: TokenizedDataset, count: int, size: int) -> Iterator[tuple[Any, Any]]:
    """Ids, and which of them count: repeats fill the last batch, to need no other program."""
    ids = corpus.held_out_sample(count)[0]
    count = len(ids)
    size = -(-count // -(-count // size))
    for start in range(0, count, size):
        places = np.arange(start, start + size, dtype=np.int32)
        yield ids[places % count], places < count


def in_batches(ids: Any, most: int) -> Any:
    """[batches, size]. The first ids fill the last batch."""
    count = -(-len(ids) // most)
    return ids[np.arange(count * -(-len(ids) // count)) % len(ids)].reshape(count, -1)


def judge_targets(
    measure: Callable[[Rows], Mapping[str, Mean]],
    corpus: TokenizedDataset,
    count: int,
    batch_size: int = TARGETS_AT_ONCE,
    worst: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Adds up `measure` of the replies that held-out examples would teach.

    An example that is too long for that gets the `worst` scores.
    """
    total: Tallies = {}
    for ids, counts in held_out_batches(corpus, count, batch_size):
        rows = corpus.targets(ids).trimmed()
        rows = rows.replace(mask=rows.mask & counts.repeat(rows.per_prompt)[:, None])
        total = add_tallies(total, as_tallies(measure(rows)))
    scores = {f"eval/{name}": tally for name, tally in total.items()}
    return with_skipped(scores, corpus, count, worst or {})


def judge_replies(
    key: jax.Array,
    model: Decoder,
    corpus: TokenizedDataset,
    *,
    count: int,
    batch_size: int,
    max_new_tokens: int,
    temperature: float = 0.0,
    score: Callable[[Rows], jax.Array] | None = None,
    score_range: tuple[float, float] | None = None,
    unmasking: Unmasking | None = None,
) -> dict[str, Mean | Faults | Snapshot]:
    """The task's scores of the model's replies, and the first few replies themselves.

    `score` replaces the task's, and `score_range` is its own.
    """
    worst = lowest(score_range if score else corpus.task.score_range)
    total: Tallies = {}
    shown: dict[str, Any] = {}
    rollout: Rollout = MultiTurn() if corpus.task.environment else SingleTurn()
    rollout = Infilling(**vars(unmasking)) if unmasking else rollout
    for index, (ids, counts) in enumerate(held_out_batches(corpus, count, batch_size)):
        rows = rollout(
            jax.random.fold_in(key, index),
            model,
            corpus,
            corpus.prompts(ids),
            group_size=1,
            sampling=Sampling(temperature=temperature),
            max_new_tokens=max_new_tokens,
        )
        scored = with_rewards(rows, (score or corpus.score)(rows))
        if corpus.task.environment:
            of_episodes, rows, scored = _first_turns(rows, scored, counts)
            total = add_tallies(total, of_episodes)
        total = add_tallies(total, _scores(corpus, rows, scored.rewards, counts, worst))
        shown = shown or {"tokens": rows.tokens, "mask": rows.mask, "reward": scored.rewards}
    scores = {f"eval/{name}": tally for name, tally in total.items()}
    shares = dict.fromkeys(("eval/accuracy", "eval/lenient_accuracy", "eval/success"), 0.0)
    return {
        **with_skipped(scores, corpus, count, {"eval/reward": worst, **shares}),
        **{f"eval/sample_{name}": Snapshot(array=x[:SHOWN]) for name, x in shown.items()},
    }


def read_samples(
    corpus: TokenizedDataset, snapshots: Mapping[str, np.ndarray]
) -> list[dict[str, Any]]:
    """The replies that `judge_replies` kept, as JSON data."""
    if "eval/sample_tokens" not in snapshots:
        return []
    tokens, mask, rewards = (snapshots[f"eval/sample_{x}"] for x in ("tokens", "mask", "reward"))
    examples = corpus.examples[corpus.train_size :]
    return [
        {
            "prompt": corpus.prompt_of(example),
            "completion": text,
            "reward": float(reward) if np.isfinite(reward) else None,
        }
        for example, text, reward in zip(
            examples, texts_of(corpus.tokenizer, tokens, mask), rewards, strict=False
        )
    ]


@jax.jit
def _first_turns(rows: Rows, scored: Rows, counts: jax.Array) -> tuple[Tallies, Rows, Rows]:
    """The scores of whole episodes, and the rows that stand for them."""
    turns = len(rows.mask) // len(counts)
    scores = episode_scores(scored, counts.repeat(turns))
    firsts: Any = np.arange(0, len(rows.mask), turns)
    return scores, rows.take(firsts), scored.take(firsts)


def _scores(
    corpus: TokenizedDataset, rows: Rows, rewards: jax.Array, counts: Any, worst: float | None
) -> Tallies:
    shares = {}
    if corpus.task.is_verifiable:
        shares["accuracy"] = rewards
    if corpus.task.lenient_reward and not corpus.is_exact:
        lenient = functools.partial(corpus.task.score, lenient=True)
        shares["lenient_accuracy"] = corpus.score_texts(lenient, rows)
    tallies: Tallies = _tally(corpus.tokenizer.end_tokens, worst, rows, rewards, counts, shares)
    return tallies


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
