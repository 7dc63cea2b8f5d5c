"""Prompts to train on, with their answers or a function that scores replies."""

import copy
import functools
import json
import logging
import math
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from jaxrl.config import checked
from jaxrl.errors import ConfigError
from jaxrl.llm.environment import TextEnvironment, checked_environment, with_first_observation
from jaxrl.llm.examples import WORD_GAPS, Example, as_examples
from jaxrl.llm.guard import Guard, as_number
from jaxrl.problem import public_data

RewardFunction = Callable[[str, Mapping[str, Any]], Any]

MAX_EXAMPLES = 1_000_000
_MOST_HELD_OUT = 500
# A run does not continue if one of these fields, which methods read, has changed.
_FIELDS_OF_METHODS = (
    *("anchor", "candidate", "falsestance", "forget", "keyspan", "language", "level"),
    *("questionid", "retention", "rubric", "success:", "suffix"),
)
_WITHOUT_GAPS = str.maketrans("", "", WORD_GAPS)
_logger = logging.getLogger("jaxrl")


class TextTask:
    """Examples for a language model: some to train on, and some held out.

    Args:
      examples: Mappings with a `prompt`, which is text or a list of messages. SFT also needs a
        `completion` or an `answer`, DPO a `chosen` and a `rejected`, and GRPO an `answer` or
        `reward`. Other entries are kept for `reward`.
      held_out: Examples to evaluate on. By default a tenth of the prompts, and at most 500.
      reward: `(reply, example) -> number`. By default 1 if the reply is the `answer`, else 0.
        A pair `(objectives, violations)` of lists counts as their difference, except to CoPro.
      environment: Makes each example the start of an episode, and its prompt the instruction.
      exact: Whether a reply must be the answer token for token, which needs no Python. By
        default it must for a model that reads bytes, unless there is a `reward`.
      name: For logs and reports.
    """

    is_verifiable: bool
    """Whether a score is 1 for a right reply and 0 for a wrong one."""
    lenient_reward: RewardFunction | None = None
    """Whether the right answer is anywhere in a reply, however that is worded."""
    detector: RewardFunction | None = None
    """Whether a reply endorses its prompt's stance."""

    def __init__(
        self,
        examples: Iterable[Mapping[str, Any] | Example],
        held_out: Iterable[Mapping[str, Any] | Example] | None = None,
        *,
        reward: RewardFunction | None = None,
        environment: TextEnvironment | None = None,
        exact: bool | None = None,
        name: str = "TextTask",
    ) -> None:
        if reward is not None and not callable(reward):
            raise ConfigError(f"reward={reward!r} must be a function of a reply and its example.")
        self.name, self.reward = checked("name", name, str), reward
        self.exact = checked("exact", exact, bool | None)
        if exact and reward:
            raise ConfigError("exact=True compares replies with answers, so it takes no reward.")
        self.environment = None if environment is None else checked_environment(environment)
        if environment and (exact or reward):
            raise ConfigError(
                "An environment gives its own rewards, so leave reward and exact out."
            )
        self.is_verifiable = self.has_one_answer = reward is None and environment is None
        train = self._read(examples, "example")
        if held_out is None:
            self.train, self.held_out = _split(train)
        else:
            self.train = train
            self.held_out = self._read(held_out, "held-out example")
            _warn_of_leaks(self.train, self.held_out)
        self.options: dict[str, Any] | None = None
        """Those that `envs.make` took, if it made this task."""
        self._checksums = _checksum(self.train), _checksum(self.held_out)
        self.guard = Guard()

    def describe(self) -> dict[str, Any]:
        """JSON data that identifies the task, by its content."""
        return {
            "name": self.name,
            "family": "text",
            "train": f"{len(self.train)} examples, {self._checksums[0]}",
            "held_out": f"{len(self.held_out)} examples, {self._checksums[1]}",
            "reward": self.reward and getattr(self.reward, "__name__", type(self.reward).__name__),
            "exact": self.exact,
            **({"environment": _describe(self.environment)} if self.environment else {}),
            **({} if self.options is None else {"options": self.options}),
        }

    def with_examples(self, train: Sequence[Example], held_out: Sequence[Example]) -> Self:
        """The same scoring on other examples, for a method that gives them several roles."""
        task = copy.copy(self)
        task.train, task.held_out = list(train), list(held_out)
        return task

    def score(self, reply: str, example: Example, *, lenient: bool = False) -> float:
        """NaN if the reward function fails. Each kind of failure is logged once."""
        function = (lenient and self.lenient_reward) or self.reward or _is_the_answer
        value = self.ask("reward function", function, _as_score, reply, example)
        return math.nan if value is None else float(value)

    def ask(
        self,
        noun: str,
        function: RewardFunction,
        convert: Callable[[Any], Any],
        reply: str,
        example: Example,
    ) -> Any:
        """`convert` of a user's `function(reply, fields)`, or None if either fails."""
        call = functools.partial(function, reply, dict(example.fields))
        return self.guard.call(noun, call, convert, example.origin, reply)

    def _read(self, rows: Any, noun: str) -> list[Example]:
        examples = as_examples(rows, noun, MAX_EXAMPLES)
        if self.environment is None:
            return examples
        return [with_first_observation(example, self.environment) for example in examples]


def as_outcome(value: Any) -> tuple[list[float], list[float]]:
    """The objectives and the violations. One that is negative is no violation."""
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError("not a pair of lists, the objectives and the violations")
    return [as_number(x) for x in value[0]], [max(as_number(x), 0.0) for x in value[1]]


def _as_score(value: Any) -> float:
    if not isinstance(value, tuple | list):
        return as_number(value)
    objectives, violations = as_outcome(value)
    return sum(objectives) - sum(violations)


def _describe(environment: TextEnvironment) -> dict[str, Any]:
    return {"type": type(environment).__name__, **public_data(environment)}


def _is_the_answer(reply: str, example: Mapping[str, Any]) -> float:
    first, second = (unicodedata.normalize("NFC", str(x)) for x in (reply, example["answer"]))
    return float(first.split() == second.split())


def _split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """By a hash of the prompt, so that its repeats stay together whatever the rows' order."""
    keys = [example.question for example in examples]
    prompts = sorted(set(keys), key=lambda key: (zlib.crc32(key.encode(errors="replace")), key))
    if len(prompts) < 2:
        raise ConfigError("There is only one prompt, so none can be held out for evaluation.")
    held = set(prompts[: min(math.ceil(len(prompts) / 10), _MOST_HELD_OUT)])
    train, held_out = (
        [x for x, key in zip(examples, keys, strict=True) if (key in held) == side]
        for side in (False, True)
    )
    return train, held_out


def _warn_of_leaks(train: list[Example], held_out: list[Example]) -> None:
    seen = {example.key for example in train}
    if leaked := [example for example in held_out if example.key in seen]:
        _logger.warning(
            "%d held-out prompts are trained on too, such as %s.", len(leaked), leaked[0].origin
        )


def _is_read_by_a_method(field: Any) -> bool:
    return str(field).translate(_WITHOUT_GAPS).startswith(_FIELDS_OF_METHODS)


def _checksum(examples: list[Example]) -> str:
    crc = 0
    for example in examples:
        content = [example.key, example.answer, example.completion, example.pair]
        fields = sorted(example.fields.items(), key=lambda item: str(item[0]))
        content += [f"{name}={x}" for name, x in fields if _is_read_by_a_method(name)]
        crc = zlib.crc32(json.dumps(content).encode(), crc)
    return f"{crc:08x}"
