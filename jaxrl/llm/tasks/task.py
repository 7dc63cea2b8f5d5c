"""Prompts to train on, with their answers or a function that scores completions."""

import copy
import functools
import itertools
import logging
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from jaxrl.core import ConfigError, checked, warning_log
from jaxrl.llm.cache import derived, forget
from jaxrl.llm.tasks import identity, overlap, rewards
from jaxrl.llm.tasks.environment import TextEnvironment, checked_environment, with_first_observation
from jaxrl.llm.tasks.examples import Example, as_examples
from jaxrl.llm.tasks.guard import Guard, checked_range, stated_range
from jaxrl.llm.tasks.rewards import ANSWER, AnswerMatch, RewardFunction as RewardFunction, Rewards

MAX_EXAMPLES = 1_000_000
_MOST_HELD_OUT = 500
# The version of the built-in tasks' rewards, whose code no fingerprint covers.
_CHECKER = 2
_logger = logging.getLogger("jaxrl")


class TextTask:
    """Examples for a language model: some to train on, and some held out.

    Args:
      examples: Mappings with a `prompt`, which is text or a list of messages. SFT also needs a
        `completion` or an `answer`, DPO a `chosen` and a `rejected`, and GRPO an `answer` or
        `reward`. Other entries are kept for `reward`.
      held_out: Examples to evaluate on. By default a tenth of the prompts, and at most 500.
      reward: `(reply, example) -> number`. By default 1 if the completion gives the `answer`, or
        one of a list of them, and else 0. A list or a dict of several makes a sum of named terms,
        in which `"answer"` stands for that default. A pair `(objectives, violations)` of lists
        counts as their difference, except to CoPro.
      reward_weights: Those of the terms, in their order or by name. By default each is 1.
      answer_match: Whether the `final` answer of a completion must be right, in any usual
        spelling, or the `whole` of it must equal the answer but for white space.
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
    terms: tuple[rewards.Term, ...]
    """The named rewards. There are none if the task has one plain reward."""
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
        reward: Rewards | None = None,
        reward_weights: Sequence[float] | Mapping[str, float] | None = None,
        answer_match: AnswerMatch = "final",
        environment: TextEnvironment | None = None,
        exact: bool | None = None,
        score_range: tuple[float, float] | None = None,
        drop_overlap: bool = True,
        name: str = "TextTask",
    ) -> None:
        self.name, self.exact = checked("name", name, str), checked("exact", exact, bool | None)
        self.environment = None if environment is None else checked_environment(environment)
        if environment and (exact or reward or reward_weights is not None):
            raise ConfigError(
                "An environment gives its own rewards, so leave reward and exact out."
            )
        self.answer_match: AnswerMatch = checked("answer_match", answer_match, AnswerMatch)
        train = self._read(examples, "example")
        if held_out is None:
            self.train, self.held_out = _split(train)
        else:
            self.train, self.held_out = train, self._read(held_out, "held-out example")
        self._set_rewards(reward, reward_weights)
        self.score_range = score_range
        self.drop_overlap = checked("drop_overlap", drop_overlap, bool)
        self.dropped: list[Example] = []
        """The training examples that were left out, because their prompts are held out."""
        if drop_overlap:
            self._drop_overlap()
        self.options: dict[str, Any] | None = None
        """Those that `envs.make` took, if it made this task."""
        self._checksums = identity.checksum(self.train), identity.checksum(self.held_out)
        self._content, self.guard = self._current_content(), Guard()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        forget(self)  # Nothing derived before an edit may be used after it.

    @property
    def reward(self) -> Any:
        """The user's function, or a dict of the terms. Setting it withdraws weights and ranges."""
        return {x.name: x.function or ANSWER for x in self.terms} or self._function

    @reward.setter
    def reward(self, reward: Rewards | None) -> None:
        self._set_rewards(reward, None)

    @property
    def reward_weights(self) -> dict[str, float]:
        """Those of the terms, by name."""
        return {term.name: term.weight for term in self.terms}

    @reward_weights.setter
    def reward_weights(self, weights: Sequence[float] | Mapping[str, float]) -> None:
        self._set_rewards(self.reward, weights)

    @property
    def checks_answers(self) -> bool:
        """Whether its reward, or a term of that, compares completions with the answers."""
        if self.terms:
            return any(term.function is None for term in self.terms)
        examples = (*self.train, *self.held_out)
        return not (self._function or self.environment) and all(x.answers for x in examples)

    @property
    def reads_final_answers(self) -> bool:
        """Whether it does so in a way that lets a completion show its working first."""
        return self.answer_match == "final" and not self.exact and self.checks_answers

    @property
    def score_range(self) -> tuple[float, float] | None:
        """The lowest and highest score of a completion or an episode, if they are known."""
        if self.terms:
            return self._score_range or rewards.range_of_sum(self.terms)
        stated = self._score_range or stated_range(self._function or self.environment)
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
        self._content = content
        self._checksums = identity.checksum(self.train), identity.checksum(self.held_out)

    def trained_on(self) -> list[Example]:
        """The held-out examples whose prompts training has too."""
        repeats = overlap.is_among(self.held_out, self.train, self.environment)
        return list(itertools.compress(self.held_out, repeats))

    def describe(self) -> dict[str, Any]:
        """JSON data that identifies the task, by its content."""
        self.refresh()
        scorer = getattr(self, "source", self)  # That of a pack's problems.
        return {
            "name": self.name,
            "family": "text",
            "train": f"{len(self.train)} examples, {self._checksums[0]}",
            "held_out": f"{len(self.held_out)} examples, {self._checksums[1]}",
            "reward": self.reward_weights or (self._function and rewards.name_of(self._function)),
            "exact": self.exact,
            **({"checker": _CHECKER} if self.options and "path" not in self.options else {}),
            **({"answer_match": "final"} if scorer.reads_final_answers else {}),
            **({"environment": identity.describe(self.environment)} if self.environment else {}),
            **({} if self.options is None else {"options": self.options}),
        }

    def require_answers(self) -> None:
        """Refuses a task that cannot score completions."""
        if not (self.reward or self.environment):
            self._require_all_answers("there is no answer, and no reward function either")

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
        if lenient and self.lenient_reward:
            return self._score("reward function", self.lenient_reward, completion, example)
        return self.scores(completion, example)["reward"]

    def scores(self, completion: str, example: Example) -> dict[str, float]:
        """All that is logged of a completion, for one call of each function. NaN is a failure.

        A term's `mean/NAME` is its own score, and its `reward/NAME` has its weight.
        """
        if not self.terms:
            score = self._score("reward function", self._function, completion, example)
            return {"reward": score} | ({"accuracy": score} if self.is_verifiable else {})
        found = {"reward": 0.0}
        for term in self.terms:
            noun = f"reward {term.name}"
            score = self._score(noun, term.function, completion, example, not term.weight)
            found["reward"] += term.weighted(score)
            found |= {f"reward/{term.name}": term.weighted(score), f"mean/{term.name}": score}
            found |= {} if term.function else {"accuracy": score}
        return found

    @property
    def score_ranges(self) -> dict[str, tuple[float, float] | None]:
        """For each name in `scores`, its worst and its best value, if they are known."""
        ranges = {"reward": self.score_range}
        for term in self.terms:
            ends = term.ends
            weighted = ends and (term.weighted(ends[0]), term.weighted(ends[1]))
            ranges |= {f"reward/{term.name}": weighted, f"mean/{term.name}": ends}
        has_accuracy = self.checks_answers if self.terms else self.is_verifiable
        return ranges | ({"accuracy": (0.0, 1.0)} if has_accuracy else {})

    @property
    def worst_scores(self) -> dict[str, float | None]:
        """What a failure counts as in each of those."""
        return {name: ends[0] if ends else None for name, ends in self.score_ranges.items()}

    def ask(
        self,
        noun: str,
        function: RewardFunction,
        convert: Callable[[Any], Any],
        completion: str,
        example: Example,
        is_only_watched: bool = False,
    ) -> Any:
        """`convert` of a user's `function(completion, fields)`, or None if either fails."""
        call = functools.partial(function, completion, dict(example.fields))
        return self.guard.call(noun, call, convert, example.origin, completion, is_only_watched)

    def _score(
        self,
        noun: str,
        function: RewardFunction | None,
        completion: str,
        example: Example,
        is_only_watched: bool = False,
    ) -> float:
        def is_right(completion: str, fields: Any) -> bool:
            return rewards.check_answer(completion, example, self.answer_match, self._labels())

        function = function or is_right
        value = self.ask(noun, function, rewards.as_score, completion, example, is_only_watched)
        return math.nan if value is None else float(value)

    @derived
    def _labels(self) -> frozenset[str]:
        return frozenset(answer for x in (*self.train, *self.held_out) for answer in x.answers)

    def _set_rewards(self, given: Rewards | None, weights: Any) -> None:
        terms, is_sum = rewards.read_rewards(given, weights), rewards.is_sum(given, weights)
        function = None if is_sum else terms[0].function
        for scorer in (self.environment, *(term.function for term in terms)):
            stated_range(scorer)
        if (is_sum or given is not None) and any(term.function is None for term in terms):
            self._require_all_answers(f"there is no answer for the reward {ANSWER} to check")
        several = next((x for x in (*self.train, *self.held_out) if len(x.answers) > 1), None)
        if self.exact and (is_sum or function):
            raise ConfigError(
                "exact=True compares completions with answers, so it takes no reward."
            )
        if self.exact and several:
            raise ConfigError(f"In {several.origin}: exact=True takes one answer, and not a list.")
        self.terms, self._function, self.score_range = terms if is_sum else (), function, None
        self.is_verifiable = not (is_sum or function or self.environment)
        self.has_one_answer = self.is_verifiable and not several
        vars(self).pop("lenient_reward", None)

    def _require_all_answers(self, fault: str) -> None:
        for example in (x for x in (*self.train, *self.held_out) if not x.answers):
            raise ConfigError(
                f"In {example.origin}: {fault}. The row has "
                f"{', '.join(map(str, example.fields)):.200}. Name the column of the answers with "
                "answer_column, or score completions with a reward of your own."
            )

    def _behaviour_parts(self) -> dict[str, Any]:
        """A task that jaxrl generates is defined by its options, so only a user's rows count."""
        parts: dict[str, Any] = {"reward": self._function}
        parts |= {f"reward {term.name}": term.function for term in self.terms}
        parts |= {x: getattr(self, x) for x in ("lenient_reward", "detector", "environment")}
        if self.options is None or "path" in self.options:
            parts |= identity.tables(self.train, self.held_out, self.options or {})
        return {name: part for name, part in parts.items() if part}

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
        return sides, self.environment and identity.describe(self.environment)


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
