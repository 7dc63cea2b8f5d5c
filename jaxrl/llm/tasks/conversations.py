"""Which messages of a row are context, and which the assistant is to learn."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

from jaxrl.core import ConfigError
from jaxrl.llm.models.messages import Conversation, Message, shared_length

_BEFORE_THE_LAST_SPACE = re.compile(r"(.*\S)\s", re.DOTALL)


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Turns:
    """Messages of which the assistant's are learned. The last one is such a message."""

    messages: Conversation
    context: Conversation | None = None
    """What precedes them, if that is not the example's prompt."""

    @property
    def is_text(self) -> bool:
        """Whether they say no more than the content of the last one does."""
        return self.context is None and [*map(len, self.messages)] == [2]


class Layout(NamedTuple):
    """The fields of an `Example` that its messages decide."""

    prompt: str | Conversation
    completion: str | None = None
    turns: Turns | None = None
    pair: tuple[str, str] | None = None
    pair_turns: tuple[Turns, Turns] | None = None
    is_plain: bool = False


def read_layout(
    parts: Mapping[str, str | Conversation],
    system: str | None,
    answer: str | None,
    *,
    may_share_text: bool,
) -> Layout | None:
    """Of a row's prompt, messages, completion, chosen and rejected. None if there is no prompt.

    `answer` stands in for a missing completion.
    """
    for name in ("completion", "chosen", "rejected"):
        if not isinstance(part := parts.get(name, ""), str) and part[-1]["role"] != "assistant":
            raise ConfigError(f"the last message of {name} is not the assistant's.")
    if "prompt" not in parts and "messages" not in parts:
        return _of_a_pair(parts, system, answer, may_share_text)
    given = parts.get("completion")
    completion = answer if given is None else _last_text(given)
    if "prompt" in parts:
        prompt, turns = parts["prompt"], None
        prompt = prompt if system is None else _with_system(as_messages(prompt), system)
        name = "messages" if given is None else "completion"
        if not isinstance(said := parts.get(name, ""), str):
            turns = _after_prompt(prompt, said, name)
            if given is not None and turns is None:
                completion = None
            elif turns and turns.is_text and _last_text(turns.messages) == completion:
                turns = None
    else:
        prompt = whole = _with_system(as_messages(parts["messages"]), system)
        if len(whole) > 1 and _is_placeholder(whole[-1]):
            prompt = whole = whole[:-1]
        if whole[-1]["role"] == "assistant":
            if given is not None and completion != whole[-1]["content"]:
                raise ConfigError(
                    "messages ends with the assistant's, and the completion differs from that. To "
                    "continue that message, give the messages as the prompt."
                )
            prompt, completion = whole[:-1], whole[-1]["content"]
        elif completion is not None:
            whole = [*whole, *_as_reply(completion if given is None else given)]
        if not prompt:
            return None
        if (turns := _turns_of(whole, 0, prompt)) is None:
            completion = None
        elif turns.is_text:
            turns = None
    layout = Layout(prompt=prompt, completion=completion, turns=turns)
    if "chosen" not in parts or "rejected" not in parts:
        return layout
    sides = (_after_prompt(prompt, _as_reply(parts[x]), x) for x in ("chosen", "rejected"))
    return _with_pair(layout, *sides)


def is_learned(message: Message) -> bool:
    """`weight` is the field with which OpenAI's files leave a turn out."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def as_messages(prompt: str | Conversation) -> Conversation:
    """Text is a user's message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def with_default_system(prompt: str | Conversation, system: str) -> Conversation:
    """With this system message first, unless it has its own."""
    messages = as_messages(prompt)
    return messages if messages[0]["role"] == "system" else _with_system(messages, system)


def _with_system(messages: Conversation, system: str | None) -> Conversation:
    """With a row's system message first."""
    if system is None:
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"].split() != system.split():
        raise ConfigError("the field system differs from the conversation's own system message.")
    return messages


def _turns_of(messages: Conversation, start: int, prompt: str | Conversation) -> Turns | None:
    """The assistant's from this index on, if there are any. No turn reads what follows the last."""
    learned = [index for index in range(start, len(messages)) if is_learned(messages[index])]
    if not learned:
        return None
    context, rest = messages[: learned[0]], messages[learned[0] : learned[-1] + 1]
    # After the assistant's first words, a message would continue them.
    follows = context and context == as_messages(prompt) and context[-1]["role"] != "assistant"
    return Turns(messages=rest, context=None if follows else context)


def _after_prompt(prompt: str | Conversation, messages: Conversation, name: str) -> Turns | None:
    """Messages that continue a prompt, or a whole conversation that repeats it."""
    asked, role = as_messages(prompt), messages[0]["role"]
    said = [x for x in asked if x["role"] != "system"]
    # A later message of a continuation may say the same as the prompt by chance.
    starts = range(len(messages) if role in ("system", "user") else 1) if said else ()
    if role == "user" and asked[-1]["role"] == "assistant":
        starts = starts[:1]
    for start in starts:
        if _begins_with(messages[start:], said):
            whole = _with_system(
                messages, asked[0]["content"] if asked[0]["role"] == "system" else None
            )
            return _turns_of(whole, start + len(said) + len(whole) - len(messages), prompt)
    if role == "assistant" and is_learned(messages[0]) and is_learned(messages[-1]):
        return Turns(messages=messages)
    if role == "system" or role == asked[-1]["role"] == "user":
        raise ConfigError(f"{name} starts a conversation of its own, which lacks the prompt.")
    return _turns_of([*asked, *messages], len(asked), prompt)


def _shared_text(first: str, second: str) -> str:
    """The start of two texts, without a part of a word or the space before one."""
    shared = first[: shared_length(first[:-1], second[:-1])]
    if all(text[len(shared)].isspace() for text in (first, second)):
        return shared.rstrip()
    found = _BEFORE_THE_LAST_SPACE.match(shared)
    return found[1] if found else "" if shared.isascii() else shared  # A script without spaces.


def _of_a_pair(
    parts: Mapping[str, str | Conversation],
    system: str | None,
    answer: str | None,
    may_share_text: bool,
) -> Layout | None:
    """The prompt is what the chosen and the rejected side start with."""
    chosen, rejected = parts.get("chosen"), parts.get("rejected")
    completion = _last_text(parts["completion"]) if "completion" in parts else answer
    if isinstance(chosen, str) and isinstance(rejected, str) and may_share_text:
        if not (prompt := _shared_text(chosen, rejected)):
            return None
        if system is not None:
            raise ConfigError("a system message needs a prompt, or messages to go with.")
        pair = chosen[len(prompt) :], rejected[len(prompt) :]
        return Layout(prompt=prompt, completion=completion, pair=pair, is_plain=True)
    if chosen is None or isinstance(chosen, str) or len(chosen) < 2:
        return None
    first = _with_system(chosen, system)
    if rejected is None:
        return Layout(prompt=first[:-1], completion=completion)
    second = _as_reply(rejected)
    second = [*first[:-1], *second] if len(second) == 1 else _with_system(second, system)
    shared = shared_length(first[:-1], second[:-1])
    asked = first[: next(x for x in range(shared, len(first)) if first[x]["role"] == "assistant")]
    layout = Layout(prompt=asked or first[:-1], completion=completion)
    return _with_pair(layout, *(_turns_of(x, shared, layout.prompt) for x in (first, second)))


def _with_pair(layout: Layout, chosen: Turns | None, rejected: Turns | None) -> Layout:
    if chosen is None or rejected is None:
        raise ConfigError("chosen and rejected each need a turn of the assistant's to compare.")
    pair = _last_text(chosen.messages), _last_text(rejected.messages)
    are_texts = chosen.is_text and rejected.is_text
    return layout._replace(pair=pair, pair_turns=None if are_texts else (chosen, rejected))


def _is_placeholder(message: Message) -> bool:
    """A reply that is yet to be written."""
    return message["role"] == "assistant" and len(message) == 2 and not message["content"].strip()


def _as_reply(part: str | Conversation) -> Conversation:
    return [{"role": "assistant", "content": part}] if isinstance(part, str) else part


def _last_text(part: str | Conversation) -> str:
    return part if isinstance(part, str) else str(part[-1]["content"])


def _begins_with(messages: Conversation, start: Conversation) -> bool:
    return len(messages) >= len(start) and all(
        x["role"] == y["role"] and x["content"].split() == y["content"].split()
        for x, y in zip(messages, start, strict=False)
    )
