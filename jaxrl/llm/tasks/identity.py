"""What a run records of a text task's content, to know it again."""

import functools
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl.core.behaviour.hashing import Table, digest
from jaxrl.core.behaviour.reach import digest_of_value
from jaxrl.core.problem import public_data
from jaxrl.llm.tasks.environment import TextEnvironment
from jaxrl.llm.tasks.examples import WORD_GAPS, Example

# Stored checksums cover these fields, so the list is fixed. A run's fingerprint covers all others.
_CHECKSUMMED_FIELDS = (
    *("anchor", "candidate", "falsestance", "forget", "keyspan", "language", "level"),
    *("questionid", "retention", "rubric", "success:", "suffix"),
)
_WITHOUT_GAPS = str.maketrans("", "", WORD_GAPS)


def describe(environment: TextEnvironment) -> dict[str, Any]:
    """Its class and its settings, as JSON data."""
    return {"type": type(environment).__name__, **public_data(environment)}


def checksum(examples: Sequence[Example]) -> str:
    """Of what the trainers read."""
    crc = 0
    for example in examples:
        content = [example.key, example.answer, example.completion, example.pair]
        fields = sorted(example.fields.items(), key=lambda item: str(item[0]))
        content += [f"{name}={_plain(x)}" for name, x in fields if _is_checksummed(name)]
        crc = zlib.crc32(json.dumps(content).encode(), crc)
    return f"{crc:08x}"


def tables(
    train: Sequence[Example], held_out: Sequence[Example], options: Mapping[str, Any]
) -> dict[str, Table]:
    """Every column, for a run's fingerprint.

    Those that an option such as `answer_column` has displaced make a table of their own, since
    the columns of a stored table are fixed.
    """
    roles = {k.removesuffix("_column"): x for k, x in options.items() if k.endswith("_column")}
    displaced = {f"original_{role}" for role, column in roles.items() if column not in (role, None)}
    found = {}
    for side, examples in {"training data": train, "held-out data": held_out}.items():
        digests = functools.partial(_column_digests, examples)
        found[side] = Table(functools.partial(digests, lambda name: name not in displaced))
        if displaced:
            found[f"file of the {side}"] = Table(functools.partial(digests, displaced.__contains__))
    return found


def _is_checksummed(field: Any) -> bool:
    return str(field).translate(_WITHOUT_GAPS).startswith(_CHECKSUMMED_FIELDS)


def _plain(value: Any) -> Any:
    """A file's number counts by its value, and not by the spelling that it keeps."""
    return float(value) if isinstance(value, float) else value


def _column_digests(examples: Sequence[Example], counts: Callable[[Any], bool]) -> dict[str, str]:
    """By name, so that the order of the columns does not count."""
    names = {name for example in examples for name in example.fields}
    return {
        str(name): _digest([example.fields.get(name) for example in examples])
        for name in sorted(filter(counts, names), key=str)
    }


def _digest(column: list[Any]) -> str:
    try:
        return digest(json.dumps(column, sort_keys=True))
    except (TypeError, ValueError):  # From Python, a field may hold anything.
        return digest_of_value(column)
