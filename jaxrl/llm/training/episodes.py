"""Plays episodes of several turns in a task's environment."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import trees
from jaxrl.llm.generation.sampler import Completions, sample
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models.decoder import Decoder, is_concrete
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.eager import on_host, repeat_while
from jaxrl.llm.training.means import token_mean
from jaxrl.llm.training.rows import Prompts, Rows
from jaxrl.llm.training.transcripts import Episodes, Transcript


def play(
    key: jax.Array,
    model: Decoder,
    dataset: TokenizedDataset,
    prompts: Prompts,
    width: int | None = None,
    *,
    group_size: int,
    sampling: Sampling,
    max_new_tokens: int,
) -> Rows:
    """A row for each turn, in the order [prompt, episode, turn], with its episode's return."""
    assert dataset.task.environment
    ids = jnp.repeat(jnp.asarray(prompts.ids), group_size)
    turns, width = dataset.task.environment.max_turns, width or prompt_width(dataset)
    blank = Transcript.blank(len(ids), turns, width)
    ongoing = Episodes(dataset, jax.device_get(ids), width) if is_concrete(key, ids) else None

    def transcribe(ids: Any, completions: Any, turn: Any) -> Transcript:
        # A compiled program keeps no Python state, so there the episodes are played again.
        episodes = ongoing or Episodes(dataset, ids, width)
        return episodes.after(completions.tokens, completions.mask, int(turn))

    def play_turn(now: tuple[Any, Completions, Transcript]) -> Any:
        turn, completions, transcript = now
        shown = _prompts_at(ids, transcript, turn).trimmed()
        drawn = sample(
            jax.random.fold_in(key, turn),
            model,
            shown.tokens,
            shown.mask,
            max_new_tokens=max_new_tokens,
            end_tokens=dataset.tokenizer.end_tokens,
            sampling=sampling,
        )
        turn, completions = _with_turn(completions, drawn, turn)
        return turn, completions, on_host(transcribe, blank, ids, completions, turn)

    zeros = jnp.zeros((turns, len(ids), max_new_tokens), jnp.float32)
    completions = Completions(
        tokens=zeros.astype(jnp.int32), mask=zeros > 0, log_probs=zeros, entropies=zeros
    )
    start = jnp.int32(0), completions, on_host(transcribe, blank, ids, completions, jnp.int32(0))
    _, completions, transcript = repeat_while(_goes_on, play_turn, start)
    return _as_rows(ids, completions, transcript, group_size)


def prompt_width(dataset: TokenizedDataset) -> int:
    """The most tokens that the prompt of any turn can have."""
    environment = dataset.task.environment
    assert environment
    shown = (1 + environment.history) * dataset.prompt_length
    usual = 2 * shown + environment.history * dataset.max_new_tokens
    if dataset.is_terse and not environment.history:  # A grid's bytes are always as many.
        usual = shown
    wanted = environment.max_prompt_tokens or usual
    return min(max(wanted, dataset.prompt_length), dataset.max_length - dataset.max_new_tokens)


def episode_scores(rows: Rows, counts: Any = True) -> dict[str, Any]:
    """An episode succeeds if the environment ends it with a positive return, and never fails."""
    played = rows.was_played & counts
    is_first = played & (rows.turn == 0)
    return {
        "success": token_mean(rows.notes["succeeds"] & ~rows.has_failed, is_first),
        "turns": token_mean(rows.notes["turns"], is_first),
        "invalid": token_mean(rows.notes["is_invalid"], played),
    }


@jax.jit
def _goes_on(now: tuple[jax.Array, Completions, Transcript]) -> jax.Array:
    turn, _, transcript = now
    return jnp.asarray(
        transcript.is_played & (jnp.arange(transcript.reward.shape[1]) == turn)
    ).any()


@jax.jit
def _prompts_at(ids: jax.Array, transcript: Transcript, turn: jax.Array) -> Prompts:
    return Prompts(ids=ids, tokens=transcript.tokens[:, turn], mask=transcript.mask[:, turn])


@jax.jit
def _with_turn(completions: Completions, drawn: Completions, turn: jax.Array) -> Any:
    return turn + 1, jax.tree.map(lambda x, new: x.at[turn].set(new), completions, drawn)


@functools.partial(jax.jit, static_argnums=3)
def _as_rows(ids: jax.Array, completions: Completions, log: Transcript, group_size: int) -> Rows:
    turns = log.reward.shape[1]
    returns = log.reward.sum(1).repeat(turns)
    whole = {
        "succeeds": log.is_over.any(1) & (log.reward.sum(1) > 0),
        "turns": log.is_played.sum(1),
    }
    log, completions = trees.merge_leading_axes(
        (log, jax.tree.map(lambda x: x.swapaxes(0, 1), completions))
    )
    completions = trees.select(log.is_played, completions, trees.zeros_like(completions))
    places = jnp.arange(len(returns), dtype=jnp.int32)
    rows = Rows.create(
        Prompts(ids=ids.repeat(turns), tokens=log.tokens, mask=log.mask), completions
    )
    return rows.replace(
        group=places // (group_size * turns),
        turn=places % turns,
        rewards=jnp.where(log.is_played, returns, 0),
        notes={
            "turn_reward": log.reward,
            "observation": log.observation,
            "is_invalid": log.is_invalid,
            **{name: x.repeat(turns) for name, x in whole.items()},
        },
    )
