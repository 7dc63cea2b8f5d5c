"""Writes that survive a crash or a full disk, and reads that explain what is wrong."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.errors import StorageError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"

PathLike = str | os.PathLike[str]


def cache_home() -> Path:
    """Where jaxrl keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxrl"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a `StorageError`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Could not write {path}: {error.strerror or error}. What was saved before is intact; "
            "put that right and repeat the command."
        ) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file, so that readers and crashes see all of the old or all of the new."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_document(path: Path, document: dict[str, Any]) -> None:
    """Writes a JSON object, stamped with the format version."""
    text = json.dumps({"format_version": FORMAT_VERSION, **document}, indent=1, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read_text(path: Path) -> str:
    """The text of a file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise StorageError(f"Could not read {path}: {reason}.") from error


def checksum(path: Path) -> int | None:
    """The CRC-32 of a file, or None if there is no such file."""
    crc = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                crc = zlib.crc32(block, crc)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror}.") from error
    return crc


def parse_document(text: str, source: Path, *required: str) -> dict[str, Any]:
    """Parses a JSON object of ours, refusing other files and later formats."""
    try:
        document = json.loads(text)
    except ValueError as error:
        raise StorageError(f"{source} is not valid JSON: {error}.") from error
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise StorageError(f"{source} was not written by jaxrl: it has no format_version.")
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{source} has format {version}, and this jaxrl reads up to {FORMAT_VERSION}. "
            "Upgrade jaxrl."
        )
    if missing := [name for name in required if name not in document]:
        raise StorageError(f"{source} is damaged: it lacks {', '.join(missing)}.")
    return dict(document)


def read_document(path: Path, *required: str) -> dict[str, Any]:
    """Reads what `write_document` wrote."""
    return parse_document(read_text(path), path, *required)
