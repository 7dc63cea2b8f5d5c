"""One row of a data set, in any of the usual layouts."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl.core import ConfigError
from jaxrl.llm.models.chat_template import Conversation

WORD_GAPS = "_ -"
"""What may stand between the words of a field's name."""

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_LEVEL = re.compile(r"\D*?((?:(?<!\w)-)?\d+(?:[.,]\d+)?)\D*")


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Example:
    """A prompt and whatever is known of its completions."""

    prompt: str | Conversation
    origin: str
    """How messages name it, such as `line 3 of sums.csv`."""
    fields: Mapping[str, Any]
    """The whole row, for a reward function."""
    answer: str | None = None
    other_answers: tuple[str, ...] = ()
    """Those that are accepted besides `answer`."""
    completion: str | None = None
    """What SFT teaches."""
    pair: tuple[str, str] | None = None
    """The chosen completion and the rejected one."""
    level: int = 0
    terse_prompt: str | None = None
    """For a model that reads bytes, to which words are only length."""
    terse_completion: str | None = None

    @property
    def answers(self) -> tuple[str, ...]:
        """All that are accepted."""
        return () if self.answer is None else (self.answer, *self.other_answers)

    @property
    def has_completion(self) -> bool:
        """Whether SFT has something to learn from it."""
        return self.completion is not None

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """What the chat template gets besides the messages: the row's tools and options."""
        return {}

    def given(self, name: str) -> Any:
        """One of its fields, or None if that is absent or blank. `a_b` may be headed `a b`."""
        values = (self.fields.get(name.replace("_", gap)) for gap in (*WORD_GAPS, ""))
        return next((value for value in values if not _is_blank(value)), None)

    def text(self, name: str) -> str:
        """One of its fields as text, which is empty if the field is absent or blank."""
        return "" if (value := self.given(name)) is None else _text(value, name, self.origin)

    def flag(self, name: str, default: bool | None = None) -> bool:
        """One of its fields, which a table may give as `TRUE`, `yes` or `1`."""
        if (given := self.given(name)) is None:
            if default is None:
                raise ConfigError(f"In {self.origin}: there is no {name}, which is true or false.")
            return default
        if (text := str(given).strip().casefold().removesuffix(".0")) not in _FLAGS:
            raise ConfigError(f"In {self.origin}: {name} must be true or false, not {given!r:.60}.")
        return _FLAGS[text]

    def texts(self, plural: str, singular: str) -> list[str]:
        """Those in a field such as `anchors`, or else in `anchor_1`, `anchor_2` and so on."""
        given = self.given(plural)
        if given is None:
            column = re.compile(rf"{singular}[ _-]?([0-9]{{0,9}})")
            found = filter(None, (column.fullmatch(str(name)) for name in self.fields))
            columns = [self.given(x[0]) for x in sorted(found, key=lambda x: int(x[1] or 0))]
            given = [text for text in columns if text is not None]
        elif isinstance(given, str):  # A cell of a table.
            try:
                given = json.loads(given)
            except (ValueError, RecursionError):
                given = None
        if not isinstance(given, list | tuple) or not all(
            isinstance(x, str | int | float) for x in given
        ):
            raise ConfigError(
                f'In {self.origin}: {plural} must list completions, as ["one", "another"].'
            )
        return [*map(str, given)]

    def number(self, name: str) -> float:
        """One of its fields, which a table may give as `0.5`, `0,5` or `50%`."""
        text = str(self.fields[name]).strip().replace(",", ".")
        try:
            return float(text[:-1]) / 100 if text.endswith("%") else float(text)
        except ValueError:
            raise ConfigError(
                f"In {self.origin}: {name} must be a number, not {text!r:.60}."
            ) from None

    @property
    def key(self) -> str:
        """Equal for equal prompts."""
        return json.dumps(self.prompt, sort_keys=True, default=str)

    @property
    def question(self) -> str:
        """Equal for equal prompts, or for the forms of one question that `question_id` names."""
        return self.text("question_id").strip().removesuffix(".0") or self.key


def as_examples(rows: Any, noun: str, most: int) -> list[Example]:
    """Checks each row, and names a bad one by its index."""
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise ConfigError(f"The {noun}s must be a list of mappings, not {rows!r:.100}.")
    examples = [
        row if isinstance(row, Example) else read_example(row, f"{noun} {index}")
        for index, row in enumerate(itertools.islice(rows, most + 1))
    ]
    if not 0 < len(examples) <= most:
        raise ConfigError(f"There must be between 1 and {most:,} {noun}s.")
    return examples


def read_example(row: Any, origin: str) -> Example:
    """Without a prompt, the messages before the last one serve as it."""
    if not isinstance(row, Mapping):
        raise ConfigError(f"In {origin}: expected named fields, such as prompt, not {row!r:.60}.")
    given = {name: x for name, x in row.items() if not _is_blank(x)}
    prompt, completion = given.get("prompt"), given.get("completion")
    if prompt is None and "messages" in given:
        prompt = _messages(given["messages"], "messages", origin)
        if prompt[-1]["role"] == "assistant":
            prompt, completion = prompt[:-1], prompt[-1:]
    elif prompt is None and isinstance(given.get("chosen"), list):
        prompt = _messages(given["chosen"], "chosen", origin)[:-1]
    if _is_blank(prompt):
        found = ", ".join(map(str, given)) or "nothing"
        raise ConfigError(f"In {origin}: there is no prompt. The row has {found:.200}.")
    is_chat = isinstance(prompt, list | tuple)
    prompt = _messages(prompt, "prompt", origin) if is_chat else _text(prompt, "prompt", origin)
    chosen, rejected = (_completion(given.get(x), x, origin) for x in ("chosen", "rejected"))
    listed = given.get("answer")
    if not isinstance(listed, list | tuple) or isinstance(listed[-1], Mapping):
        listed = [listed]
    answer, *others = [_completion(x, "answer", origin) for x in listed if not _is_blank(x)] or [
        None
    ]
    return Example(
        prompt=prompt,
        origin=origin,
        fields={**row, "prompt": prompt},
        answer=answer,
        other_answers=tuple(map(str, others)),
        completion=_completion(completion, "completion", origin) or answer,
        pair=(chosen, rejected) if chosen and rejected else None,
    )


def difficulties(examples: Sequence[Example], *, strict: bool = True) -> list[float]:
    """The number in each one's field `level`, such as `3` or `Level 3`, if they have that.

    Unless `strict`, one without a number counts as 0.
    """
    if all(example.given("level") is None for example in examples):
        return [example.level for example in examples]
    levels = []
    for example in examples:
        if not (found := _LEVEL.fullmatch(str(level := example.given("level")))) and strict:
            raise ConfigError(f"In {example.origin}: level must hold a number, not {level!r:.60}.")
        levels.append(float(found[1].replace(",", ".")) if found else 0)
    return levels


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    is_empty = isinstance(value, list | tuple) and not value
    return value is None or is_empty or (isinstance(value, float) and math.isnan(value))


def _completion(value: Any, name: str, origin: str) -> str | None:
    if isinstance(value, list) and isinstance(value[-1], Mapping):
        last = _messages(value, name, origin)[-1]
        if last["role"] != "assistant":
            raise ConfigError(f"In {origin}: the last message of {name} is not the assistant's.")
        value = last["content"]
    return None if value is None else _text(value, name, origin)


def _text(value: Any, name: str, origin: str) -> str:
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise ConfigError(f"In {origin}: {name} must be text, not {value!r:.60}.")
    return value


def _messages(value: Any, name: str, origin: str) -> list[Any]:
    if not isinstance(value, list | tuple) or not all(
        isinstance(x, Mapping) and all(isinstance(x.get(key), str) for key in ("role", "content"))
        for x in value
    ):
        raise ConfigError(f"In {origin}: {name} must list messages, each with a role and content.")
    return [dict(message) for message in value]
