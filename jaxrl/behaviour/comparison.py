"""What differs between two fingerprints, in words.

A trace shows exactly what JAX code computes, but changes with the versions of the libraries. The
user's Python outlasts those, but also changes with edits that have no effect. So a traced task is
the same if its trace is, and its Python decides only where the traces cannot be compared.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from jaxrl import migrations
from jaxrl.behaviour.fingerprints import Fingerprint, split, without_addresses
from jaxrl.behaviour.reach import SHOWN
from jaxrl.differences import differences

SECTION = "behaviour"


def changes(
    first: Mapping[str, Any], second: Mapping[str, Any], only: Literal["task"] | None = None
) -> list[str]:
    """What is known to differ between two runs, given their configs. An old run records nothing.

    Of a sweep over a task's options, it compares the values that both runs have.
    """
    old, new = first.get(SECTION), second.get(SECTION)
    if not (old and new):
        return []
    is_single = len(old["tasks"]) == len(new["tasks"]) == 1
    pairs = [
        (a, b) for a in old["tasks"] for b in new["tasks"] if is_single or a["task"] == b["task"]
    ]
    found = [change for pair in pairs for change in task_changes(*pair)]
    if only is None:
        found += _python_changes(old["algorithm"], new["algorithm"])
    return list(dict.fromkeys(found))


def task_changes(old: Fingerprint, new: Fingerprint) -> list[str]:
    """Between two fingerprints of a task."""
    found = [*_wrapped_changes(old, new), *_table_changes(old, new)]
    python = list(_python_changes(old, new))
    if not (old.get("traces") and new.get("traces")):
        return found + python
    if old["traces"] == new["traces"]:
        return found + python if old.get("calls_python") else found
    if old["tracer"] != new["tracer"]:
        return found + python
    names = ", ".join(_unequal(old["traces"], new["traces"]))
    return [*found, *python, f"the task computes something else for: {names}"]


def _python_changes(old: Fingerprint, new: Fingerprint) -> Iterator[str]:
    """A value that only one has need not be compared: the code that refers to it has changed."""
    grain = 0 if old.get("python") == new.get("python") else 1
    was, now = ({k: x.split()[grain] for k, x in one.get("code", {}).items()} for one in (old, new))
    names = _unequal(was, now)
    for name in [x for x in names if x in was and x in now] or names:
        yield f"the code of {name} has changed"
    for name, value in old.get("values", {}).items():
        if (current := new.get("values", {}).get(name, value)) != value:
            is_shown = value.startswith(SHOWN) and current.startswith(SHOWN)
            yield f"{name}: {value[1:]} -> {current[1:]}" if is_shown else f"{name} has changed"


def _table_changes(old: Fingerprint, new: Fingerprint) -> Iterator[str]:
    for name, table in old.get("tables", {}).items():
        other = new.get("tables", {}).get(name, table)
        columns = _unequal(split(table["digests"]), split(other["digests"]))
        if columns and other["tool"] == table["tool"]:
            yield f"the {name} has changed in: {', '.join(columns)}"


def _wrapped_changes(old: Fingerprint, new: Fingerprint) -> Iterator[str]:
    for name in old.get("wraps", {}).keys() & new.get("wraps", {}).keys():
        pair = (without_addresses(migrations.completed_task(x["wraps"][name])) for x in (old, new))
        yield from map(str, differences((name,), *pair))


def _unequal(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]
