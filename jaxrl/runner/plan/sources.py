"""The outside files that a sweep's options name, such as checkpoints. Their content is what counts.

A source is JSON data: the dotted `option` that names it, that `name`, and the checksums of its
`files`. One on the hub also has the `revision` that was asked for, and the `commit` that it meant.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxrl.storage import migrations


def describe(algorithms: Iterable[Any]) -> list[dict[str, Any]]:
    """Those of a sweep's configurations, each once."""
    distinct = {id(algorithm): algorithm for algorithm in algorithms}.values()
    found = (source for algorithm in distinct for source in algorithm.sources())
    return list({repr(source): source for source in found}.values())


def changes(stored: dict[str, Any], config: dict[str, Any]) -> Iterator[str]:
    """Which files are not those that a stored run used."""
    for old, new in _pairs(stored, config):
        was, now = old["files"], new["files"]
        if changed := sorted(name for name in was | now if was.get(name) != now.get(name)):
            yield f"{new['option']}: {new['name']} has another {', '.join(changed)}"


def moves(stored: dict[str, Any], config: dict[str, Any]) -> set[tuple[str, ...]]:
    """The paths of the options that may differ, since they lead to the same content."""
    options = [new["option"] for old, new in _pairs(stored, config) if old["files"] == new["files"]]
    for new in () if "sources" in stored else config.get("sources", ()):
        if migrations.has_same_weights(stored["algorithm"], config["algorithm"], new["option"]):
            options.append(new["option"])
    paths = [("algorithm", *option.split(".")) for option in options]
    return {*paths, *((*path[:-1], "revision") for path in paths)}


def _pairs(stored: dict[str, Any], config: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    pairs = zip(stored.get("sources", ()), config.get("sources", ()), strict=False)
    return (pair for pair in pairs if pair[0]["option"] == pair[1]["option"])
