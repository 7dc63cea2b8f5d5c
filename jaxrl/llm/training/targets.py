"""The tokens that an example teaches, and those that they follow."""

import dataclasses
import json
from typing import Literal

from jaxrl.core import ConfigError
from jaxrl.llm.generation.text import encode_example, is_chat
from jaxrl.llm.models.chat_template import END_OF_THINK, THINK, ChatTemplate, is_begun
from jaxrl.llm.models.messages import REASONING_FIELDS, Conversation, Message, shared_length
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.models.turns import split_turns
from jaxrl.llm.tasks.conversations import Turns, as_messages, is_learned
from jaxrl.llm.tasks.examples import Example, naming

Targets = Literal["completion", "pair"] | None


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Encoded:
    """An example in tokens."""

    prompt: list[int]
    """What a completion is sampled from."""
    context: list[int]
    """What all its targets follow. With a single turn, this is the prompt."""
    targets: list[list[int]]
    """None, the completion, or the chosen and the rejected one. See `unlearned`."""
    loses_reasoning: bool = False
    """Whether the template dropped that of a turn that is learned."""

    @property
    def is_single_turn(self) -> bool:
        """Whether its targets are whole completions of the prompt."""
        return self.context == self.prompt and all(min(x) >= 0 for x in self.targets)


def unlearned(token: int) -> int:
    """How a target holds a token that is only read, and the inverse of that. -1 stays padding."""
    return -2 - token


def encode(
    tokenizer: Tokenizer, example: Example, chat: bool | None, targets: Targets, is_terse: bool
) -> Encoded:
    """`is_terse` chooses the completion that is meant for a model that reads bytes."""
    prompt = (tokenizer.reads_bytes and example.terse_prompt) or example.prompt
    with naming(example.origin):
        sides = _sides(example, targets, is_terse, tokenizer.is_legacy)
        if sides and not tokenizer.is_legacy and is_chat(tokenizer, example, chat, prompt):
            messages = tokenizer.bare_messages(as_messages(prompt))
            return _of_turns(
                tokenizer, tokenizer.template(example.template_kwargs), messages, sides
            )
        if not all(isinstance(side, str) for side in sides):
            raise ConfigError("several messages, calls and reasoning need a chat template.")
        completions = [encode_completion(tokenizer, str(side)) for side in sides]
    tokens = encode_example(tokenizer, example, chat, prompt)
    return Encoded(prompt=tokens, context=tokens, targets=completions)


def encode_completion(tokenizer: Tokenizer, text: str, end: int | None = None) -> list[int]:
    """Plain text, and one end token."""
    text = text if tokenizer.is_legacy else tokenizer.bare(text)
    tokens = tokenizer.encode(text, add_special_tokens=False) if text else []
    return [*tokens, tokenizer.end_token if end is None else end]


def _sides(example: Example, targets: Targets, is_terse: bool, legacy: bool) -> list[str | Turns]:
    if targets is None:
        return []
    if targets == "pair":
        if example.pair is None:
            raise ConfigError(f"a chosen and a rejected completion are needed. {_has(example)}")
        return [*((not legacy and example.pair_turns) or example.pair)]
    if example.turns and not legacy:
        return [example.turns]
    if example.completion is None:
        if "completion" in example.fields:
            raise ConfigError("there is no completion to learn, since that field is blank.")
        raise ConfigError(
            f"there is no completion or answer to learn. {_has(example)} Name the column to learn "
            "with --set=answer_column=NAME or --set=completion_column=NAME."
        )
    return [(is_terse and example.terse_completion) or example.completion]


def _has(example: Example) -> str:
    names = (str(name) for name in example.fields if example.given(str(name)) is not None)
    return f"The row has {', '.join(names):.200}."


def _of_turns(
    tokenizer: Tokenizer, template: ChatTemplate, prompt: Conversation, sides: list[str | Turns]
) -> Encoded:
    text = template.prompt(prompt)
    asked = tokenizer.encode(text, add_special_tokens=False)
    end = None if tokenizer.turn_end is None else tokenizer.end_pattern
    contexts, rows, loses_reasoning = [], [], False
    for side in sides:
        messages, first, follows_prompt = _conversation(tokenizer, prompt, side)
        turns = [x for x in range(first, len(messages)) if is_learned(messages[x])]
        for index in turns:
            _check_ends(tokenizer, messages[index], index)
        pieces = split_turns(
            template, messages, turns, end, {first: text} if follows_prompt else {}
        )
        is_asked = pieces[0] == text
        contexts.append(
            asked if is_asked else tokenizer.encode(pieces[0], add_special_tokens=False)
        )
        row: list[int] = []
        for place in range(1, len(pieces)):
            tokens = tokenizer.encode_after(pieces[place - 1], pieces[place])
            row += tokens if place % 2 else map(unlearned, tokens)
        if end is None and row[-1:] != [tokenizer.end_token]:
            row.append(tokenizer.end_token)
        rows.append(row)
        written = zip(turns[:-1], pieces[1::2], strict=False)
        loses_reasoning |= any(_reasoning(messages[x]) not in piece for x, piece in written)
    context = contexts[0]
    if context != contexts[-1]:
        shared = shared_length(*contexts)
        rows = [[*map(unlearned, x[shared:]), *y] for x, y in zip(contexts, rows, strict=True)]
        context = context[:shared]
    if not context:
        raise ConfigError("no token comes before the first that is learned, or that differs.")
    return Encoded(prompt=asked, context=context, targets=rows, loses_reasoning=loses_reasoning)


def _conversation(
    tokenizer: Tokenizer, prompt: Conversation, side: str | Turns
) -> tuple[Conversation, int, bool]:
    """All messages, the index of the first that may be learned, and whether the prompt is its."""
    if isinstance(side, str):
        side = Turns(messages=[{"role": "assistant", "content": side}])
    if side.context is not None:
        return tokenizer.bare_messages([*side.context, *side.messages]), len(side.context), False
    first, *rest = tokenizer.bare_messages(side.messages)
    if not is_begun(prompt):
        return [*prompt, first, *rest], len(prompt), True
    begun = prompt[-1]
    joined = {x: begun[x] + first.get(x, "") for x in ("content", *REASONING_FIELDS) if x in begun}
    return [*prompt[:-1], first | joined, *rest], len(prompt) - 1, True


def _check_ends(tokenizer: Tokenizer, message: Message, index: int) -> None:
    text = (
        message["content"]
        if len(message) == 2
        else json.dumps(message, ensure_ascii=False, default=str)
    )
    if found := tokenizer.end_pattern.search(text):
        raise ConfigError(
            f"message {index} goes on after the end token {found[0]}, where a model would stop. "
            "Give each turn as a message of its own."
        )


def _reasoning(message: Message) -> str:
    """Its first line, which no template rewraps."""
    inline = message["content"].rpartition(END_OF_THINK)[0].replace(THINK, "")
    text: str = next((message[x] for x in REASONING_FIELDS if message.get(x)), inline)
    return text.strip().partition("\n")[0]
