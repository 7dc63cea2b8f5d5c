"""Which examples ask the same as others, however they are spaced or wrapped in messages."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrl.llm.models.chat_template import words_and_calls
from jaxrl.llm.models.messages import Conversation
from jaxrl.llm.tasks.conversations import as_messages, is_learned
from jaxrl.llm.tasks.environment import TextEnvironment
from jaxrl.llm.tasks.examples import Example

_INVISIBLE = dict.fromkeys(map(ord, "\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{BYTE ORDER MARK}"))
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def is_among(
    examples: Sequence[Example], others: Sequence[Example], environment: TextEnvironment | None
) -> list[bool]:
    """Whether each example repeats one of the others.

    Two system messages that differ may each hold the question, so they tell prompts apart. Merely
    having one does not. Case counts, since some tasks are about it. A conversation repeats
    another if one of its turns answers the other's prompt, and not if they merely start alike.
    """
    whole: dict[Any, set[str]] = {}
    every: dict[Any, set[str]] = {}
    for other in others:
        own = essence(other, environment)
        whole.setdefault(own[0], set()).add(own[1])
        for question, system in (own, *_of_turns(other, environment)):
            every.setdefault(question, set()).add(system)

    def is_in(systems: dict[Any, set[str]], question: Any, system: str) -> bool:
        return question in systems and not (system and systems[question].isdisjoint({system, ""}))

    return [
        is_in(every, *essence(example, environment))
        or any(is_in(whole, *x) for x in _of_turns(example, environment))
        for example in examples
    ]


def essence(example: Example, environment: TextEnvironment | None) -> tuple[Any, str]:
    """What it asks, as a hashable value, and its system message."""
    return _essence(as_messages(example.prompt), example, environment)


def _of_turns(example: Example, environment: TextEnvironment | None) -> Iterator[tuple[Any, str]]:
    """The same for what precedes each turn that is learned."""
    for turns in filter(None, (example.turns, *(example.pair_turns or ()))):
        context = as_messages(example.prompt) if turns.context is None else turns.context
        for index, message in enumerate(turns.messages):
            if is_learned(message):
                yield _essence([*context, *turns.messages[:index]], example, environment)


def _essence(
    messages: Conversation, example: Example, environment: TextEnvironment | None
) -> tuple[Any, str]:
    turns = [(message["role"], _plain(words_and_calls(message))) for message in messages]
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
