"""Episodes of several turns. Python steps the task's environment, and a model takes each turn."""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Record, trees
from jaxrl.llm.cache import derived
from jaxrl.llm.generation.sampler import Completions, sample
from jaxrl.llm.generation.text import encode_example, texts_of
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models.decoder import Decoder, is_concrete
from jaxrl.llm.tasks.environment import ChatEnvironment, Turn, followed_by, observation_of
from jaxrl.llm.tasks.guard import as_number
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.eager import on_host, repeat_while
from jaxrl.llm.training.rows import Prompts, Rows, token_mean

_TOKENS_OF_A_MESSAGE = 256
"""The room that a conversation leaves for each observation, with the template's own tokens."""


class Transcript(Record):
    """Arrays are [episodes, turns], and those of prompts have their tokens too."""

    tokens: Any
    mask: Any
    is_played: Any
    observation: Any
    """A checksum of its text."""
    reward: Any
    """NaN where the environment failed."""
    is_invalid: Any
    is_over: Any

    @classmethod
    def blank(cls, episodes: int, turns: int, width: int) -> "Transcript":
        """Of no turn. A prompt that is never shown has one token, so that it can be sampled."""
        shape = episodes, turns
        mask = np.broadcast_to(np.arange(width) == width - 1, (*shape, width)).copy()
        return cls(
            tokens=np.zeros(mask.shape, np.int32),
            mask=mask,
            observation=np.zeros(shape, np.uint32),
            reward=np.zeros(shape, np.float32),
            **{name: np.zeros(shape, bool) for name in ("is_played", "is_invalid", "is_over")},
        )


class Episodes:
    """One for each of some examples."""

    def __init__(self, dataset: TokenizedDataset, ids: np.ndarray, width: int) -> None:
        assert dataset.task.environment
        self._dataset, self._environment, self._width = dataset, dataset.task.environment, width
        self._transcript = Transcript.blank(len(ids), self._environment.max_turns, width)
        self._states: list[Any] = [None] * len(ids)
        self._shown: list[list[str]] = [[] for _ in ids]
        self._turn, self._encode = 0, functools.cache(self._prompt_tokens)
        self._ids = [int(index) for index in ids]
        self._conversations = [dataset.examples[index].prompt for index in self._ids]
        for episode in range(len(ids)):
            self._transcript.is_played[episode, 0] = True
            self._advance(episode, None)

    def after(self, tokens: np.ndarray, mask: np.ndarray, turns: int) -> Transcript:
        """Takes any new ones of the first turns, [turns, episodes, L], and shows what follows."""
        while self._turn < turns:
            completions = texts_of(self._dataset.tokenizer, tokens[self._turn], mask[self._turn])
            self._turn += 1
            for episode in np.flatnonzero(self._transcript.is_played[:, self._turn - 1]).tolist():
                if np.isfinite(self._transcript.reward[episode, self._turn - 1]):
                    self._advance(episode, completions[episode])
        return Transcript(**{name: x.copy() for name, x in vars(self._transcript).items()})

    def _advance(self, episode: int, completion: str | None) -> None:
        example = self._dataset.examples[self._ids[episode]]

        def act() -> Any:
            if completion is not None:
                return self._environment.step(self._states[episode], completion)
            state, observation = self._environment.reset(dict(example.fields))
            return Turn(state=state, observation=observation)

        record = functools.partial(self._record, episode, completion)
        if not self._dataset.task.guard.call(
            "environment", act, record, example.origin, completion or ""
        ):
            self._transcript.reward[episode, max(self._turn - 1, 0)] = np.nan

    def _record(self, episode: int, completion: str | None, turn: Any) -> bool:
        observation = observation_of(turn, self._environment)
        log, now = self._transcript, self._turn
        if completion is not None:
            log.reward[episode, now - 1] = as_number(turn.reward)
            log.is_invalid[episode, now - 1] = not turn.is_valid
            log.is_over[episode, now - 1] = turn.is_over
        if turn.is_over or now == self._environment.max_turns:
            return True
        tokens = self._next_prompt(episode, completion, turn)
        if not 0 < len(tokens) <= self._width:
            raise ValueError(f"{len(tokens)} tokens, and max_prompt_tokens allows {self._width}")
        self._states[episode], log.is_played[episode, now] = turn.state, True
        log.tokens[episode, now, -len(tokens) :] = tokens
        log.mask[episode, now, -len(tokens) :] = True
        log.observation[episode, now] = zlib.crc32(observation.encode())
        return True

    def _next_prompt(self, episode: int, completion: str | None, turn: Turn) -> list[int]:
        index, environment = self._ids[episode], self._environment
        if isinstance(environment, ChatEnvironment):
            prompts = self._conversations
            if completion is not None:
                prompts[episode] = environment.conversation(prompts[episode], completion, turn)
            return _encode(self._dataset, index, prompts[episode])
        shown = self._shown[episode]
        shown += [] if completion is None else [completion]
        shown.append(str(turn.observation))
        return self._encode(index, "\n".join(shown[-1 - 2 * environment.history :]))

    def _prompt_tokens(self, index: int, recent: str) -> list[int]:
        dataset, example = self._dataset, self._dataset.examples[index]
        prompt = recent if dataset.is_terse else followed_by(example.fields["prompt"], recent)
        return _encode(dataset, index, prompt)


@derived
def check_template(dataset: TokenizedDataset) -> None:
    """Refuses a model that could not be shown the second turn of a conversation."""
    if isinstance(environment := dataset.task.environment, ChatEnvironment):
        turn = Turn(state=None, observation="An observation.")
        try:
            _encode(dataset, 0, environment.conversation(dataset.examples[0].prompt, "A.", turn))
        except ConfigError as error:
            raise ConfigError(
                f"{type(environment).__name__} needs a chat template that shows messages of the "
                f"role {environment.role}. {error}"
            ) from error


def _encode(dataset: TokenizedDataset, index: int, prompt: Any) -> list[int]:
    return encode_example(dataset.tokenizer, dataset.examples[index], dataset.chat, prompt)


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
    batch_size: int | None = None,
) -> Rows:
    """A row for each turn, in the order [prompt, episode, turn], with its episode's return."""
    assert dataset.task.environment
    check_template(dataset)
    ids = jnp.repeat(jnp.asarray(prompts.ids), group_size)
    turns, width = dataset.task.environment.max_turns, width or prompt_width(dataset)
    blank = Transcript.blank(len(ids), turns, width)
    ongoing, keeps_state = list[Episodes](), is_concrete(key, ids)

    def transcribe(ids: Any, completions: Any, turn: Any) -> Transcript:
        # A compiled program keeps no Python state, so there the episodes are played again.
        episodes = ongoing[0] if ongoing else Episodes(dataset, ids, width)
        ongoing[:] = [episodes] * keeps_state
        return episodes.after(completions.tokens, completions.mask, int(turn))

    def play_turn(now: tuple[Any, Completions, Transcript]) -> Any:
        turn, completions, transcript = now
        shown, row_ids = _prompts_at(ids, transcript, turn)
        shown = shown.trimmed()
        drawn = sample(
            jax.random.fold_in(key, turn),
            model,
            shown.tokens,
            shown.mask,
            max_new_tokens=max_new_tokens,
            end_tokens=dataset.tokenizer.end_tokens,
            sampling=sampling,
            batch_size=batch_size,
            row_ids=row_ids,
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
    if isinstance(environment, ChatEnvironment):
        # A completion may take more tokens when its text is read back.
        each_turn = 2 * dataset.max_new_tokens + _TOKENS_OF_A_MESSAGE
        usual = dataset.prompt_length + (environment.max_turns - 1) * each_turn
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
    return (transcript.is_played & (jnp.arange(transcript.reward.shape[1]) == turn)).any()


@jax.jit
def _prompts_at(ids: jax.Array, log: Transcript, turn: jax.Array) -> tuple[Prompts, jax.Array]:
    """With the `row_ids` that leave out the episodes that are over."""
    row_ids = jnp.where(log.is_played[:, turn], jnp.arange(len(ids)), -1)
    return Prompts(ids=ids, tokens=log.tokens[:, turn], mask=log.mask[:, turn]), row_ids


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
    by_episode = jax.tree.map(lambda x: x.swapaxes(0, 1), completions)
    log, completions = trees.merge_leading_axes((log, by_episode))
    completions = trees.select(log.is_played, completions, trees.zeros_like(completions))
    places = jnp.arange(len(returns), dtype=jnp.int32)
    prompts = Prompts(ids=ids.repeat(turns), tokens=log.tokens, mask=log.mask)
    rows = Rows.create(prompts, completions)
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
