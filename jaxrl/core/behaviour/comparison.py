"""What differs between two fingerprints, in words.

A trace shows exactly what JAX code computes, but changes with the versions of the libraries. The
user's Python outlasts those, but also changes with edits that have no effect. So a traced task is
the same if its trace is, and its Python decides only where the traces cannot be compared.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from jaxrl.core.behaviour.fingerprints import Fingerprint, split, without_addresses
from jaxrl.core.behaviour.reach import SHOWN
from jaxrl.core.differences import differences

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
    pairs = _pairs(old["tasks"], new["tasks"])
    found = [change for pair in pairs for change in task_changes(*pair)]
    if only is None:
        found += _python_changes(old["algorithm"], new["algorithm"])
    return list(dict.fromkeys(found))


def _pairs(old: list[Fingerprint], new: list[Fingerprint]) -> Iterator[tuple[Any, Any]]:
    """By their swept options, or by their settings if one run sweeps what the other sets."""
    counts = [collections.Counter(task["task"] for task in side) for side in (old, new)]
    for first, second in itertools.product(old, new):
        swept, other = first.get("swept", {}), second.get("swept", {})
        is_unique = all(count[first["task"]] == 1 for count in counts)
        is_alike = swept.keys() != other.keys() and first["task"] == second["task"] and is_unique
        if swept == other or is_alike:
            yield first, second


def task_changes(old: Fingerprint, new: Fingerprint) -> list[str]:
    """Between two fingerprints of a task."""
    found = [*_wrapped_changes(old, new), *_table_changes(old, new)]
    python = list(_python_changes(old, new))
    if not (old.get("traces") and new.get("traces")):
        return found + python
    differing = _unequal(old["traces"], new["traces"])
    if not all("metrics" in x["traces"] for x in (old, new)):  # Logging them changes no result.
        differing = [name for name in differing if name != "metrics"]
    if not differing:
        return found + python if old.get("hides_work") else found
    if old["tracer"] != new["tracer"]:
        return found + python
    names = ", ".join(differing)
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
    for name, value in old.get("foreign", {}).items():
        version, current = value.split()[0], new.get("foreign", {}).get(name, value)
        if current != value and current.split()[0] == version:
            yield f"{name} has changed"


def _table_changes(old: Fingerprint, new: Fingerprint) -> Iterator[str]:
    for name, table in old.get("tables", {}).items():
        other = new.get("tables", {}).get(name, table)
        columns = _unequal(split(table["digests"]), split(other["digests"]))
        if columns and other["tool"] == table["tool"]:
            yield f"the {name} has changed in: {', '.join(columns)}"


def _wrapped_changes(old: Fingerprint, new: Fingerprint) -> Iterator[str]:
    for name in old.get("wraps", {}).keys() & new.get("wraps", {}).keys():
        pair = (without_addresses(x["wraps"][name]) for x in (old, new))
        yield from map(str, differences((name,), *pair))


def _unequal(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]
