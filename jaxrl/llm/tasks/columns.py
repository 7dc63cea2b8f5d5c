"""Which column of a user's file holds what."""

import itertools
import re
from pathlib import Path
from typing import Any

from jaxrl.core import Config, ConfigError, option
from jaxrl.data.names import field_name, no_column
from jaxrl.data.tables import read_rows
from jaxrl.llm.tasks.task import MAX_EXAMPLES

OPTIONAL_ROLES = ("answer", "completion", "level")

_PROMPTS = ("prompt", "messages", "chosen")
_PRINTED_MESSAGES = re.compile(r"\[\{'(role|content)': .*\}\]", re.DOTALL)
_SHADOWED = "original_"

Rows = dict[str, dict[str, Any]]
"""By their origins, such as `line 3 of sums.csv`."""


class Columns(Config):
    """How to read a file of examples."""

    prompt_column: str = option("prompt", "The field that holds the prompt.")
    answer_column: str | None = option(None, "The field that holds the right answer. [answer]")
    completion_column: str | None = option(
        None, "The field that SFT learns. [completion, or else the answer]"
    )
    level_column: str | None = option(
        None, "The field that holds the difficulty, for a curriculum. [level]"
    )
    quotes: bool | None = option(
        None, "Whether quotes enclose the cells of a CSV or TSV file, or are text. [as it shows]"
    )

    def rows(self, name: str, optional: str = "") -> Rows:
        """A file's rows as it has them. It may lack the column that has the `optional` role."""
        path, rows, named = Path(name).expanduser(), {}, self._named()
        keys = _PROMPTS if named["prompt"] == "prompt" else [self.prompt_column]
        found = read_rows(path, keys, self.quotes)
        for place, row in itertools.islice(found, MAX_EXAMPLES + 1):
            if not isinstance(row, dict):
                raise ConfigError(
                    f"In {place} of {name}: expected named fields, such as prompt, not {row!r:.60}."
                )
            rows[f"{place} of {name}"] = row
        if not rows:
            raise ConfigError(f"{name} has no examples.")
        if len(rows) > MAX_EXAMPLES:
            raise ConfigError(f"{name} has more than the limit of {MAX_EXAMPLES:,} examples.")
        columns = dict.fromkeys(column for row in rows.values() for column in row)
        known = {*map(field_name, columns)}
        if known.isdisjoint(map(field_name, keys)):
            raise no_column(path, "prompt", self.prompt_column, columns)
        for role in OPTIONAL_ROLES:
            if role in named and role != optional and named[role] not in known:
                raise no_column(path, role, getattr(self, f"{role}_column"), columns)
        return rows

    def by_role(self, rows: Rows) -> Rows:
        """Those rows with names in lower case, and each column under its role's name too.

        A column that had that name gets the prefix `original_`.
        """
        folded = {x: field_name(x) for row in rows.values() for x in row}
        known = {*folded.values()}
        moved = {role: x for role, x in self._named().items() if x != role}
        for role in sorted(known & moved.keys()):
            spare = _SHADOWED + role
            while spare in known:
                spare = _SHADOWED + spare
            moved[spare] = role
        if "completion" in known:  # A row without one is then blank, and takes no answer for it.
            moved.setdefault("completion", "completion")
        result = {}
        for origin, given in rows.items():
            row = {folded[column]: value for column, value in given.items()}
            result[origin] = row = row | {role: row.get(x) for role, x in moved.items()}
            for role in (*_PROMPTS, "completion", "rejected"):
                if isinstance(text := row.get(role), str) and _PRINTED_MESSAGES.fullmatch(text):
                    raise ConfigError(
                        f"In {origin}: {role} has messages as Python prints them, which is not "
                        "JSON. Save conversations as JSON Lines or Parquet."
                    )
        return result

    def _named(self) -> dict[str, str]:
        given = {role: getattr(self, f"{role}_column") for role in ("prompt", *OPTIONAL_ROLES)}
        return {role: field_name(x) for role, x in given.items() if x is not None}
