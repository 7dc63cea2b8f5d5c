"""Prompts to train on, with their answers or a function that scores replies."""

import json
import logging
import math
import numbers
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxrl.config import checked
from jaxrl.errors import ConfigError
from jaxrl.llm.examples import Example, as_examples

RewardFunction = Callable[[str, Mapping[str, Any]], float]

MAX_EXAMPLES = 1_000_000
_MOST_HELD_OUT = 500
_logger = logging.getLogger("jaxrl")


class TextTask:
    """Examples for a language model: some to train on, and some held out.

    Args:
      examples: Mappings with a `prompt`, which is text or a list of messages. SFT also needs a
        `completion` or an `answer`, DPO a `chosen` and a `rejected`, and GRPO an `answer` or
        `reward`. Other entries are kept for `reward`.
      held_out: Examples to evaluate on. By default a tenth of the prompts, and at most 500.
      reward: `(reply, example) -> number`. By default 1 if the reply is the `answer`, else 0.
      exact: Whether a reply must be the answer token for token, which needs no Python. By
        default it must for a model that reads bytes, unless there is a `reward`.
      name: For logs and reports.
    """

    is_verifiable: bool
    """Whether a score is 1 for a right reply and 0 for a wrong one."""
    lenient_reward: RewardFunction | None = None
    """Whether the right answer is anywhere in a reply, however that is worded."""

    def __init__(
        self,
        examples: Iterable[Mapping[str, Any] | Example],
        held_out: Iterable[Mapping[str, Any] | Example] | None = None,
        *,
        reward: RewardFunction | None = None,
        exact: bool | None = None,
        name: str = "TextTask",
    ) -> None:
        if reward is not None and not callable(reward):
            raise ConfigError(f"reward={reward!r} must be a function of a reply and its example.")
        self.name, self.reward = checked("name", name, str), reward
        self.exact = checked("exact", exact, bool | None)
        if exact and reward:
            raise ConfigError("exact=True compares replies with answers, so it takes no reward.")
        self.is_verifiable, self.has_one_answer = reward is None, reward is None
        train = as_examples(examples, "example", MAX_EXAMPLES)
        if held_out is None:
            self.train, self.held_out = _split(train)
        else:
            self.train = train
            self.held_out = as_examples(held_out, "held-out example", MAX_EXAMPLES)
            _warn_of_leaks(self.train, self.held_out)
        self.options: dict[str, Any] | None = None
        """Those that `envs.make` took, if it made this task."""
        self._checksums = _checksum(self.train), _checksum(self.held_out)
        self._faults: set[str] = set()

    def describe(self) -> dict[str, Any]:
        """JSON data that identifies the task, by its content."""
        return {
            "name": self.name,
            "family": "text",
            "train": f"{len(self.train)} examples, {self._checksums[0]}",
            "held_out": f"{len(self.held_out)} examples, {self._checksums[1]}",
            "reward": self.reward and getattr(self.reward, "__name__", type(self.reward).__name__),
            "exact": self.exact,
            **({} if self.options is None else {"options": self.options}),
        }

    def score(self, reply: str, example: Example, *, lenient: bool = False) -> float:
        """NaN if the reward function fails. Each kind of failure is logged once."""
        function = (lenient and self.lenient_reward) or self.reward or _is_the_answer
        try:
            value: Any = function(reply, dict(example.fields))
            value = value.item() if hasattr(value, "item") else value
            if isinstance(value, numbers.Real) and math.isfinite(value):
                return float(value)
            kind, fault = type(value).__name__, f"returned {value!r:.100}"
        except Exception as error:  # The user's code, given text that nobody foresaw.
            kind, fault = type(error).__name__, f"raised {error!r:.300}"
        if kind not in self._faults:
            self._faults.add(kind)
            _logger.warning(
                "The reward function %s on %s, for the reply %.200r. Such replies are left out.",
                *(fault, example.origin, reply),
            )
        return math.nan


def _is_the_answer(reply: str, example: Mapping[str, Any]) -> float:
    first, second = (unicodedata.normalize("NFC", str(x)) for x in (reply, example["answer"]))
    return float(first.split() == second.split())


def _split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """By a hash of the prompt, so that its repeats stay together whatever the rows' order."""
    prompts = sorted({x.key for x in examples}, key=lambda key: (zlib.crc32(key.encode()), key))
    if len(prompts) < 2:
        raise ConfigError("There is only one prompt, so none can be held out for evaluation.")
    held = set(prompts[: min(math.ceil(len(prompts) / 10), _MOST_HELD_OUT)])
    return [x for x in examples if x.key not in held], [x for x in examples if x.key in held]


def _warn_of_leaks(train: list[Example], held_out: list[Example]) -> None:
    seen = {example.key for example in train}
    if leaked := [example for example in held_out if example.key in seen]:
        _logger.warning(
            "%d held-out prompts are trained on too, such as %s.", len(leaked), leaked[0].origin
        )


def _checksum(examples: list[Example]) -> str:
    crc = 0
    for example in examples:
        content = [example.key, example.answer, example.completion, example.pair]
        crc = zlib.crc32(json.dumps(content).encode(), crc)
    return f"{crc:08x}"
