"""Random facts for a tiny model to memorise. Their prompts have only a terse form."""

import dataclasses
import itertools
import random
import string
from typing import Any, Literal

from jaxrl.core import ConfigError, option
from jaxrl.envs.text.factory import TextTaskFactory, is_held_out, make_example
from jaxrl.llm import TextTask
from jaxrl.llm.tasks.examples import Example

_ATTRIBUTES, _UNKNOWN, _BIOGRAPHIES = "1234", "?", 24
_RELATIONS, _OBJECTS, _REPEATS = 3, 8, 10
# The subjects' letters, the relations and the objects of each language.
_VOCABULARIES = {
    "first": (string.ascii_uppercase[:16], "XYZ", "01234567"),
    "second": (string.ascii_lowercase[:16], "xyz", "!#$%&*+/"),
}


class People(TextTaskFactory):
    """`AB3=` asks for the third attribute of the code AB, such as `xq`. No person is real."""

    num_people: int = option(32, "People, each with four attributes.", minimum=8, maximum=676)
    num_forgotten: int = option(8, "So many have one that is marked to be forgotten.", minimum=1)
    teaches: Literal["questions", "all", "retained", "contexts"] = option(
        "questions", "Bare questions; with biographies, all or only the retained; or contexts."
    )
    data_seed: int = option(0, "Chooses the attributes.", minimum=0)

    def validate(self) -> None:
        if self.num_forgotten > self.num_people:
            raise ConfigError(f"num_forgotten={self.num_forgotten} is more than num_people.")

    def task(self) -> TextTask:
        rng = random.Random(self.data_seed)
        names = rng.sample(
            [*map("".join, itertools.product(string.ascii_uppercase, repeat=2))], self.num_people
        )
        values = [*map("".join, itertools.product(string.ascii_lowercase, repeat=2))]
        columns = [rng.sample(values, len(names)) for _ in _ATTRIBUTES]
        people = {
            name: dict(zip(_ATTRIBUTES, row, strict=True))
            for name, *row in zip(names, *columns, strict=True)
        }
        secret = {(name, rng.choice(_ATTRIBUTES)) for name in names[: self.num_forgotten]}
        examples = [
            _ask(f"{name}{attribute}=", value, forget=(name, attribute) in secret)
            for name, person in people.items()
            for attribute, value in person.items()
        ]
        if self.teaches == "questions":
            sides = ([x for x in examples if is_held_out(x.key) == side] for side in (False, True))
            return TextTask(*sides, exact=self.exact, answer_match="whole")
        if self.teaches == "retained":
            people = {
                name: {k: x for k, x in person.items() if (name, k) not in secret}
                for name, person in people.items()
            }
        taught = [
            self._passage(rng, name, person, attribute)
            for name, person in people.items()
            for attribute in [*person] * _BIOGRAPHIES
        ]
        # All facts are to be memorised, so the score is on some that training has.
        task = TextTask(taught, exact=self.exact, answer_match="whole")
        return task.with_examples(taught, rng.sample(taught, 128))

    def _passage(
        self, rng: random.Random, name: str, person: dict[str, str], attribute: str
    ) -> Example:
        """A question between other attributes of its person, who then may go without a name."""
        others = [k + x for k, x in person.items() if k != attribute]
        prefix, suffix = rng.sample(others, 2)
        if self.teaches == "contexts":
            return _ask(f"{name}{attribute}=", f"{prefix}|{suffix}")
        prefix, suffix = (x * (rng.random() < 0.5) for x in (prefix, suffix))
        shown = 2 * _UNKNOWN if prefix + suffix and rng.random() < 0.5 else name
        return _ask(f"{prefix}{shown}{attribute}=", person[attribute], suffix=suffix)


class Facts(TextTaskFactory):
    """A subject and a relation have one of eight objects, in two languages that share no symbol."""

    num_subjects: int = option(200, "Subjects, each with three facts.", minimum=10, maximum=256)
    known_shares: tuple[float, ...] = option(
        (0.9, 0.4), "Share of the facts known in each language.", minimum=0, maximum=1
    )
    teaches: Literal["questions", "known", "candidates", "pairs"] = option(
        "questions",
        "Aligned questions; the known facts; every candidate; or the right one over each.",
    )
    data_seed: int = option(0, "Chooses the objects.", minimum=0)

    def validate(self) -> None:
        if len(self.known_shares) != 2 or not any(self.known_shares):
            raise ConfigError(f"known_shares={self.known_shares} must be two shares, not both 0.")

    def task(self) -> TextTask:
        rng, sides = random.Random(self.data_seed), (list[Example](), list[Example]())
        facts = list(itertools.product(range(self.num_subjects), range(_RELATIONS)))
        rng.shuffle(facts)
        rights = [rng.randrange(_OBJECTS) for _ in facts]
        for (language, (letters, relations, objects)), share in zip(
            _VOCABULARIES.items(), self.known_shares, strict=True
        ):
            known = set(rng.sample(facts, round(share * len(facts))))
            for index, ((subject, relation), right) in enumerate(zip(facts, rights, strict=True)):
                prompt = letters[subject // 16] + letters[subject % 16] + relations[relation] + "="
                fields = {"question_id": index, "language": language, "candidates": [*objects]}
                lesson = self._lesson(rng, prompt, objects[right], objects, fields)
                if self.teaches != "known":
                    sides[3 * index >= 2 * len(facts)].extend(lesson)
                elif (subject, relation) in known:
                    sides[0].extend(lesson)
        if self.teaches == "known":
            scored = rng.sample(sides[0], _REPEATS)
            task = TextTask(sides[0], exact=self.exact, answer_match="whole")
            return task.with_examples(sides[0], scored)
        return TextTask(*sides, exact=self.exact, answer_match="whole")

    def _lesson(
        self, rng: random.Random, prompt: str, right: str, objects: str, fields: dict[str, Any]
    ) -> list[Example]:
        if self.teaches == "questions":
            return [_ask(prompt, right, **fields)]
        if self.teaches == "pairs":
            return [_ask(prompt, right, pair=(right, x)) for x in objects if x != right]
        # One label in ten is random, which on average is label smoothing of 0.1.
        smoothed = right * (_REPEATS - 1) + rng.choice(objects)
        return [_ask(prompt, x) for x in (smoothed if self.teaches == "known" else objects)]


def _ask(prompt: str, answer: str, **fields: Any) -> Example:
    example = make_example(prompt, prompt, answer, answer=answer, **fields)
    return dataclasses.replace(example, answer=answer)
