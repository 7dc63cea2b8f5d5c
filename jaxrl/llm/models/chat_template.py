"""A checkpoint's chat template, rendered in Jinja's sandbox with the names that templates use."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jaxrl.core import ConfigError
from jaxrl.llm.models.source import extra

Conversation = Sequence[Mapping[str, Any]]

# These tags only mark the assistant's words. An `if` keeps their effect on white space.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
# With today's date, a model would get other prompts each day. Llama's templates fall back on this.
_DATE = datetime.datetime(2024, 7, 26)


def render(template: str, messages: Conversation, variables: Mapping[str, Any]) -> str:
    """The text of a conversation."""
    if not isinstance(messages, Sequence) or not messages:
        raise ConfigError(f"A prompt must be text or a list of messages, not {messages!r:.100}.")
    for index, message in enumerate(messages):
        if not (isinstance(message, Mapping) and {"role", "content"} <= message.keys()):
            raise ConfigError(f"Message {index} needs a role and a content: {message!r:.100}.")
    try:
        return str(_compiled(template).render(messages=messages, **variables))
    except (extra("jinja2").TemplateError, TypeError) as error:
        raise ConfigError(f"The chat template failed: {error}") from error


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    sandbox = extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
    sandbox.globals |= {"tools": None, "documents": None}
    plain = _GENERATION_TAG.sub(lambda x: x[1] + ("endif" if x[2] else "if true") + x[3], template)
    return sandbox.from_string(plain)


def _refuse(reason: str) -> NoReturn:
    raise ConfigError(f"The chat template refuses these messages: {reason}")


def as_transcript(prompt: str | Conversation) -> str:
    """A prompt as plain text, to quote inside another."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message['role']}: {message['content']}" for message in prompt)
