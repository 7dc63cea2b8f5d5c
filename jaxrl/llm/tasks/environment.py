"""Tasks of several turns, in which a model reads observations and writes actions."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl.core import ConfigError, checked
from jaxrl.llm.models.chat_template import Conversation
from jaxrl.llm.tasks.examples import Example


@dataclasses.dataclass(frozen=True, kw_only=True)
class Turn:
    """What follows an action."""

    state: Any
    observation: str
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


def checked_environment(environment: Any) -> TextEnvironment:
    """Refuses what is none, and limits that make no sense."""
    if not isinstance(environment, TextEnvironment):
        raise ConfigError(f"environment={environment!r:.100} must be a llm.TextEnvironment.")
    checked("max_turns", environment.max_turns, int, minimum=1, maximum=1000)
    checked("max_new_tokens", environment.max_new_tokens, int, minimum=1)
    checked("history", environment.history, int, minimum=0)
    checked("max_prompt_tokens", environment.max_prompt_tokens, int | None, minimum=1)
    return environment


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
    return dataclasses.replace(
        example,
        prompt=followed_by(example.fields["prompt"], observation),
        terse_prompt=example.terse_prompt and observation,
    )


def followed_by(prompt: str | Conversation, text: str) -> str | Conversation:
    """With more text at the end, or at the end of its last message."""
    if isinstance(prompt, str):
        return f"{prompt}\n\n{text}"
    return [*prompt[:-1], {**prompt[-1], "content": f"{prompt[-1]['content']}\n\n{text}"}]
