"""The Python side of a rollout of several turns: it steps environments and writes prompts."""

import functools
import zlib
from typing import Any

import numpy as np

from jaxrl.core.record import Record
from jaxrl.llm.generation.text import encode_prompt, texts_of
from jaxrl.llm.tasks.environment import Turn, followed_by
from jaxrl.llm.tasks.guard import as_number
from jaxrl.llm.training.dataset import TokenizedDataset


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
        self._examples = [dataset.examples[index] for index in ids]
        self._transcript = Transcript.blank(len(ids), self._environment.max_turns, width)
        self._states: list[Any] = [None] * len(ids)
        self._shown: list[list[str]] = [[] for _ in ids]
        self._turn, self._encode = 0, functools.cache(self._prompt_tokens)
        self._ids = [int(index) for index in ids]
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
        example = self._examples[episode]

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
        if not (isinstance(turn, Turn) and isinstance(turn.observation, str)):
            raise TypeError("not a llm.Turn whose observation is text")
        log, now, shown = self._transcript, self._turn, self._shown[episode]
        if completion is not None:
            log.reward[episode, now - 1] = as_number(turn.reward)
            log.is_invalid[episode, now - 1] = not turn.is_valid
            log.is_over[episode, now - 1] = turn.is_over
            shown.append(completion)
        if turn.is_over or now == self._environment.max_turns:
            return True
        shown.append(turn.observation)
        recent = "\n".join(shown[-1 - 2 * self._environment.history :])
        tokens = self._encode(self._ids[episode], recent)
        if not 0 < len(tokens) <= self._width:
            raise ValueError(f"{len(tokens)} tokens, and max_prompt_tokens allows {self._width}")
        self._states[episode], log.is_played[episode, now] = turn.state, True
        log.tokens[episode, now, -len(tokens) :] = tokens
        log.mask[episode, now, -len(tokens) :] = True
        log.observation[episode, now] = zlib.crc32(turn.observation.encode())
        return True

    def _prompt_tokens(self, index: int, recent: str) -> list[int]:
        dataset, example = self._dataset, self._dataset.examples[index]
        prompt = recent if dataset.is_terse else followed_by(example.fields["prompt"], recent)
        return encode_prompt(dataset.tokenizer, prompt, dataset.chat)
