"""Tasks whose answers a program can check, at any difficulty."""

import abc
import dataclasses
import itertools
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from jaxrl.core import ConfigError, option
from jaxrl.envs.text import replies
from jaxrl.envs.text.factory import Generated, is_held_out
from jaxrl.llm import TextTask
from jaxrl.llm.tasks import answers
from jaxrl.llm.tasks.examples import Example

_REPEATS_THAT_EXHAUST_A_LEVEL = 2000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Puzzle:
    """One question."""

    prompt: str
    terse_prompt: str
    answer: str
    wrong_answer: str
    essence: str
    """Equal for questions that differ only in order, which must share a side of the split."""
    working: str | None = None
    """What SFT teaches in place of the bare answer."""
    details: dict[str, Any] = dataclasses.field(default_factory=dict)


class Puzzles(Generated):
    """Questions with answers, at several levels."""

    has_one_answer: ClassVar[bool] = True

    levels: tuple[int, ...] = option((), "")

    def validate(self) -> None:
        if not self.levels or len(set(self.levels)) < len(self.levels):
            raise ConfigError(f"levels={self.levels} must list one or more levels, each once.")

    @abc.abstractmethod
    def draw(self, rng: random.Random, level: int) -> Puzzle:
        """A random question."""

    def ends_with_answer(self, reply: str, example: Mapping[str, Any]) -> float:
        """The reward: a reply gets one guess, its final answer."""
        return float(answers.is_right(reply, [example["answer"]]))

    def has_answer(self, reply: str, example: Mapping[str, Any]) -> float:
        """The lenient score, for a right answer anywhere."""
        return float(answers.has_answer(reply, [example["answer"]]))

    def task(self) -> TextTask:
        task = TextTask(*self._sides(self._examples), reward=self.ends_with_answer)
        task.exact, task.lenient_reward = self.exact, self.has_answer
        task.is_verifiable, task.has_one_answer = True, self.has_one_answer
        return task

    def _examples(self, held_out: bool) -> Iterator[Example]:
        """The levels take turns, until one has no more questions."""
        streams = [self._stream(index, held_out) for index in range(len(self.levels))]
        for turn in itertools.zip_longest(*streams):
            yield from filter(None, turn)

    def _stream(self, index: int, held_out: bool) -> Iterator[Example]:
        level, seen, repeats = self.levels[index], set(), 0
        rng = random.Random(f"{self.data_seed} {level}")
        while repeats < _REPEATS_THAT_EXHAUST_A_LEVEL:
            puzzle, repeats = self.draw(rng, level), repeats + 1
            if is_held_out(puzzle.essence) == held_out and puzzle.prompt not in seen:
                seen.add(puzzle.prompt)
                repeats = 0
                yield Example(
                    prompt=puzzle.prompt,
                    terse_prompt=puzzle.terse_prompt,
                    origin=f"the question {puzzle.terse_prompt}",
                    fields={"prompt": puzzle.prompt, "answer": puzzle.answer, **puzzle.details},
                    answer=puzzle.answer,
                    completion=puzzle.working or puzzle.answer,
                    pair=(puzzle.answer, puzzle.wrong_answer),
                    level=index,
                )


class Arithmetic(Puzzles):
    """`What is 12 + 34?`"""

    levels: tuple[int, ...] = option((2,), "The digits of each number.", minimum=1, maximum=15)
    operation: Literal["add", "subtract", "multiply"] = option("add", "What to do with the two.")

    def draw(self, rng: random.Random, level: int) -> Puzzle:
        a, b = (rng.randrange(10 ** (level - 1), 10**level) for _ in range(2))
        results = {"add": ("+", a + b), "subtract": ("-", a - b), "multiply": ("*", a * b)}
        sign, result = results[self.operation]
        slip = rng.choice((-1, 1)) * 10 ** rng.randrange(level)
        return Puzzle(
            prompt=f"What is {a} {sign} {b}?",
            terse_prompt=f"{a}{sign}{b}=",
            answer=str(result),
            wrong_answer=str(result + slip),
            essence=f"{min(a, b)}{sign}{max(a, b)}",
        )


class Sorting(Puzzles):
    """`Sort from smallest to largest: 5, 2, 8`"""

    levels: tuple[int, ...] = option((4,), "How many numbers.", minimum=2, maximum=100)
    max_number: int = option(
        9, "The numbers are distinct, from 0 to this.", minimum=5, maximum=999_999
    )

    def validate(self) -> None:
        super().validate()
        if max(self.levels) > self.max_number:
            raise ConfigError(f"levels={self.levels} needs a max_number above {self.max_number}.")

    def draw(self, rng: random.Random, level: int) -> Puzzle:
        given = rng.sample(range(self.max_number + 1), level)
        right, swapped, place = sorted(given), sorted(given), rng.randrange(level - 1)
        swapped[place : place + 2] = right[place + 1], right[place]
        return Puzzle(
            prompt=f"Sort from smallest to largest: {', '.join(map(str, given))}",
            terse_prompt=f"{' '.join(map(str, given))}=",
            answer=" ".join(map(str, right)),
            wrong_answer=" ".join(map(str, swapped)),
            essence=str(right),
        )

    def ends_with_answer(self, reply: str, example: Mapping[str, Any]) -> float:
        """Only whole lists of the same numbers may come first, or a model learns to add junk."""
        right = replies.numbers(example["answer"])

        def lists(text: str) -> list[list[Any]]:
            found = replies.numbers(text)
            return [found[k : k + len(right)] for k in range(0, len(found), len(right))]

        given = replies.final(reply, lists)
        return float(given[-1:] == [right] and all(Counter(x) == Counter(right) for x in given))

    def has_answer(self, reply: str, example: Mapping[str, Any]) -> float:
        found, right = replies.numbers(replies.all_of(reply)), replies.numbers(example["answer"])
        return float(any(found[k : k + len(right)] == right for k in range(len(found))))


class Countdown(Puzzles):
    """`Make 14 from 2, 4, 3, each used once, with + - * /.`"""

    has_one_answer: ClassVar[bool] = False

    levels: tuple[int, ...] = option((3,), "How many numbers.", minimum=2, maximum=8)
    max_number: int = option(20, "The numbers go from 1 to this.", minimum=5, maximum=1000)

    def draw(self, rng: random.Random, level: int) -> Puzzle:
        given = [rng.randint(1, self.max_number) for _ in range(level)]
        order = rng.sample(given, level)
        target, text, last = order[0], str(order[0]), "*"
        for number in order[1:]:
            results = {"+": target + number, "-": target - number, "*": target * number}
            results |= {} if target % number else {"/": target // number}
            sign = rng.choice([sign for sign, result in results.items() if result > 0])
            start = f"({text})" if sign in "*/" and last in "+-" else text
            wrong = f"{text}{'-' if sign == '+' else '+'}{number}"
            wrong = f"{text}-{number}" if sign != "+" and results[sign] == results["+"] else wrong
            target, text, last = results[sign], f"{start}{sign}{number}", sign
        listed = ", ".join(map(str, given))
        return Puzzle(
            prompt=f"Make {target} from {listed}, each used once, with + - * /.",
            terse_prompt=f"{' '.join(map(str, given))}>{target}=",
            answer=text,
            wrong_answer=wrong,
            essence=f"{sorted(given)}{target}",
            details={"numbers": given, "target": target},
        )

    def ends_with_answer(self, reply: str, example: Mapping[str, Any]) -> float:
        return float(replies.final(reply, replies.expressions)[-1:] == [_solved(example)])

    def has_answer(self, reply: str, example: Mapping[str, Any]) -> float:
        return float(_solved(example) in replies.expressions(replies.all_of(reply)))


def _solved(example: Mapping[str, Any]) -> tuple[int, list[int]]:
    return example["target"], sorted(example["numbers"])


class RunningSum(Puzzles):
    """`What is the last digit of 3 + 4 + 8 + 5?` SFT teaches `750;750`: the working, with waste."""

    has_one_answer: ClassVar[bool] = False

    levels: tuple[int, ...] = option((4,), "How many digits.", minimum=2, maximum=100)
    max_digit: int = option(5, "The digits go from 0 to this.", minimum=3, maximum=9)
    max_repeats: int = option(3, "The most random repeats of the working.", minimum=0, maximum=100)

    def draw(self, rng: random.Random, level: int) -> Puzzle:
        digits = rng.choices(range(self.max_digit + 1), k=level)
        totals = "".join(str(total % 10) for total in itertools.accumulate(digits))[1:]
        return Puzzle(
            prompt=f"What is the last digit of {' + '.join(map(str, digits))}?",
            terse_prompt="".join(map(str, digits)) + "=",
            answer=totals[-1],
            wrong_answer=str((sum(digits) + 1) % 10),
            essence=str(sorted(digits)),
            working=";".join([totals] * (1 + rng.randint(0, self.max_repeats))),
        )

    def ends_with_answer(self, reply: str, example: Mapping[str, Any]) -> float:
        return super().ends_with_answer(_without_working(reply, example), example)

    def has_answer(self, reply: str, example: Mapping[str, Any]) -> float:
        return super().has_answer(_without_working(reply, example), example)


def _without_working(reply: str, example: Mapping[str, Any]) -> str:
    """A reply that ends with a running total for each addition answers with the last of them."""
    working = re.fullmatch(rf"(?:[0-9]*;)*+[0-9]{{{example['prompt'].count('+')}}}", reply.strip())
    return working[0][-1] if working else reply


class Medley(Puzzles):
    """Sums, and digits to sort or to reverse."""

    levels: tuple[int, ...] = option(
        (2,), "The digits of each number, or two fewer than a row has.", minimum=1, maximum=15
    )
    shares: tuple[float, ...] = option(
        (1, 1, 1), "Relative shares of sums, sorting and reversal.", minimum=0
    )

    def validate(self) -> None:
        super().validate()
        if len(self.shares) != 3 or not any(self.shares):
            raise ConfigError(f"shares={self.shares} must be three numbers, not all 0.")

    def draw(self, rng: random.Random, level: int) -> Puzzle:
        (kind,) = rng.choices(("Add", "Sort", "Reverse"), self.shares)
        if kind == "Add":
            return Arithmetic().draw(rng, level)
        digits = "".join(rng.choices("123456789", k=level + 2))
        answer = "".join(sorted(digits)) if kind == "Sort" else digits[::-1]
        return Puzzle(
            prompt=f"{kind} the digits of {digits}.",
            terse_prompt=f"{kind[0]}{digits}=",
            answer=answer,
            wrong_answer=str(int(answer) + 1),
            essence=f"{kind}{sorted(digits)}",
        )
