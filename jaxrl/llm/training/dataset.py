"""A task as one tokenizer reads it."""

import dataclasses
import functools
import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Mean
from jaxrl.llm.cache import derived
from jaxrl.llm.generation.text import is_chat, pad_left, texts_of
from jaxrl.llm.generation.unmasking import MaskedSequence
from jaxrl.llm.models.decoder import is_concrete
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.tasks.examples import Example, difficulties
from jaxrl.llm.tasks.task import RewardFunction, TextTask
from jaxrl.llm.training.eager import floats, on_host
from jaxrl.llm.training.rows import Prompts, Rows, trimmed_length
from jaxrl.llm.training.targets import Targets as Targets, encode, encode_completion

MAX_TOKENS = 2**28
SHOWN = 4
"""The completions of so many of the first held-out prompts are logged."""

_DEFAULT_NEW_TOKENS = 64
_MEASURED_ANSWERS = 2000
_IN_A_GAP = "for their completion, which max_new_tokens limits"
_logger = logging.getLogger("jaxrl")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoding:
    """How examples become tokens."""

    tokenizer: Tokenizer
    targets: Targets
    chat: bool | None
    max_length: int
    max_new_tokens: int | None
    skip_long: bool
    reserved: int = 0
    """The least room to leave for a completion that is sampled."""
    has_gap: bool = False
    """Whether a completion fills a gap of `max_new_tokens`, as a diffusion model's does."""


class TokenizedDataset:
    """Tables of tokens. The ids below `train_size` are for training, and the others held out.

    Every method works on traced arrays too. Those that read text then call back to Python.
    """

    def __init__(self, task: TextTask, encoding: Encoding) -> None:
        self.task, self.encoding, self.chat = task, encoding, encoding.chat
        tokenizer = self.tokenizer = encoding.tokenizer
        max_length = self.max_length = encoding.max_length
        targets, has_gap, skip_long = encoding.targets, encoding.has_gap, encoding.skip_long
        self.background: dict[int, Any] = {}
        """What a run has left running until `release`, by the thread that drives the run."""
        examples = [*task.train, *task.held_out]
        has_answers = all(x.answer is not None for x in examples)
        self.can_score = bool(task.reward or task.environment) or has_answers
        self.is_terse = tokenizer.reads_bytes and all(x.terse_prompt for x in examples)
        is_exact = tokenizer.reads_bytes and task.has_one_answer
        self.is_exact = self.can_score and (is_exact if task.exact is None else task.exact)

        encoded = [encode(tokenizer, x, self.chat, targets, self.is_terse) for x in examples]
        prompts, completions = [x.prompt for x in encoded], [x.targets for x in encoded]
        several = (x for x, y in zip(examples, encoded, strict=True) if not y.is_single_turn)
        self._first_of_several_turns = next(several, None)
        if has_gap:
            self.require_one_completion("a diffusion model")
        _warn_of_lost_reasoning(
            [x for x, y in zip(examples, encoded, strict=True) if y.loses_reasoning]
        )
        answers = [self._encode_answer(x) for x in examples if self.is_exact]
        if has_gap:  # A text that fills its gap needs no end token.
            answers = [x[:-1] if len(x) - 1 == encoding.max_new_tokens else x for x in answers]
        self.longest_answer = max(map(len, answers), default=0)
        usual = task.environment.max_new_tokens if task.environment else _DEFAULT_NEW_TOKENS
        if not (encoding.max_new_tokens or self.is_exact or has_gap) and task.reads_final_answers:
            left = max_length - max(map(len, prompts))
            usual = max(usual, min(self._room_to_work(examples), left))
        self.max_new_tokens = encoding.max_new_tokens or self.longest_answer or usual
        room = max(self.max_new_tokens, encoding.reserved) if self.can_score or not targets else 0
        lengths = [
            max(
                [len(x.prompt) + room if room else 0, *(len(x.context) + len(y) for y in x.targets)]
            )
            for x in encoded
        ]
        suffixes = [self._encode_text(x.text("suffix")) for x in examples] if has_gap else []
        if has_gap:
            around = zip(prompts, suffixes, strict=True)
            lengths = [len(x) + self.max_new_tokens + len(y) for x, y in around]
        kept = _short_enough(examples, lengths, max_length, skip_long)
        if has_gap:
            lengths = [max(map(len, x), default=1) - 1 for x in completions]
            fitting = _short_enough(examples, lengths, self.max_new_tokens, skip_long, _IN_A_GAP)
            kept = sorted(set(kept) & set(fitting))

        self.examples = [examples[index] for index in kept]
        self.train_size = sum(index < len(task.train) for index in kept)
        self.held_out_size = len(kept) - self.train_size
        self._held_out = [index - len(task.train) for index in kept[self.train_size :]]
        if not (self.held_out_size and (self.train_size or not task.train)):
            raise ConfigError(f"Too few examples fit in {max_length:,} tokens to train and score.")
        self.prompt_lengths = [len(prompts[index]) for index in kept]
        # The contexts follow the prompts in one table, unless they are the prompts.
        contexts = [encoded[index].context for index in kept if self._first_of_several_turns]
        self._first_context = len(contexts)
        self.prompt_length = max([*self.prompt_lengths, *map(len, contexts)])
        self.target_length = max((len(x) for index in kept for x in completions[index]), default=0)
        self.suffix_length = max((len(suffixes[index]) for index in kept if suffixes), default=0)
        around_a_completion = self.prompt_length + self.suffix_length
        self.size = len(kept) * (around_a_completion + self.target_length * len(completions[0]))
        self.size += len(contexts) * self.prompt_length
        if self.size > MAX_TOKENS:
            raise ConfigError(
                f"Padded to the longest, the examples have {self.size:,} tokens, and the limit is "
                f"{MAX_TOKENS:,}. Use fewer, or set max_length and skip_long."
            )
        self._prompts = pad_left([prompts[index] for index in kept] + contexts)
        self._answers = pad_right([answers[index] for index in kept if answers])
        self._suffixes = pad_right([suffixes[index] for index in kept if suffixes])
        flat = pad_right([completion for index in kept for completion in completions[index]])
        self._targets = flat.reshape(len(kept), len(completions[0]), self.target_length)

    @functools.cached_property
    def levels(self) -> np.ndarray:
        """The rank of each training example's difficulty."""
        levels = difficulties(self.examples[: self.train_size])
        return np.unique(levels, return_inverse=True)[1].astype(np.int32)

    @functools.cached_property
    def trained_on(self) -> int:
        """How many held-out examples have prompts that training has too."""
        return 0 if self.task.drop_overlap else len(self.task.trained_on())

    def variant(self, task: TextTask | None = None, **changes: Any) -> "TokenizedDataset":
        """This task or another, encoded in the same way but for some fields of `Encoding`."""
        return tokenize(task or self.task, dataclasses.replace(self.encoding, **changes))

    @derived
    def held_out_sample(self, count: int) -> tuple[np.ndarray, int]:
        """Of so many held-out examples, the ids of those that fit, and the number of the others."""
        ids = {place: self.train_size + k for k, place in enumerate(self._held_out)}
        places = fair_sample(self.task, len(self.task.held_out), count, self._held_out[:SHOWN])
        fitting = np.array([ids[place] for place in places if place in ids], np.int32)
        return fitting, len(places) - len(fitting)

    def held_out_batches(self, count: int, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The `batches` of so many held-out examples."""
        return batches(self.held_out_sample(count)[0], most)

    def with_skipped(
        self,
        metrics: Mapping[str, Any],
        count: int,
        worst: Mapping[str, float | None],
        rows: int = 1,
    ) -> dict[str, Any]:
        """Counts each held-out example that was too long as so many rows of the `worst` scores.

        A metric that has no worst score stays that of the examples that fit.
        """
        skipped, found = self.held_out_sample(count)[1], dict(metrics)
        for name, score in worst.items() if skipped else ():
            if name in found and score is not None:
                mean, weight = found[name], skipped * rows
                found[name] = Mean(total=mean.total + weight * score, weight=mean.weight + weight)
        counts = {"eval/skipped": skipped, "eval/trained_on": self.trained_on}
        return found | {name: jnp.float32(x) for name, x in counts.items() if x}

    def prompts(self, ids: Any) -> Prompts:
        """Those of some examples, which completions are sampled from."""
        return self._from_table(ids, ids)

    def targets(self, ids: Any) -> Rows:
        """What some examples teach: one completion each, or the chosen and then the rejected.

        A conversation is one row, whose prompt precedes its first turn and whose mask has gaps.
        """
        places = (np.asarray(ids) if is_concrete(ids) else ids) + self._first_context
        return Rows.given(self._from_table(ids, places), self.target_tokens(ids))

    def target_tokens(self, ids: Any) -> Any:
        """The same as `Rows.given` takes them. See `require_one_completion`."""
        return look_up(self._targets, ids).reshape(-1, self.target_length)

    def require_one_completion(self, method: str) -> None:
        """On behalf of a method that takes `target_tokens` as whole completions of `prompts`."""
        if example := self._first_of_several_turns:
            raise ConfigError(
                f"In {example.origin}: {method} learns one completion of a prompt, and this has "
                "several turns of the assistant's, or one that the chat template sets after "
                "another prompt. Give each turn a row, with the messages before it as the prompt."
            )

    def masked(self, prompts: Prompts) -> MaskedSequence:
        """Each prompt, a gap for the completion, and the example's suffix."""
        suffix = look_up(self._suffixes, prompts.ids)
        before, after = (prompts.tokens, prompts.mask), (suffix, suffix >= 0)
        return _around(before, self.max_new_tokens, after)

    def score(self, rows: Rows) -> jax.Array:
        """The task's own score of each row."""
        if self.task.environment:
            return rows.rewards
        if not self.is_exact:
            return self.score_texts(self.task.score, rows)
        width = max(rows.tokens.shape[1], self.longest_answer)
        written, expected = (
            jnp.pad(x, [(0, 0), (0, width - x.shape[1])], constant_values=-1)
            for x in (rows.padded, look_up(self._answers, rows.ids))
        )
        return (written == expected).all(1).astype(jnp.float32)

    def score_texts(
        self, function: Callable[[str, Example], Any], rows: Rows, *shape: int
    ) -> jax.Array:
        """`function(reply, example)` for each row: a number, or an array of this shape."""

        def score(ids: Any, tokens: Any, mask: Any) -> np.ndarray:
            pairs = zip(texts_of(self.tokenizer, tokens, mask), np.asarray(ids), strict=True)
            return np.array([function(text, self.examples[i]) for text, i in pairs], np.float32)

        arrays = rows.ids, rows.tokens, rows.mask
        return jnp.asarray(on_host(score, floats(len(rows.mask), *shape), *arrays))

    def ask(
        self,
        noun: str,
        function: RewardFunction,
        convert: Callable[[Any], Any],
        rows: Rows,
        *shape: int,
    ) -> jax.Array:
        """The same for `convert` of a user's function, with NaN where either fails."""

        def guarded(text: str, example: Example) -> Any:
            value = self.task.ask(noun, function, convert, text, example)
            return np.full(shape, np.nan) if value is None else value

        return self.score_texts(guarded, rows, *shape)

    def prompt_of(self, example: Example) -> Any:
        """The wording that this tokenizer gets."""
        return (self.tokenizer.reads_bytes and example.terse_prompt) or example.prompt

    def _from_table(self, ids: Any, places: Any) -> Prompts:
        tokens, mask = (look_up(table, places) for table in self._prompts)
        width = trimmed_length(mask) if is_concrete(ids) else self.prompt_length
        return Prompts(ids=ids, tokens=tokens[:, -width:], mask=mask[:, -width:])

    def _encode_answer(self, example: Example) -> list[int]:
        tokenizer, end = self.tokenizer, self.tokenizer.turn_end
        if end is not None and not is_chat(tokenizer, example, self.chat, self.prompt_of(example)):
            end = None
        return encode_completion(tokenizer, example.answer or "", end)

    def _room_to_work(self, examples: Sequence[Example]) -> int:
        """Enough for 99 in 100 of the worked answers, in whole multiples of the usual limit."""
        sample = examples[:: 1 + len(examples) // _MEASURED_ANSWERS]
        texts = (max(x.answer or "", x.completion or "", key=len) for x in sample)
        longest = np.quantile([len(self._encode_text(text)) + 1 for text in texts], 0.99)
        return _DEFAULT_NEW_TOKENS * math.ceil(longest / _DEFAULT_NEW_TOKENS)

    def _encode_text(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False) if text else []


tokenize = derived(TokenizedDataset)
"""The same dataset each time, until the task is edited."""
_around = jax.jit(MaskedSequence.around, static_argnums=1)


def in_batches(ids: Any, most: int) -> Any:
    """[batches, size]. The last id fills the last batch, to need no other program."""
    count = -(-len(ids) // most)
    return ids[np.arange(count * -(-len(ids) // count)).clip(max=len(ids) - 1)].reshape(count, -1)


def batches(ids: np.ndarray, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each of those, with which of its ids count."""
    parts = in_batches(ids, most)
    return zip(parts, np.arange(parts.size).reshape(parts.shape) < len(ids), strict=True)


def fair_sample(task: TextTask, size: int, count: int, first: Sequence[int] = ()) -> list[int]:
    """At most `count` of the places below a size, in order, and always the same ones."""
    others = sorted(set(range(size)).difference(first))
    if not task.is_shuffled:
        # Only `random()` is promised to give the same numbers in every version of Python.
        lots = random.Random(0)
        others.sort(key=lambda _: lots.random())
    if 0 < size <= task._passed_over:
        raise ConfigError(
            f"All {size} cases of an evaluation choose the best policy, which leaves none to score "
            "it on. Lower eval_examples."
        )
    return sorted([*first, *others][task._passed_over :][:count])


def _warn_of_lost_reasoning(examples: list[Example]) -> None:
    if examples:
        _logger.warning(
            "The chat template drops the reasoning of earlier turns in %d examples, such as %s, so "
            "those turns are learned without it. To learn it, give each turn a row of its own.",
            len(examples),
            examples[0].origin,
        )


def _short_enough(
    examples: list[Example],
    lengths: list[int],
    most: int,
    skip: bool,
    of: str = "with their completion",
) -> list[int]:
    if long := [index for index, length in enumerate(lengths) if length > most]:
        fact = (
            f"{len(long):,} of {len(examples):,} examples need more than {most:,} tokens {of}; "
            f"{examples[long[0]].origin} needs {lengths[long[0]]:,}."
        )
        if not skip:
            raise ConfigError(f"{fact} Nothing is cut for you: shorten them, or set skip_long.")
        _logger.warning("%s They are left out, and eval/skipped counts the held-out ones.", fact)
    return [index for index, length in enumerate(lengths) if length <= most]


def pad_right(rows: list[list[int]]) -> np.ndarray:
    """With -1."""
    tokens, mask = pad_left([row[::-1] for row in rows])
    return np.where(mask, tokens, -1)[:, ::-1]


def look_up(table: np.ndarray, ids: Any) -> Any:
    """Some rows of a table that stays on the host, unless the ids are traced."""
    return table[np.asarray(ids)] if is_concrete(ids) else jnp.asarray(table)[ids]
