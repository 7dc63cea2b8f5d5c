"""Messages, tools and a template's options, from the forms that files have to the one it takes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.core import ConfigError

Message = Mapping[str, Any]
Conversation = Sequence[Message]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MAY_BE_NULL = ("default", "const")


def from_cell(value: Any) -> Any:
    """The list or the object that some JSON text holds, or else the value as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def is_conversation(value: Any) -> bool:
    """Whether it is meant as one. `read_messages` finds its faults."""
    is_list = isinstance(value, list | tuple)
    return is_list and any(isinstance(x, Mapping) and "role" in x for x in value)


def read_messages(value: Any, name: str = "A prompt") -> list[dict[str, Any]]:
    """Each has text as its content, objects as its calls' arguments, and no null field."""
    if not isinstance(value, list | tuple) or not value:
        raise ConfigError(f"{name} must be a list of messages, not {value!r:.100}.")
    return [_message(message, index) for index, message in enumerate(value)]


def read_tools(value: Any) -> list[Any]:
    """JSON schemas of functions."""
    tools = from_cell(value)
    tools = [*map(from_cell, tools)] if isinstance(tools, list | tuple) else [tools]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise ConfigError(f"tools must list the JSON schemas of functions, not {value!r:.100}.")
    return [*map(_without_nulls, tools)]


def read_template_kwargs(value: Any) -> dict[str, Any]:
    """From a mapping or JSON text. `tools` may be among them."""
    kwargs = {} if value is None else from_cell(value)
    if not isinstance(kwargs, Mapping):
        raise ConfigError(
            'chat_template_kwargs must be a JSON object, such as {"enable_thinking": false}, '
            f"not {value!r:.100}."
        )
    found = {name: x for name, x in kwargs.items() if x is not None}
    for name, x in found.items():
        if name in ("messages", "add_generation_prompt"):
            raise ConfigError(f"{name} follows from the conversation, and is no template option.")
        if isinstance(x, str) and x.casefold() in ("true", "false"):
            raise ConfigError(f"To a chat template, {name}={x!r} is text. Leave the quotes out.")
    if "tools" in found and (tools := read_tools(found.pop("tools"))):
        found["tools"] = tools
    try:
        json.dumps(found)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"A chat template's tools and options must be JSON: {error}.") from error
    return found


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many messages, tokens or characters two sequences start with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(first), len(second)))


def _message(given: Any, index: int) -> dict[str, Any]:
    fields = given.items() if isinstance(given, Mapping) else ()
    message = {name: x for name, x in fields if x is not None}
    if (call := message.pop("function_call", None)) is not None:  # The older form of one call.
        message.setdefault("tool_calls", [call])
    if calls := from_cell(message.pop("tool_calls", None)):
        calls = calls if isinstance(calls, list | tuple) else [calls]
        message["tool_calls"] = [_call(call, index) for call in calls]
    if calls or any(message.get(name) for name in REASONING_FIELDS):
        message.setdefault("content", "")
    if not isinstance(message.get("role"), str) or "content" not in message:
        raise ConfigError(f"Message {index} needs a role and a content: {given!r:.100}.")
    if not isinstance(message["content"], str):
        message["content"] = _content(message, index)
    for name in REASONING_FIELDS:
        if not isinstance(message.get(name, ""), str):
            raise ConfigError(f"The {name} of message {index} must be text.")
    if message.get("weight", 1) not in (0, 1):
        raise ConfigError(f"The weight of message {index} must be 0 or 1.")
    return message


def _content(message: Message, index: int) -> str:
    content = message["content"]
    parts: Sequence[Any] = content if isinstance(content, list | tuple) else [None]
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
    if message["role"] == "tool" and not (kinds and all(kinds)):
        return json.dumps(content, ensure_ascii=False, default=str)
    for part, kind in zip(parts, kinds, strict=True):
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ConfigError(
                f"The content of message {index} must be text, or parts of the type text, not "
                f"{part or content!r:.100}."
            )
    return "".join(part["text"] for part in parts)


def _call(given: Any, index: int) -> dict[str, Any]:
    fields = given.items() if isinstance(given, Mapping) else ()
    call = {name: x for name, x in fields if x is not None}
    function = call.pop("function", None) or {x: call.pop(x, None) for x in ("name", "arguments")}
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ConfigError(f"A tool call of message {index} needs a name: {given!r:.100}.")
    # Most templates would quote a JSON string again.
    if not isinstance(arguments := from_cell(function.get("arguments") or {}), Mapping):
        raise ConfigError(
            f"The arguments of a tool call of message {index} must be a JSON object, not "
            f"{arguments!r:.100}."
        )
    if "parameters" in call.keys() | function.keys():
        raise ConfigError(f"A tool call of message {index} must name its parameters arguments.")
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}


def _without_nulls(schema: Any) -> Any:
    """A table gives each tool the fields of all the others, as nulls."""
    if isinstance(schema, list | tuple):
        return [*map(_without_nulls, schema)]
    if not isinstance(schema, Mapping):
        return schema
    return {
        name: x if name in _MAY_BE_NULL else _without_nulls(x)
        for name, x in schema.items()
        if x is not None or name in _MAY_BE_NULL
    }
