"""The names of a file's columns, which ignore case and the spaces around them."""

import collections
import difflib
from collections.abc import Iterable
from pathlib import Path

from jaxrl.core import ConfigError

USUAL_PROMPTS = ("question", "problem", "instruction", "query", "input", "text", "sentence")


def field_name(name: str) -> str:
    """As examples have it."""
    return name.strip().casefold()


def check_distinct(names: Iterable[str], place: str, path: Path) -> None:
    """Refuses two columns of one name."""
    for name, count in collections.Counter(map(field_name, names)).items():
        if name and count > 1:
            raise ConfigError(f"In {place} of {path}: {name!r} appears {count} times.")


def no_column(path: Path, role: str, name: str, columns: Iterable[str]) -> ConfigError:
    """The error of an option, such as `answer_column`, that names none of a file's columns."""
    spellings = {field_name(column): column.strip() for column in columns if column.strip()}
    near = [spellings[x] for x in difflib.get_close_matches(field_name(name), spellings)]
    usual = [spellings[x] for x in USUAL_PROMPTS if role == "prompt" and x in spellings]
    likely = [*near, *usual, "NAME"][0]
    flag = f"--set={role}_column={likely}"
    return ConfigError(
        f"{path} has no column {name!r}. "
        + (f"Did you mean {' or '.join(near)}? " if near else "")
        + f"Its columns are: {', '.join(spellings.values()) or 'none':.300}. Name the one that "
        f"holds the {role}, as in {flag if likely.isidentifier() else repr(flag)}, or "
        f"{role}_column={likely!r} in Python."
    )
