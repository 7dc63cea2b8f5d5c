"""Which examples ask the same as others, however they are spaced or wrapped in messages."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from jaxrl.llm.tasks.environment import TextEnvironment
from jaxrl.llm.tasks.examples import Example

_INVISIBLE = dict.fromkeys(map(ord, "\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{BYTE ORDER MARK}"))
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def is_among(
    examples: Sequence[Example], others: Sequence[Example], environment: TextEnvironment | None
) -> list[bool]:
    """Whether each example repeats one of the others.

    Two system messages that differ may each hold the question, so they tell prompts apart. Merely
    having one does not. Case counts, since some tasks are about it.
    """
    systems: dict[Any, set[str]] = {}
    for other in others:
        question, system = _essence(other, environment)
        systems.setdefault(question, set()).add(system)
    return [
        question in systems and not (system and systems[question].isdisjoint({system, ""}))
        for question, system in (_essence(example, environment) for example in examples)
    ]


def _essence(example: Example, environment: TextEnvironment | None) -> tuple[Any, str]:
    prompt: Any = example.prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    turns = [(message["role"], _plain(message["content"])) for message in messages]
    system = " ".join(text for role, text in turns if role == "system")
    dialogue = tuple(turn for turn in turns if turn[0] != "system")
    if not dialogue:
        dialogue, system = (("user", system),), ""
    hidden = _start(example, environment) if environment else None
    return (dialogue, _plain(str(example.given("suffix") or "")), hidden), system


def _start(example: Example, environment: TextEnvironment) -> str:
    """Episodes that look alike at first differ if their states do, as in a game of guessing."""
    state = environment.reset(dict(example.fields))[0]
    if _ADDRESS.search(shown := repr(state)):
        return _ADDRESS.sub("", repr(getattr(state, "__dict__", example.fields)))
    return shown


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())
