"""Judges of which of two completions is the better.

A judge takes four lists, `(prompts, rubrics, firsts, seconds)`, and gives for each place 1 if the
first completion is better, 0 if it is worse, and a half for a tie.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import describe
from jaxrl.llm.generation.layout import bucket
from jaxrl.llm.generation.text import encode_prompt, pad_left
from jaxrl.llm.models.chat_template import as_transcript
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.guard import Guard, as_share
from jaxrl.llm.training import memory

Judge = Callable[[list[Any], list[str], list[str], list[str]], Sequence[float]]
JUDGE_PARAMETERS = ("prompts", "rubrics", "firsts", "seconds")
RUBRIC = "Prefer the reply that does what was asked, correctly and clearly."

_QUESTION = (
    "{rubric}\n\nTask:\n{prompt}\n\nReply A:\n{first}\n\nReply B:\n{second}\n\n"
    "Which reply is better? Answer with the letter A or B."
)
_ROWS_AT_ONCE = 8


@dataclasses.dataclass(frozen=True, slots=True)
class Match:
    """Two completions of one prompt."""

    example: Example
    rubric: str
    first: str
    second: str


class ModelJudge:
    """Compares a language model's logits of `A` and `B`. What is too long for it gets NaN."""

    def __init__(self, model: Decoder, tokenizer: Tokenizer) -> None:
        self._model, self._tokenizer = model, tokenizer
        labels = [tokenizer.encode(x, add_special_tokens=False)[-1] for x in ("A", " A", "B", " B")]
        self._labels = np.reshape(labels, (2, 2))

    def __call__(self, prompts: Any, rubrics: Any, firsts: Any, seconds: Any) -> list[float]:
        questions = [self._encode(*x) for x in zip(prompts, rubrics, firsts, seconds, strict=True)]
        most, verdicts = self._model.architecture.max_length, np.full(len(questions), np.nan)
        order = [x for x in np.argsort([*map(len, questions)]) if len(questions[x]) <= most]
        for start in range(0, len(order), _ROWS_AT_ONCE):
            chosen = np.resize(order[start : start + _ROWS_AT_ONCE], _ROWS_AT_ONCE)
            tokens, mask = pad_left([questions[index] for index in chosen])
            left = [(0, 0), (bucket(tokens.shape[1]) - tokens.shape[1], 0)]
            margins = _margins(self._model, np.pad(tokens, left), np.pad(mask, left), self._labels)
            verdicts[chosen] = np.heaviside(margins, 0.5)
        return list(map(float, verdicts))

    def _behaviour_parts(self) -> dict[str, Any]:
        checksum = 0
        for weights in jax.tree.leaves(self._model):
            checksum = zlib.crc32(np.asarray(weights).tobytes(), checksum)
        return {
            "weights": f"{checksum:08x}",
            "architecture": (describe(self._model.architecture), self._model.dtype),
            "tokenizer": self._tokenizer.files,
        }

    def _encode(self, prompt: Any, rubric: str, first: str, second: str) -> list[int]:
        prompt = as_transcript(prompt)
        question = _QUESTION.format(rubric=rubric, prompt=prompt, first=first, second=second)
        cue = "" if self._tokenizer.has_chat_template else "\nAnswer:"
        return encode_prompt(self._tokenizer, question + cue, None)


def bytes_of(model: Decoder, tokens: int) -> int:
    """What a `ModelJudge` takes, on a prompt and two replies of so many tokens."""
    length = bucket(min(tokens + len(RUBRIC + _QUESTION), model.architecture.max_length))
    kept = memory.on_a_device(model, model) + memory.weight_copies(model, False)
    return kept + memory.pass_bytes(model, _ROWS_AT_ONCE, length, False)


@jax.jit
def _margins(model: Decoder, tokens: Any, mask: Any, labels: Any) -> jax.Array:
    logits = jax.nn.logsumexp(model.logits(model.hidden(tokens, mask)[0][:, -1])[:, labels], -1)
    return logits[:, 0] - logits[:, 1]


def ask(judge: Judge, matches: Sequence[Match], guard: Guard, batch_size: int) -> np.ndarray:
    """A verdict on each match, or NaN. A batch that fails is asked again one match at a time."""

    def verdicts(batch: Sequence[Match]) -> list[float]:
        def as_list(given: Any) -> list[Any]:
            if len(given) != len(batch):
                raise ValueError(f"not {len(batch)} verdicts")
            return list(given)

        def guarded(function: Any, convert: Any, match: Match) -> Any:
            return guard.call("judge", function, convert, match.example.origin, match.first)

        columns = zip(
            *((x.example.prompt, x.rubric, x.first, x.second) for x in batch), strict=True
        )
        given = guarded(functools.partial(judge, *map(list, columns)), as_list, batch[0])
        if given is None:
            return [verdicts([one])[0] for one in batch] if batch[1:] else [math.nan]
        read = [guarded(lambda x=x: x, as_share, one) for x, one in zip(given, batch, strict=True)]
        return [math.nan if x is None else x for x in read]

    starts = range(0, len(matches), batch_size)
    return np.array([x for start in starts for x in verdicts(matches[start : start + batch_size])])
