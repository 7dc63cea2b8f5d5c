"""The third part: how prompts become rows."""

import abc
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import trees
from jaxrl.core.config import option
from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Faults, Metrics
from jaxrl.llm.generation.sampler import Completions, sample
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import ORDER, Order, Unmasking, unmask
from jaxrl.llm.models.decoder import Decoder, is_concrete
from jaxrl.llm.training.components import Component
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.eager import on_host, repeat_while
from jaxrl.llm.training.episodes import Episodes, Transcript
from jaxrl.llm.training.losses import token_mean
from jaxrl.llm.training.rows import Prompts, Rows


class Rollout(Component, abc.ABC):
    """Lets a model act."""

    def prompt_length(self, corpus: TokenizedDataset) -> int:
        """The most tokens that a row's prompt can have."""
        return corpus.prompt_length

    @abc.abstractmethod
    def __call__(
        self,
        key: jax.Array,
        model: Decoder,
        corpus: TokenizedDataset,
        prompts: Prompts,
        *,
        group_size: int,
        sampling: Sampling,
        max_new_tokens: int,
    ) -> Rows:
        """Rows whose `log_probs` are those of `sampling`."""


class SingleTurn(Rollout):
    """One reply for each row."""

    def check(self, corpus: TokenizedDataset, grpo: Any) -> None:
        if corpus.task.environment:
            raise ConfigError(
                f"{corpus.task.name} has several turns. Use sampo, or add multi_turn to the "
                "method: in Python, rollout=llm.MultiTurn()."
            )

    def __call__(
        self,
        key: jax.Array,
        model: Decoder,
        corpus: TokenizedDataset,
        prompts: Prompts,
        *,
        group_size: int,
        sampling: Sampling,
        max_new_tokens: int,
    ) -> Rows:
        completions = sample(
            key,
            model,
            prompts.tokens,
            prompts.mask,
            max_new_tokens=max_new_tokens,
            end_tokens=corpus.tokenizer.end_tokens,
            sampling=sampling,
            group_size=group_size,
        )
        return Rows.create(prompts, completions)


class Infilling(Unmasking, Rollout):
    """One reply of a diffusion model for each row. The notes have each token's step."""

    # In any other order, the revealed tokens do not follow the probabilities that are recorded.
    order: Order = option("random", ORDER)

    def check(self, corpus: TokenizedDataset, grpo: Any) -> None:
        self.plan(corpus.max_new_tokens)

    def __call__(
        self,
        key: jax.Array,
        model: Decoder,
        corpus: TokenizedDataset,
        prompts: Prompts,
        *,
        group_size: int,
        sampling: Sampling,
        max_new_tokens: int,
    ) -> Rows:
        canvas, plan = corpus.canvas(prompts).repeat(group_size), self.plan(max_new_tokens)
        drawn = unmask(key, model, canvas, corpus.tokenizer, plan, sampling)
        support = {} if drawn.support is None else {"support": drawn.support}
        return Rows.create(prompts, drawn).replace(notes={"step": drawn.step, **support})


class MultiTurn(Rollout):
    """Plays episodes in the task's environment. Each turn is a row, with its episode's return.

    The rows are in the order [prompt, episode, turn], and those after an episode's end are masked.
    """

    method: ClassVar[str] = "multi_turn"
    shares_prompts: ClassVar[bool] = False

    def needs_host(self, corpus: TokenizedDataset) -> bool:
        return True

    def check(self, corpus: TokenizedDataset, grpo: Any) -> None:
        if not corpus.task.environment:
            raise ConfigError(
                f"{corpus.task.name} has a single turn. Use KeyDoor or Sokoban, or give your data "
                "an environment."
            )

    def prompt_length(self, corpus: TokenizedDataset) -> int:
        environment = corpus.task.environment
        assert environment
        shown = (1 + environment.history) * corpus.prompt_length
        usual = 2 * shown + environment.history * corpus.max_new_tokens
        if corpus.is_terse and not environment.history:  # A grid's bytes are always as many.
            usual = shown
        wanted = environment.max_prompt_tokens or usual
        return min(max(wanted, corpus.prompt_length), corpus.max_length - corpus.max_new_tokens)

    def describe(self, rows: Rows) -> Metrics:
        # Counted by turn, a few long episodes would outweigh many that fail at once.
        is_first = rows.turn == 0
        faults = Faults(count=(is_first & ~rows.is_live).sum(), attempts=is_first.sum())
        scores = {f"train/{name}": x for name, x in episode_scores(rows).items()}
        return {"nonfinite/episodes": faults, **scores}

    def __call__(
        self,
        key: jax.Array,
        model: Decoder,
        corpus: TokenizedDataset,
        prompts: Prompts,
        *,
        group_size: int,
        sampling: Sampling,
        max_new_tokens: int,
    ) -> Rows:
        assert corpus.task.environment
        ids = jnp.repeat(jnp.asarray(prompts.ids), group_size)
        turns, width = corpus.task.environment.max_turns, self.prompt_length(corpus)
        blank = Transcript.blank(len(ids), turns, width)
        ongoing = Episodes(corpus, jax.device_get(ids), width) if is_concrete(key, ids) else None

        def transcribe(ids: Any, replies: Any, turn: Any) -> Transcript:
            # A compiled program keeps no Python state, so there the episodes are played again.
            episodes = ongoing or Episodes(corpus, ids, width)
            return episodes.after(replies.tokens, replies.mask, int(turn))

        def play_turn(now: tuple[Any, Completions, Transcript]) -> Any:
            turn, replies, transcript = now
            shown = _prompts_at(ids, transcript, turn).trimmed()
            drawn = sample(
                jax.random.fold_in(key, turn),
                model,
                shown.tokens,
                shown.mask,
                max_new_tokens=max_new_tokens,
                end_tokens=corpus.tokenizer.end_tokens,
                sampling=sampling,
            )
            turn, replies = _with_turn(replies, drawn, turn)
            return turn, replies, on_host(transcribe, blank, ids, replies, turn)

        zeros = jnp.zeros((turns, len(ids), max_new_tokens), jnp.float32)
        replies = Completions(
            tokens=zeros.astype(jnp.int32), mask=zeros > 0, log_probs=zeros, entropies=zeros
        )
        start = jnp.int32(0), replies, on_host(transcribe, blank, ids, replies, jnp.int32(0))
        _, replies, transcript = repeat_while(_goes_on, play_turn, start)
        rows: Rows = _as_rows(ids, replies, transcript, group_size)
        return rows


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
def _with_turn(replies: Completions, drawn: Completions, turn: jax.Array) -> Any:
    return turn + 1, jax.tree.map(lambda x, new: x.at[turn].set(new), replies, drawn)


@functools.partial(jax.jit, static_argnums=3)
def _as_rows(ids: jax.Array, replies: Completions, log: Transcript, group_size: int) -> Rows:
    turns = log.reward.shape[1]
    returns = log.reward.sum(1).repeat(turns)
    whole = {
        "succeeds": log.is_over.any(1) & (log.reward.sum(1) > 0),
        "turns": log.is_played.sum(1),
    }
    log, replies = trees.merge_leading_axes(
        (log, jax.tree.map(lambda x: x.swapaxes(0, 1), replies))
    )
    replies = trees.select(log.is_played, replies, trees.zeros_like(replies))
    places = jnp.arange(len(returns), dtype=jnp.int32)
    rows = Rows.create(Prompts(ids=ids.repeat(turns), tokens=log.tokens, mask=log.mask), replies)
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
