"""Checksums of JSON data. They survive what editors do to spaces and to the ends of lines."""

import json
import zlib
from pathlib import Path
from typing import Any

from jaxrl.core import StorageError, files
from jaxrl.storage import migrations
from jaxrl.storage.paths import CONFIG_FILE, SUMMARY_FILE

_ENTRY = "checksum"
_REMEDIES = {
    CONFIG_FILE: "Undo the change, since nothing else records what these runs were.",
    SUMMARY_FILE: "Repeating the training command rebuilds it.",
}


def of_json(data: Any) -> int:
    """That of the data as they will read back from a file."""
    return zlib.crc32(json.dumps(json.loads(json.dumps(data)), sort_keys=True).encode())


def write(path: Path, document: dict[str, Any]) -> None:
    """Writes a run's `config.json` or `summary.json`."""
    files.write_document(path, {**document, _ENTRY: _of_document(document)})


def read(path: Path, *required: str) -> dict[str, Any]:
    """What `write` was given. Refuses a file that has been changed since."""
    document = files.read_document(path, *required)
    if _ENTRY in document:
        is_intact = document.pop(_ENTRY) == _of_document(document)
    else:
        is_intact = migrations.predates_checksums(path.name, document)
    if not is_intact:
        raise StorageError(f"{path} has been changed since jaxrl wrote it. {_REMEDIES[path.name]}")
    return document


def _of_document(document: dict[str, Any]) -> int:
    # `machines` says where the runs trained, not what they are, and sharers may want to redact it.
    left_out = (_ENTRY, "format_version", "machines")
    return of_json({name: value for name, value in document.items() if name not in left_out})
