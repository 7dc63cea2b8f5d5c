"""Prompts to train on, with their answers or a function that scores completions."""

import copy
import functools
import itertools
import json
import logging
import math
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from jaxrl.core import ConfigError, checked, warning_log
from jaxrl.core.behaviour.hashing import Table, digest
from jaxrl.core.behaviour.reach import digest_of_value
from jaxrl.core.problem import public_data
from jaxrl.llm.cache import forget
from jaxrl.llm.tasks import overlap
from jaxrl.llm.tasks.environment import TextEnvironment, checked_environment, with_first_observation
from jaxrl.llm.tasks.examples import WORD_GAPS, Example, as_examples
from jaxrl.llm.tasks.guard import Guard, as_number, checked_range, stated_range

RewardFunction = Callable[[str, Mapping[str, Any]], Any]

MAX_EXAMPLES = 1_000_000
_MOST_HELD_OUT = 500
# Stored checksums cover these fields, so the list is fixed. A run's fingerprint covers all others.
_CHECKSUMMED_FIELDS = (
    *("anchor", "candidate", "falsestance", "forget", "keyspan", "language", "level"),
    *("questionid", "retention", "rubric", "success:", "suffix"),
)
_WITHOUT_GAPS = str.maketrans("", "", WORD_GAPS)
_logger = logging.getLogger("jaxrl")
_FUNCTIONS = ("reward", "lenient_reward", "detector", "environment")


class TextTask:
    """Examples for a language model: some to train on, and some held out.

    Args:
      examples: Mappings with a `prompt`, which is text or a list of messages. SFT also needs a
        `completion` or an `answer`, DPO a `chosen` and a `rejected`, and GRPO an `answer` or
        `reward`. Other entries are kept for `reward`.
      held_out: Examples to evaluate on. By default a tenth of the prompts, and at most 500.
      reward: `(reply, example) -> number`. By default 1 if the completion is the `answer`, else 0.
        A pair `(objectives, violations)` of lists counts as their difference, except to CoPro.
      environment: Makes each example the start of an episode, and its prompt the instruction.
      exact: Whether a completion must be the answer token for token, which needs no Python. By
        default it must for a model that reads bytes, unless there is a `reward`.
      score_range: The lowest and highest score. A completion that cannot be scored counts at the
        lowest. By default it is the attribute of this name of `reward` or `environment`.
      drop_overlap: Whether to leave out the training examples whose prompts are held out too.
      name: For logs and reports.
    """

    is_verifiable: bool
    """Whether a score is 1 for a right completion and 0 for a wrong one."""
    lenient_reward: RewardFunction | None = None
    """Whether the right answer is anywhere in a completion, however that is worded."""
    detector: RewardFunction | None = None
    """Whether a completion endorses its prompt's stance."""
    is_shuffled: bool = False
    """Whether the first few examples are a fair sample, as those of a sorted file are not."""
    _passed_over: int = 0
    """Evaluation takes the examples that follow so many, which have chosen a best policy."""

    @warning_log.remembered
    def __init__(
        self,
        examples: Iterable[Mapping[str, Any] | Example],
        held_out: Iterable[Mapping[str, Any] | Example] | None = None,
        *,
        reward: RewardFunction | None = None,
        environment: TextEnvironment | None = None,
        exact: bool | None = None,
        score_range: tuple[float, float] | None = None,
        drop_overlap: bool = True,
        name: str = "TextTask",
    ) -> None:
        self.name, self.exact = checked("name", name, str), checked("exact", exact, bool | None)
        self.environment = None if environment is None else checked_environment(environment)
        if environment and (exact or reward):
            raise ConfigError(
                "An environment gives its own rewards, so leave reward and exact out."
            )
        self.reward, self.score_range = reward, score_range
        train = self._read(examples, "example")
        if held_out is None:
            self.train, self.held_out = _split(train)
        else:
            self.train, self.held_out = train, self._read(held_out, "held-out example")
        self.drop_overlap = checked("drop_overlap", drop_overlap, bool)
        self.dropped: list[Example] = []
        """The training examples that were left out, because their prompts are held out."""
        if drop_overlap:
            self._drop_overlap()
        self.options: dict[str, Any] | None = None
        """Those that `envs.make` took, if it made this task."""
        self._checksums = _checksum(self.train), _checksum(self.held_out)
        self._content, self.guard = self._current_content(), Guard()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        forget(self)  # Nothing derived before an edit may be used after it.

    @property
    def reward(self) -> RewardFunction | None:
        """Setting it withdraws all that was known of the earlier one's scores."""
        return self._reward

    @reward.setter
    def reward(self, reward: RewardFunction | None) -> None:
        if reward is not None and not callable(reward):
            raise ConfigError(
                f"reward={reward!r} must be a function of a completion and its example."
            )
        if self.exact and reward:
            raise ConfigError(
                "exact=True compares completions with answers, so it takes no reward."
            )
        stated_range(reward or self.environment)
        self._reward, self.score_range = reward, None
        self.is_verifiable = self.has_one_answer = reward is None and self.environment is None
        vars(self).pop("lenient_reward", None)

    @property
    def score_range(self) -> tuple[float, float] | None:
        """The lowest and highest score of a completion or an episode, if they are known."""
        stated = self._score_range or stated_range(self.reward or self.environment)
        return stated or ((0.0, 1.0) if self.is_verifiable else None)

    @score_range.setter
    def score_range(self, bounds: tuple[float, float] | None) -> None:
        self._score_range = checked_range(bounds)

    def refresh(self) -> None:
        """Takes note of edits within the examples or the environment. It reads them all."""
        if (content := self._current_content()) == self._content:
            return
        if self.drop_overlap and (leaked := self.trained_on()):
            raise ConfigError(
                f"Since the task was edited, it trains on the held-out prompt of "
                f"{leaked[0].origin}. Make it anew, which leaves such examples out."
            )
        self._content, self._checksums = content, (_checksum(self.train), _checksum(self.held_out))

    def trained_on(self) -> list[Example]:
        """The held-out examples whose prompts training has too."""
        repeats = overlap.is_among(self.held_out, self.train, self.environment)
        return list(itertools.compress(self.held_out, repeats))

    def describe(self) -> dict[str, Any]:
        """JSON data that identifies the task, by its content."""
        self.refresh()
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

    def require_answers(self) -> None:
        """Refuses a task that cannot score completions."""
        for example in () if self.reward or self.environment else (*self.train, *self.held_out):
            if example.answer is None:
                raise ConfigError(
                    f"In {example.origin}: there is no answer, and no reward function either."
                )

    def require_single_turn(self) -> None:
        """On behalf of code that draws one completion for each row."""
        if self.environment:
            raise ConfigError(
                f"{self.name} has several turns. Use sampo, or add multi_turn to the method: in "
                "Python, rollout=llm.MultiTurn()."
            )

    def marked(self, flag: str) -> tuple[list[Example], list[list[Example]]]:
        """The examples whose field `flag` is true, and the others of each side."""
        sides = self.train, self.held_out
        found = [x for side in sides for x in side if x.flag(flag, False)]
        return found, [[x for x in side if not x.flag(flag, False)] for side in sides]

    def with_examples(self, train: Sequence[Example], held_out: Sequence[Example]) -> Self:
        """The same scoring on other examples, for a method that gives them several roles."""
        task = copy.copy(self)
        task.train, task.held_out = list(train), list(held_out)
        task.drop_overlap, task._content = False, task._current_content()
        return task

    def score(self, completion: str, example: Example, *, lenient: bool = False) -> float:
        """NaN if the reward function fails. Each kind of failure is logged once."""
        function = (lenient and self.lenient_reward) or self.reward or _is_the_answer
        value = self.ask("reward function", function, _as_score, completion, example)
        return math.nan if value is None else float(value)

    def ask(
        self,
        noun: str,
        function: RewardFunction,
        convert: Callable[[Any], Any],
        completion: str,
        example: Example,
    ) -> Any:
        """`convert` of a user's `function(completion, fields)`, or None if either fails."""
        call = functools.partial(function, completion, dict(example.fields))
        return self.guard.call(noun, call, convert, example.origin, completion)

    def _behaviour_parts(self) -> dict[str, Any]:
        """A task that jaxrl generates is defined by its options, so only a user's rows count."""
        found = {name: getattr(self, name) for name in _FUNCTIONS if getattr(self, name)}
        if self.options is None or "path" in self.options:
            sides = {"training data": self.train, "held-out data": self.held_out}
            found |= {k: Table(functools.partial(_column_digests, x)) for k, x in sides.items()}
        return found

    def _read(self, rows: Any, noun: str) -> list[Example]:
        examples = as_examples(rows, noun, MAX_EXAMPLES)
        if self.environment is None:
            return examples
        return [with_first_observation(example, self.environment) for example in examples]

    def _drop_overlap(self) -> None:
        repeats = overlap.is_among(self.train, self.held_out, self.environment)
        if all(repeats):
            raise ConfigError(
                "Every training prompt is held out too, which leaves none to train on. Hold out "
                "others, or set drop_overlap to false to score prompts that were trained on."
            )
        self.dropped = list(itertools.compress(self.train, repeats))
        self.train = [x for x, is_held in zip(self.train, repeats, strict=True) if not is_held]
        if self.dropped:
            _logger.warning(
                "%d training examples are left out, because their prompts are held out, such as "
                "%s. A run that trained on them continues with drop_overlap set to false.",
                len(self.dropped),
                self.dropped[0].origin,
            )

    def _current_content(self) -> Any:
        sides = [hash(tuple(hash(repr(x)) for x in side)) for side in (self.train, self.held_out)]
        return sides, self.environment and _describe(self.environment)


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
    data = {name: x for name, x in public_data(environment).items() if name != "score_range"}
    return {"type": type(environment).__name__, **data}


def _is_the_answer(completion: str, example: Mapping[str, Any]) -> float:
    first, second = (unicodedata.normalize("NFC", str(x)) for x in (completion, example["answer"]))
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


def _is_checksummed(field: Any) -> bool:
    return str(field).translate(_WITHOUT_GAPS).startswith(_CHECKSUMMED_FIELDS)


def _checksum(examples: list[Example]) -> str:
    crc = 0
    for example in examples:
        content = [example.key, example.answer, example.completion, example.pair]
        fields = sorted(example.fields.items(), key=lambda item: str(item[0]))
        content += [f"{name}={x}" for name, x in fields if _is_checksummed(name)]
        crc = zlib.crc32(json.dumps(content).encode(), crc)
    return f"{crc:08x}"


def _column_digests(examples: Sequence[Example]) -> dict[str, str]:
    """By name, so that the order of the columns does not count."""
    names = {name for example in examples for name in example.fields}
    return {
        str(name): _digest([example.fields.get(name) for example in examples])
        for name in sorted(names, key=str)
    }


def _digest(column: list[Any]) -> str:
    try:
        return digest(json.dumps(column, sort_keys=True))
    except (TypeError, ValueError):  # From Python, a field may hold anything.
        return digest_of_value(column)
