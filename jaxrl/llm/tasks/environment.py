"""Tasks of several turns, in which a model reads observations and writes actions."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.core import ConfigError, checked
from jaxrl.llm.models.chat_template import Conversation, is_begun
from jaxrl.llm.tasks.examples import Example


@dataclasses.dataclass(frozen=True, kw_only=True)
class Turn:
    """What follows an action."""

    state: Any
    observation: str | Sequence[str] = ""
    """A `ChatEnvironment` may give a list, such as of results, with a message for each."""
    role: str | None = None
    """That of those messages, if it is not the `ChatEnvironment`'s usual one."""
    reward: float = 0.0
    is_over: bool = False
    is_valid: bool = True
    """Whether the completion could be read as an action."""


class TextEnvironment(abc.ABC):
    """Plain Python. Both methods are pure: the example decides the start, and states are kept."""

    max_turns: int = 12
    max_new_tokens: int = 64
    """In a completion, unless the trainer has a limit of its own."""
    history: int = 0
    """How many earlier observations, each with its completion, a prompt shows."""
    max_prompt_tokens: int | None = None
    """By default twice the longest first prompt, for each observation shown, and the actions."""
    score_range: tuple[float, float] | None = None
    """The lowest and highest return of an episode. One that fails counts at the lowest."""

    @abc.abstractmethod
    def reset(self, example: Mapping[str, Any]) -> tuple[Any, str]:
        """The first state and its observation."""

    @abc.abstractmethod
    def step(self, state: Any, reply: str) -> Turn:
        """Takes the action in a reply."""


class ChatEnvironment(TextEnvironment):
    """One whose prompts are the whole conversation so far, in the model's chat template.

    Each completion is a message of the assistant's, and each later observation one of `role`.
    """

    role: str = "user"
    """Use `tool` for the results of tools."""

    def conversation(self, prompt: str | Conversation, reply: str, turn: Turn) -> Conversation:
        """The next prompt."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
        said: Any = {"role": "assistant", "content": reply}
        if is_begun(messages):
            said = {**(begun := messages.pop()), "content": begun["content"] + reply}
        texts = [turn.observation] if isinstance(turn.observation, str) else turn.observation
        return [*messages, said, *({"role": turn.role or self.role, "content": x} for x in texts)]


def checked_environment(environment: Any) -> TextEnvironment:
    """Refuses what is none, and limits that make no sense."""
    if not isinstance(environment, TextEnvironment):
        raise ConfigError(f"environment={environment!r:.100} must be a llm.TextEnvironment.")
    checked("max_turns", environment.max_turns, int, minimum=1, maximum=1000)
    checked("max_new_tokens", environment.max_new_tokens, int, minimum=1)
    checked("history", environment.history, int, minimum=0)
    checked("max_prompt_tokens", environment.max_prompt_tokens, int | None, minimum=1)
    if isinstance(environment, ChatEnvironment):
        checked("role", environment.role, str)
        if environment.history:
            raise ConfigError("A ChatEnvironment shows the whole conversation. Leave history out.")
    return environment


def observation_of(turn: Any, environment: TextEnvironment) -> str:
    """All its text. Raises `TypeError` for what is no turn of this environment."""
    if not isinstance(turn, Turn):
        raise TypeError("not a llm.Turn")
    is_plain = isinstance(turn.observation, str)
    if not (isinstance(environment, ChatEnvironment) or (is_plain and turn.role is None)):
        raise TypeError("a role, or a list of observations, needs a llm.ChatEnvironment")
    texts: Any = [turn.observation] if is_plain else turn.observation
    if not (texts and isinstance(texts, list | tuple) and all(isinstance(x, str) for x in texts)):
        raise TypeError("its observation is not text")
    return "\n".join(texts)


def with_first_observation(example: Example, environment: TextEnvironment) -> Example:
    """The example as its first turn shows it. Its fields keep the bare instruction."""
    try:
        _, observation = environment.reset(dict(example.fields))
    except Exception as error:  # The user's code.
        raise ConfigError(
            f"In {example.origin}: the environment's reset gave {error!r}."
        ) from error
    if not isinstance(observation, str):
        raise ConfigError(f"In {example.origin}: the observation {observation!r:.60} is not text.")
    if isinstance(environment, ChatEnvironment) and not observation:
        return example
    return dataclasses.replace(
        example,
        prompt=followed_by(example.fields["prompt"], observation),
        terse_prompt=example.terse_prompt and observation,
    )


def followed_by(prompt: str | Conversation, text: str) -> str | Conversation:
    """With more text at the end, or at the end of its last message that is finished."""
    if isinstance(prompt, str):
        return f"{prompt}\n\n{text}"
    if len(prompt) > 1 and is_begun(prompt):
        return [*followed_by(prompt[:-1], text), prompt[-1]]
    return [*prompt[:-1], {**prompt[-1], "content": f"{prompt[-1]['content']}\n\n{text}"}]
