"""What a run's fingerprint needs of a text task: its Python, and every column of its rows."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from jaxrl.core.behaviour.hashing import Table, digest
from jaxrl.core.behaviour.reach import digest_of_value
from jaxrl.llm.tasks.examples import Example

_FUNCTIONS = ("reward", "lenient_reward", "detector", "environment")


def parts(task: Any) -> dict[str, Any]:
    """A task that jaxrl generates is defined by its options, so only a user's rows count."""
    found = {name: getattr(task, name) for name in _FUNCTIONS if getattr(task, name)}
    if task.options is None or "path" in task.options:
        sides = {"training data": task.train, "held-out data": task.held_out}
        found |= {name: Table(functools.partial(column_digests, x)) for name, x in sides.items()}
    return found


def column_digests(examples: Sequence[Example]) -> dict[str, str]:
    """By name, so that the order of the columns does not count."""
    names = {name for example in examples for name in example.fields}
    return {
        str(name): _digest([example.fields.get(name) for example in examples])
        for name in sorted(names, key=str)
    }


def _digest(column: list[Any]) -> str:
    try:
        return digest(json.dumps(column, sort_keys=True))
    except (TypeError, ValueError):  # From Python, a field may hold anything.
        return digest_of_value(column)
