"""Checksums of JSON data. They survive what editors do to spaces and to the ends of lines."""

import json
import zlib
from pathlib import Path
from typing import Any

from jaxrl.core import files
from jaxrl.core.errors import StorageError

CONFIG_FILE, SUMMARY_FILE = "config.json", "summary.json"

_SEAL = "checksum"
# Version 0.1.0 wrote no checksum. A file with any other entry is later, and must have one.
_UNSEALED_ENTRIES = {
    CONFIG_FILE: {
        *("algorithm", "env", "seeds", "sweep", "score_metric", "minimizes_score"),
        *("steps", "iterations", "machines", "batches", "format_version"),
    },
    SUMMARY_FILE: {"runs", "timing", "format_version"},
}
_REMEDIES = {
    CONFIG_FILE: "Undo the change, since nothing else records what these runs were.",
    SUMMARY_FILE: "Repeating the training command rebuilds it.",
}


def checksum(data: Any) -> int:
    """That of the data as they will read back from a file."""
    return zlib.crc32(json.dumps(json.loads(json.dumps(data)), sort_keys=True).encode())


def write(path: Path, document: dict[str, Any]) -> None:
    """Writes a run's `config.json` or `summary.json`."""
    files.write_document(path, {**document, _SEAL: _seal_of(document)})


def read(path: Path, *required: str) -> dict[str, Any]:
    """What `write` was given. Refuses a file that has been changed since."""
    document = files.read_document(path, *required)
    if _SEAL in document:
        is_intact = document.pop(_SEAL) == _seal_of(document)
    else:
        is_intact = document.keys() <= _UNSEALED_ENTRIES[path.name]
    if not is_intact:
        raise StorageError(f"{path} has been changed since jaxrl wrote it. {_REMEDIES[path.name]}")
    return document


def _seal_of(document: dict[str, Any]) -> int:
    # `machines` says where the runs trained, not what they are, and sharers may want to redact it.
    left_out = (_SEAL, "format_version", "machines")
    return checksum({name: value for name, value in document.items() if name not in left_out})
