"""A checkpoint's chat template, rendered in Jinja's sandbox with the names that templates use."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

from jaxrl.core import ConfigError
from jaxrl.core.errors import unknown_name
from jaxrl.llm.models.messages import REASONING_FIELDS, Conversation as Conversation, Message
from jaxrl.llm.models.source import extra

THINK, END_OF_THINK = "<think>", "</think>"
MARK = "JaxrlMark"
"""Shows where a template puts a text. No filter escapes it."""

# These tags only mark the assistant's words. An `if` keeps their effect on white space.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# With today's date, a model would get other prompts each day. Llama's templates fall back on this.
_DATE = datetime.datetime(2024, 7, 26)
_NO_OPTIONS = {"messages", "add_generation_prompt", "bos_token", "eos_token"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatTemplate:
    """A template with its variables. It takes what `read_messages` gives."""

    source: str
    variables: Mapping[str, Any]

    def given(self, kwargs: Mapping[str, Any]) -> Self:
        """With more options, all of which it must read."""
        if not kwargs:
            return self
        for name in kwargs.keys() - (known := _options(self.source)):
            if name == "tools":
                _refuse_ignored("tools")
            if not known:
                raise ConfigError(f"The chat template has no options, so it would ignore {name}.")
            raise unknown_name("chat template option", name, sorted(known))
        return dataclasses.replace(self, variables={**self.variables, **kwargs})

    def render(self, messages: Conversation, add_generation_prompt: bool = False) -> str:
        """The text of a conversation, whatever that leaves out."""
        variables = {"tools": None, "documents": None, **self.variables}
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return str(_compiled(self.source).render(variables))
        except (extra("jinja2").TemplateError, TypeError) as error:
            raise ConfigError(f"The chat template failed: {error}") from error

    def whole(self, messages: Conversation, add_generation_prompt: bool = False) -> str:
        """The same, if it leaves out nothing but the reasoning of earlier turns."""
        text = self.render(messages, add_generation_prompt)
        is_plain = not self.variables.get("tools") and all(
            len(x) == 2 and x["role"] in _usual_roles(index) and x["content"].strip() in text
            for index, x in enumerate(messages)
        )
        for ignored in () if is_plain else self._ignored(messages, add_generation_prompt):
            _refuse_ignored(ignored)
        return text

    def prompt(self, messages: Conversation) -> str:
        """The text that a completion follows. A last message of the assistant's stays open."""
        if not is_begun(messages):
            return self.whole(messages, True)
        *before, begun = messages
        words = begun["content"]
        field = "content" if words else next((x for x in REASONING_FIELDS if begun.get(x)), None)
        if before and field is None:
            return self.whole(before, True)
        self.whole(messages)
        text = self.up_to_the_end_of(messages, field or "content")
        if before and (THINK in words or END_OF_THINK in words):
            # A template would close unfinished reasoning, and may drop it if it is finished.
            opening = self.render(before, True)
            if END_OF_THINK not in words or text.count(END_OF_THINK) <= opening.count(END_OF_THINK):
                return opening + following(opening, words)
        return text

    def up_to_the_end_of(self, messages: Conversation, field: str = "content") -> str:
        """The text as far as the last character of a field of the last message."""
        marked = {**messages[-1], field: f"{messages[-1][field]}{MARK} "}
        text, found, rest = self.render([*messages[:-1], marked]).rpartition(MARK)
        if not found:
            _refuse_ignored(f"the {field} of message {len(messages) - 1}")
        is_trimmed = messages[-1][field] and not rest.startswith(" ")
        return text.rstrip() if is_trimmed else text

    def _ignored(self, messages: Conversation, add_generation_prompt: bool) -> Iterator[str]:
        """The parts whose marks are missing from the text."""
        names: list[str] = []

        def marked(text: str, name: str) -> str:
            names.append(name)
            return f"{text}{MARK}{len(names) - 1}x"

        def with_marks(index: int, message: Message) -> Message:
            of, changes = f"of message {index}, whose role is {message['role']}", dict[str, Any]()
            is_last = index == len(messages) - 1
            # One that knows of reasoning is free to drop that of earlier turns.
            lost = (x for x in REASONING_FIELDS if is_last or not _reads(self.source, x))
            for field in ("content", *lost):
                if message.get(field, "").strip():
                    changes[field] = marked(message[field], f"the {field} {of}")
            for call in message.get("tool_calls", ()):
                name = marked(call["function"]["name"], f"the tool_calls {of}")
                call = {**call, "function": {**call["function"], "name": name}}
                changes.setdefault("tool_calls", []).append(call)
            return {**message, **changes}

        changed = [with_marks(*pair) for pair in enumerate(messages)]
        text = self.render(changed, add_generation_prompt)
        yield from (name for index, name in enumerate(names) if f"{MARK}{index}x" not in text)
        if self.variables.get("tools"):
            bare = dataclasses.replace(self, variables={**self.variables, "tools": None})
            if bare.render(changed, add_generation_prompt) == text:
                yield "tools"


def is_begun(messages: Conversation) -> bool:
    """Whether a prompt ends with the assistant's first words."""
    return messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]


def following(prompt: str, words: str) -> str:
    """The assistant's words, without the tag that opens reasoning if the prompt has that."""
    is_open = prompt.rstrip().endswith(THINK) and words.lstrip().startswith(THINK)
    return words.lstrip().removeprefix(THINK).lstrip("\n") if is_open else words


def as_transcript(prompt: str | Conversation) -> str:
    """A prompt as plain text, to quote inside another."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {words_and_calls(message)}" for message in prompt)


def words_and_calls(message: Message) -> str:
    """What a message says and does, as plain text."""
    made = message.get("tool_calls") or ()
    calls = [json.dumps(x.get("function", x), ensure_ascii=False) for x in made]
    return " ".join(filter(None, [message["content"], *calls]))


def _usual_roles(index: int) -> tuple[str, ...]:
    return ("user", "assistant") if index else ("system", "user")


def _reads(source: str, field: str) -> bool:
    return re.search(rf"""\.{field}\b|['"]{field}['"]""", source) is not None


@functools.cache
def _sandbox() -> Any:
    sandbox = extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
    return sandbox


def _plain(source: str) -> str:
    return _GENERATION_TAG.sub(lambda x: x[1] + ("endif" if x[2] else "if true") + x[3], source)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    return _sandbox().from_string(_plain(source))


@functools.lru_cache(maxsize=8)
def _options(source: str) -> frozenset[str]:
    """The variables that it reads from outside."""
    try:
        names = extra("jinja2.meta").find_undeclared_variables(_sandbox().parse(_plain(source)))
    except extra("jinja2").TemplateError as error:
        raise ConfigError(f"The chat template failed: {error}") from error
    # Jinja also lists a variable of the template's own that only some branches set.
    own = set(re.findall(r"\{%[-+]?\s*set\s+(\w+)\s*=", source))
    asked = re.findall(r"(\w+)\s*(?:is\s+(?:not\s+)?(?:un)?defined|\|\s*default|\sor\s)", source)
    return frozenset(names - _NO_OPTIONS - own.difference(asked, ["tools"]))


def _refuse(reason: str) -> NoReturn:
    raise ConfigError(f"The chat template refuses these messages: {reason}")


def _refuse_ignored(part: str) -> NoReturn:
    raise ConfigError(
        f"The chat template ignores {part}, so the model would never see that. Leave it out, or "
        "use a checkpoint whose template reads it."
    )
