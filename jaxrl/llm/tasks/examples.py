"""One row of a data set, in any of the usual layouts."""

import contextlib
import dataclasses
import decimal
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.core import ConfigError
from jaxrl.llm.models.messages import (
    Conversation,
    from_cell,
    is_conversation,
    read_messages,
    read_template_kwargs,
)
from jaxrl.llm.tasks.conversations import Turns, read_layout

WORD_GAPS = "_ -"
"""What may stand between the words of a field's name."""

_TEMPLATE_FIELDS = frozenset(
    name.replace("_", gap)
    for name in ("tools", "chat_template_kwargs", "enable_thinking")
    for gap in (*WORD_GAPS, "")
)
_PARTS = ("prompt", "messages", "completion", "chosen", "rejected")
_SYSTEM_FIELDS = ("system", "system_prompt", "system prompt", "system-prompt", "systemprompt")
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
    """What SFT teaches. Of `turns`, it is the last one's content."""
    turns: Turns | None = None
    """What SFT teaches, if that is more than a text."""
    pair: tuple[str, str] | None = None
    """The chosen completion and the rejected one."""
    pair_turns: tuple[Turns, Turns] | None = None
    """The same, if they are more than texts."""
    is_plain: bool = False
    """Whether the prompt is the start that a pair of texts shares, and so no message."""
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
        return self.completion is not None or self.turns is not None

    @property
    def has_several_turns(self) -> bool:
        """Whether `pair` tells only a part of what was compared."""
        return self.pair_turns is not None

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """What the chat template gets besides the messages: the row's tools and options."""
        if _TEMPLATE_FIELDS.isdisjoint(self.fields):
            return {}
        kwargs = read_template_kwargs(self.given("chat_template_kwargs"))
        if self.given("enable_thinking") is not None:
            kwargs["enable_thinking"] = self.flag("enable_thinking")
        return kwargs | read_template_kwargs({"tools": self.given("tools")})

    def given(self, name: str) -> Any:
        """One of its fields, or None if that is absent or blank. `a_b` may be headed `a b`."""
        values = (self.fields.get(name.replace("_", gap)) for gap in (*WORD_GAPS, ""))
        return next((value for value in values if not _is_blank(value)), None)

    def text(self, name: str) -> str:
        """One of its fields as text, which is empty if the field is absent or blank."""
        with naming(self.origin):
            return "" if (value := self.given(name)) is None else _text(value, name)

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
        return [_text(x, plural) if isinstance(x, float) else str(x) for x in given]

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
    rows = list(itertools.islice(rows, most + 1))
    # Where some rows have a completion, the answer of another does not stand in for it.
    has_completions = any(isinstance(row, Mapping) and "completion" in row for row in rows)
    examples = [
        row if isinstance(row, Example) else read_example(row, f"{noun} {index}", has_completions)
        for index, row in enumerate(rows)
    ]
    if not 0 < len(examples) <= most:
        raise ConfigError(f"There must be between 1 and {most:,} {noun}s.")
    return examples


@contextlib.contextmanager
def naming(origin: str) -> Iterator[None]:
    """Makes a refusal say which example it is about."""
    try:
        yield
    except ConfigError as error:
        if str(error).startswith(f"In {origin}: "):
            raise
        raise ConfigError(f"In {origin}: {error}") from error


def read_example(row: Any, origin: str, needs_completion: bool = False) -> Example:
    """The answer serves as the completion, unless the row has that field or needs it."""
    with naming(origin):
        if not isinstance(row, Mapping):
            raise ConfigError(f"expected named fields, such as prompt, not {row!r:.60}.")
        given = {name: x for name, x in row.items() if not _is_blank(x)}
        listed = given.get("answer")
        if not isinstance(listed, list | tuple) or is_conversation(listed):
            listed = [read_messages(listed)[-1]["content"] if is_conversation(listed) else listed]
        answers = [_text(x, "answer") for x in listed if not _is_blank(x)]
        answer = next(iter(answers), None)
        if "prompt" in given and not is_conversation(from_cell(given.get("messages", ""))):
            given.pop("messages", None)  # Some other field of this name.
        parts = {x: _text_or_messages(given[x], x) for x in _PARTS if x in given}
        system = next((_text(given[x], x) for x in _SYSTEM_FIELDS if x in given), None)
        stand_in = None if needs_completion or "completion" in row else answer
        layout = read_layout(parts, system, stand_in, may_share_text="prompt" not in row)
        if layout is None:
            found = ", ".join(map(str, given)) or "nothing"
            raise ConfigError(f"there is no prompt. The row has {found:.200}.")
    return Example(
        origin=origin,
        fields={**row, "prompt": layout.prompt},
        answer=answer,
        other_answers=tuple(answers[1:]),
        **layout._asdict(),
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


def _text_or_messages(value: Any, name: str) -> str | Conversation:
    parsed = from_cell(value)
    # A completion may well be some other JSON.
    in_a_cell = is_conversation(parsed) and all(
        isinstance(x, Mapping) and "role" in x and x.keys() & {"content", "tool_calls"}
        for x in parsed
    )
    if name == "messages" or in_a_cell or isinstance(value, list | tuple):
        try:
            return read_messages(parsed, "It")
        except ConfigError as error:
            raise ConfigError(
                f"{name} must list messages, each with a role and content. {error}"
            ) from error
    return _text(value, name)


def _text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if type(value) is float or isinstance(value, np.floating):
        return format(decimal.Decimal(str(value)), "f")
    if isinstance(value, int | float | np.integer | decimal.Decimal):
        return str(value)  # A file's number knows its spelling.
    raise ConfigError(f"{name} must be text, not {value!r:.60}.")
