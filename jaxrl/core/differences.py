"""Where two JSON documents differ."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Difference:
    """One entry, either of whose values may be `ABSENT`."""

    path: tuple[str | int, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        absent = "absent" if None in (self.old, self.new) else "null"
        old, new = (absent if x is ABSENT else json.dumps(x) for x in (self.old, self.new))
        return f"{'.'.join(map(str, self.path))}: {old} -> {new}"


def differences(path: tuple[str | int, ...], old: Any, new: Any) -> Iterator[Difference]:
    """Each is named by `path` and the keys below it."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences((*path, key), old.get(key, ABSENT), new.get(key, ABSENT))
    elif _is_list_of_configs(old) and _is_list_of_configs(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences((*path, index), *pair)
    elif old != new:
        yield Difference(path, old, new)


def _is_list_of_configs(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)
