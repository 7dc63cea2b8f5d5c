"""The errors that jaxrl raises on purpose. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class JaxrlError(Exception):
    """Something the user can put right; the message says what."""


class ConfigError(JaxrlError, ValueError):
    """A name, option or task that cannot work."""


class NoPictureError(ConfigError):
    """A task that cannot be drawn. An adapter may find that out only by trying."""


class StorageError(JaxrlError):
    """A run directory or file that cannot be read or written."""


class DivergedError(JaxrlError):
    """Every run of a sweep diverged."""


class NoSignalError(JaxrlError):
    """Every run of a sweep that did not diverge was stopped, having nothing to learn from."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    """An error for a misspelt name, with the nearest matches or else all the choices."""
    by_lower_case = {choice.lower(): choice for choice in known}
    typed = str(name).lower()
    close = difflib.get_close_matches(typed, by_lower_case, n=3) or [
        choice for choice in by_lower_case if typed and typed in choice
    ]
    if close:
        hint = f"Did you mean {' or '.join(by_lower_case[choice] for choice in close)}?"
    else:
        hint = f"Choices: {', '.join(by_lower_case.values()) or 'none'}."
    return ConfigError(f"Unknown {kind} {name!r}. {hint}")


def discrete_actions(method: str, task: str) -> ConfigError:
    """The error of a method that cannot choose among a task's actions."""
    return ConfigError(
        f"{method} needs continuous actions, and those of {task} are discrete. PPO takes both."
    )


def no_picture(task: str) -> NoPictureError:
    """The error of a task that cannot be rendered."""
    return NoPictureError(f"{task} has no picture. An Environment needs render(state, size).")
