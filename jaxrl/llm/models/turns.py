"""Where the assistant's turns are in a conversation that a chat template has rendered.

A template may rewrite a turn once others follow it, so the text of the first few messages need not
be a prefix of the whole. It keeps their end tokens, though. So a turn is found by counting those in
its own prompt, and the rest of that prompt must then match.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

from jaxrl.core import ConfigError
from jaxrl.llm.models.chat_template import END_OF_THINK, MARK, THINK, ChatTemplate, following
from jaxrl.llm.models.messages import Conversation, Message, shared_length

_WHOLE_TAGS_AND_LINES = re.compile(r".*[>\s:\]]", re.DOTALL)


def closing_token(template: ChatTemplate, tokens: Sequence[str]) -> str | None:
    """The one of these with which it ends each of the assistant's turns, if there is one."""
    roles = ("user", "assistant") * 2
    try:
        pieces = template.render([{"role": x, "content": MARK} for x in roles]).split(MARK)
    except ConfigError:  # It is refused if it is ever used.
        return None
    if len(pieces) != len(roles) + 1:
        return None
    places = [(pieces[4].find(x), -len(x), x) for x in tokens if x in pieces[2] and x in pieces[4]]
    return min(places)[2] if places else None


def split_turns(
    template: ChatTemplate,
    messages: Conversation,
    turns: Sequence[int],
    end: re.Pattern[str] | None,
    prompts: Mapping[int, str],
) -> list[str]:
    """Its text in pieces: what comes before a turn, that turn with its end token, and so on.

    `turns` are indices of messages, and the last message is among them. `end` finds end tokens, if
    the template writes any. `prompts` has the texts that some of the turns are known to follow.
    """
    text, pieces, done = template.whole(messages), [], 0
    for index in turns:
        prompt = prompts.get(index) or _prompt_of(template, messages, index)
        base = own = 0
        if end and (before := [x.end() for x in end.finditer(prompt)]):
            bases = [x.end() for x in end.finditer(text)][len(before) - 1 :]
            base, own = bases[0] if bases else _refuse(index), before[-1]
        opening, words = prompt[own:], messages[index]["content"]
        is_last = index == len(messages) - 1
        if end and is_last and _loses_words(messages[index], text[base:]):
            # The model must still write them, so they follow the prompt as they are.
            closing = end.search(text, base) or _refuse(index)
            asking = end.split(_prompt_of(template, messages, index))[-1]
            text = text[:base] + asking + following(asking, words) + closing[0]
        start = base + _start(template, messages, index, opening, text[base:])
        if end:
            stop = (end.search(text, start) or _refuse(index)).end()
        elif text.startswith(so_far := text if is_last else template.render(messages[: index + 1])):
            stop = len(so_far)
        else:
            _refuse(index)
        # A last turn that goes on after an end token would be learned only in part.
        is_cut = end and is_last and any(x.strip() for x in end.split(text[stop:])[:-1])
        if start < done or is_cut:
            _refuse(index)
        pieces += [text[done:start], text[start:stop]]
        done = stop
    return pieces


def _loses_words(message: Message, text: str) -> bool:
    """Whether the template cut reasoning out of the content, or something around that."""
    words: str = message["content"]
    if END_OF_THINK not in words or words.strip() in text or "tool_calls" in message:
        return False
    has_preface = THINK in words and not words.lstrip().startswith(THINK)
    return has_preface or words.count(END_OF_THINK) > text.count(END_OF_THINK)


def _prompt_of(template: ChatTemplate, messages: Conversation, index: int) -> str:
    if index:
        return template.render(messages[:index], True)
    return template.up_to_the_end_of([{"role": "assistant", "content": ""}])


def _start(
    template: ChatTemplate, messages: Conversation, index: int, opening: str, text: str
) -> int:
    """How much of the text is the opening. Only the end of the generation prompt may be missing."""
    if text.startswith(opening):
        return len(opening)
    shared = _WHOLE_TAGS_AND_LINES.match(text[: shared_length(opening, text)])
    bare, asking = (template.render(messages[:index], x) for x in (False, True))
    cue = asking[shared_length(bare, asking) :]
    if not (shared and opening.endswith(cue) and shared.end() > len(opening) - len(cue)):
        _refuse(index)
    return shared.end()


def _refuse(index: int) -> NoReturn:
    raise ConfigError(
        f"The chat template rewrites the conversation so that message {index} no longer follows "
        "its prompt, and its tokens cannot be told from the others. Give that turn a row of its "
        "own, with the messages before it as the prompt."
    )
