"""Tasks whose prompts ask several numbered questions at once."""

import random
import re
import statistics
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl.core import ConfigError
from jaxrl.llm.tasks.answers import final_answer
from jaxrl.llm.tasks.answers.marks import boxes, without_thoughts
from jaxrl.llm.tasks.examples import Example, difficulties
from jaxrl.llm.tasks.task import MAX_EXAMPLES, TextTask

MAX_PACK_SIZE = len(string.ascii_uppercase)

_INSTRUCTION = "Solve each problem. End problem k with a line such as Answer k: \\boxed{...}"
_BOX = re.compile(
    r"(?i:answer)\s*#?(?P<number>[0-9]{1,9})[\s:.)*=$\\(\[]*boxed\s*\{|(?P<letter>[A-Z])\{|[{}]"
)


class PackedTask(TextTask):
    """A completion's score is the mean of those of its boxed answers."""

    def __init__(
        self, source: TextTask, train: Sequence[Sequence[Example]], held_out: Sequence[Any]
    ) -> None:
        if source.environment:
            raise ConfigError(f"{source.name} has several turns, so it cannot be packed.")
        if isinstance(source, PackedTask):
            raise ConfigError("This task is packed already. Leave its option packs out.")
        boxed = final_answer if source.answer_match == "final" else str
        packs = [[_as_example(problems, boxed) for problems in side] for side in (train, held_out)]
        super().__init__(*packs, reward=self.mean_mark, drop_overlap=False, name=source.name)
        self.source, self.is_verifiable = source, source.is_verifiable
        self.score_range, self.is_shuffled, self.guard = source.score_range, True, source.guard

    @property
    def wrong_mark(self) -> float:
        """That of a problem without a complete box."""
        return self.score_range[0] if self.score_range else 0.0

    def trained_on(self) -> list[Example]:
        return self.source.trained_on()

    def marks(self, completion: str, pack: Mapping[str, Any], missing: float = 0.0) -> list[float]:
        """The score of each problem, or `missing` if it has no complete box."""
        answers = boxed_answers(completion)
        return [
            self.source.score(answers[number], problem) if number in answers else missing
            for number, problem in enumerate(pack["problems"], 1)
        ]

    def mean_mark(self, completion: str, pack: Mapping[str, Any]) -> float:
        """The reward."""
        return statistics.fmean(self.marks(completion, pack, self.wrong_mark))

    def _behaviour_parts(self) -> dict[str, Any]:
        return self.source._behaviour_parts()


def boxed_answers(completion: str) -> dict[int, str]:
    r"""By number, the last complete `Answer 2: \boxed{...}`, or without those `B{...}`."""
    completion = without_thoughts(completion)
    spans: dict[int, tuple[int, int]] = {}
    opened: list[tuple[int | None, int]] = []
    matches = list(_BOX.finditer(completion))
    is_terse = not any(match["number"] for match in matches)
    for match in matches:
        if match[0] != "}":
            number = int(match["number"]) if match["number"] else None
            if match["letter"] and is_terse:
                number = string.ascii_uppercase.index(match["letter"]) + 1
            opened.append((number, match.end()))
        elif opened and (box := opened.pop())[0] is not None:
            spans[box[0]] = box[1], match.start()
    whole = boxes(completion)  # These have the alternatives that a reply hedges with.
    return {k: whole.get(start, completion[start:end]) for k, (start, end) in spans.items()}


def deal(examples: Sequence[Example], sizes: Sequence[int], seed: int = 0) -> list[list[Example]]:
    """One pass for each size. A pack has one problem from each stratum of difficulty."""
    if sum(len(examples) // size for size in sizes) > MAX_EXAMPLES:
        raise ConfigError(f"That makes more than {MAX_EXAMPLES:,} packs. Use fewer passes.")
    rng, levels, packs = random.Random(seed), difficulties(examples, strict=False), []
    for size in sizes:
        if not (count := len(examples) // size):
            raise ConfigError(
                f"A pack of {size} needs more than these {len(examples)} prompts. Give more, or "
                "lower prompts.size or prompts.eval_sizes."
            )
        order = sorted(rng.sample(range(len(examples)), count * size), key=levels.__getitem__)
        strata = [rng.sample(order[k * count : (k + 1) * count], count) for k in range(size)]
        packs += [[examples[x] for x in rng.sample(one, size)] for one in zip(*strata, strict=True)]
    return packs


def _as_example(problems: Sequence[Example], boxed: Callable[[str], str]) -> Example:
    numbered = list(enumerate(problems, 1))
    prompt = "\n\n".join([_INSTRUCTION, *(f"Problem {k}: {_text_of(x)}" for k, x in numbered)])
    terse = completion = terse_completion = None
    if all(problem.answer is not None for problem in problems):
        completion = "\n\n".join(_solution(k, x, boxed(str(x.answer))) for k, x in numbered)
    if all(problem.terse_prompt for problem in problems):
        lettered = list(zip(string.ascii_uppercase, problems, strict=False))
        terse = "".join(f"{k}{x.terse_prompt}" for k, x in lettered)
        terse_completion = "".join(
            f"{k * bool(_working(x))}{_working(x)}{k}{{{x.answer}}}" for k, x in lettered
        )
    return Example(
        prompt=prompt,
        terse_prompt=terse,
        completion=completion,
        terse_completion=terse_completion,
        origin=f"the pack that starts with {problems[0].origin}",
        fields={"prompt": prompt, "problems": tuple(problems)},
    )


def _solution(number: int, problem: Example, final: str) -> str:
    """An answer that is a worked solution is its own working."""
    is_bare = str(problem.answer).strip() == final.strip()
    working = _working(problem) or ("" if is_bare else problem.answer)
    return f"{working}\nAnswer {number}: \\boxed{{{final}}}".lstrip()


def _working(problem: Example) -> str:
    return "" if problem.completion in (None, problem.answer) else str(problem.completion)


def _text_of(problem: Example) -> str:
    if isinstance(problem.prompt, str):
        return problem.prompt
    if len(problem.prompt) > 1:
        raise ConfigError(f"In {problem.origin}: a prompt of several messages cannot be packed.")
    return str(problem.prompt[0]["content"])
