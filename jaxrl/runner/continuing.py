"""Whether a command continues a stored run, and if not, what has changed."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from jaxrl import migrations
from jaxrl.differences import ABSENT, Difference, differences
from jaxrl.problem import TASK_PREFIX

FIXED_SECTIONS = ("algorithm", "env", "sweep")
_logger = logging.getLogger("jaxrl")


def changed_settings(stored: dict[str, Any], config: dict[str, Any]) -> Iterator[str]:
    """An option that the stored run lacks counts as the value that gives its old behaviour."""
    for section in FIXED_SECTIONS:
        complete = migrations.completed_task if section == "env" else migrations.completed
        if stored[section] == config[section]:
            continue
        for change in differences((section,), complete(stored[section]), config[section]):
            is_newer = change.old is not ABSENT and _lacks(stored, change.path)
            yield f"{change} ({_advice(change)})" if is_newer else str(change)


def _lacks(stored: Any, path: tuple[str | int, ...]) -> bool:
    for key in path:
        if isinstance(stored, dict) and key not in stored:
            return True
        stored = stored[key]
    return False


def _advice(change: Difference) -> str:
    section, *names = map(str, change.path)
    value = json.dumps(change.old, separators=(",", ":"))
    if section == "algorithm":
        remedy = f"set {'.'.join(names)}={value}"
    elif section == "env":  # After the entry that holds the options, if the task has one.
        remedy = f"set {TASK_PREFIX}{'.'.join(names[1:] or names)}={value}"
    else:
        remedy = f"give that value of {names[0]} {'.'.join(names[2:])}={value}"
    return f"the run is older than this option, so {remedy}"


def announce_moves(stored: dict[str, Any], config: dict[str, Any]) -> None:
    """Another device or version rounds differently, which changes no problem."""
    if moves := list(differences(("machine",), stored["machines"][-1], config["machines"][-1])):
        _logger.warning(
            "Results may now differ from an unbroken run's: %s", "; ".join(map(str, moves))
        )
