"""The rewards of a text task: the check of its answers, a user's functions, and their weights."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from jaxrl.core import ConfigError, checked, user_code
from jaxrl.core.task_metrics import check_named_scalars
from jaxrl.llm.models.chat_template import as_transcript
from jaxrl.llm.tasks.answers import is_right
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.guard import as_number, find_function, stated_range

RewardFunction = Callable[[str, Mapping[str, Any]], Any]
Rewards = RewardFunction | str | Sequence[RewardFunction | str] | Mapping[str, RewardFunction | str]
AnswerMatch = Literal["final", "whole"]

ANSWER = "answer"
"""Stands for the check of a task's answers, in the place of a function."""

_NAMED = re.compile(r"(\w+)=(.+)", re.DOTALL)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Term:
    """One of the named rewards whose weighted sum is a task's."""

    name: str
    function: RewardFunction | None
    """None checks the answer."""
    weight: float

    @property
    def ends(self) -> tuple[float, float] | None:
        """Its worst and its best score, before weighting, if they are known."""
        bounds = (0.0, 1.0) if self.function is None else stated_range(self.function)
        return (bounds[1], bounds[0]) if bounds and self.weight < 0 else bounds

    def weighted(self, score: float) -> float:
        """A term of weight 0 is only watched, so its failure spoils no sum."""
        return self.weight * score if self.weight else 0.0


def read_rewards(
    given: Rewards | None, weights: Sequence[float] | Mapping[str, float] | None
) -> tuple[Term, ...]:
    """Checks them all, and loads the functions that are given as `[NAME=]FILE.py:function`."""
    if isinstance(given, Mapping):
        named = [(name, _function(item)) for name, item in given.items()]
    else:
        named = [_named(x) for x in _as_list(ANSWER if given is None else given)]
    if not (names := [name for name, _ in named]):
        raise ConfigError("reward is empty. Leave it out to check the answers.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(
            f"Two rewards are named {repeated[0]}. Name one yourself: --reward=NAME=FILE.py:"
            "function, or in Python reward={NAME: function}."
        )
    if sum(function is None for _, function in named) > 1:
        raise ConfigError(f"The reward {ANSWER} is given twice. Raise its weight instead.")
    if is_sum(given, weights):
        check_named_scalars("reward", dict.fromkeys(names, 0))
    return tuple(
        Term(name=name, function=function, weight=weight)
        for (name, function), weight in zip(named, _weights(weights, names), strict=True)
    )


def is_sum(given: Rewards | None, weights: Any) -> bool:
    """Whether the user has asked for named terms, and not for one plain reward."""
    if isinstance(given, Mapping) or weights is not None:
        return True
    return len(items := _as_list(given)) > 1 or any(map(_split_name, items))


def range_of_sum(terms: Sequence[Term]) -> tuple[float, float] | None:
    """It is known if that of each term with a weight is."""
    low = high = 0.0
    for term in (x for x in terms if x.weight):
        if (ends := term.ends) is None:
            return None
        low, high = low + term.weighted(ends[0]), high + term.weighted(ends[1])
    return low, high


def check_answer(
    completion: str, example: Example, match: AnswerMatch, labels: frozenset[str]
) -> bool:
    """Whether a completion is right. `labels` are the answers of all the task's examples."""
    if match == "whole":
        return _words(completion) in map(_words, example.answers)
    question = as_transcript(example.prompt)
    return is_right(completion, example.answers, question=question, labels=labels)


def as_outcome(value: Any) -> tuple[list[float], list[float]]:
    """The objectives and the violations. One that is negative is no violation."""
    if not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError("not a pair of lists, the objectives and the violations")
    return [as_number(x) for x in value[0]], [max(as_number(x), 0.0) for x in value[1]]


def as_score(value: Any) -> float:
    """What a reward function returned, as one number."""
    if not isinstance(value, tuple | list):
        return as_number(value)
    objectives, violations = as_outcome(value)
    return sum(objectives) - sum(violations)


def name_of(function: Any) -> str:
    """That of a function, or of the class of another callable."""
    return str(getattr(function, "__name__", type(function).__name__))


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _split_name(item: Any) -> re.Match[str] | None:
    return _NAMED.fullmatch(item) if isinstance(item, str) else None


def _named(item: Any) -> tuple[str, RewardFunction | None]:
    if found := _split_name(item):
        return found[1], _function(found[2])
    function = _function(item)
    return item.rpartition(":")[2] if isinstance(item, str) else name_of(item), function


def _function(item: Any) -> RewardFunction | None:
    if callable(item):
        return item
    if not (isinstance(item, str) and (item == ANSWER or user_code.is_address(item))):
        raise ConfigError(
            f"reward={item!r:.100} must be FILE.py:function, module:function, a function of a "
            f"completion and its example, or {ANSWER} for the check of the answers."
        )
    return None if item == ANSWER else find_function(item, "reply", "example")


def _weights(given: Any, names: list[str]) -> tuple[float, ...]:
    listed = ", ".join(names)
    if given is None or isinstance(given, Mapping):
        if unknown := [name for name in given or () if name not in names]:
            raise ConfigError(f"reward_weights names {unknown[0]!r}, and the rewards are {listed}.")
        given = [(given or {}).get(name, 1.0) for name in names]
    weights: tuple[float, ...] = checked("reward_weights", given, tuple[float, ...])
    if len(weights) != len(names):
        raise ConfigError(
            f"reward_weights={given!r} must have one number for each reward, in order: {listed}."
        )
    if not any(weights):
        raise ConfigError("Every one of reward_weights is 0, so nothing could be learnt.")
    return weights


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFC", text).split()
