"""Writes that survive a crash or a full disk, and reads that explain what is wrong."""

import contextlib
import ctypes
import errno
import json
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.core.errors import StorageError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"

DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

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


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """The same for a failure to read `path`, or a file within it."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise StorageError(f"Could not read {error.filename or path}: {reason}.") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file, so that readers and crashes see all of the old or all of the new."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        if path.is_char_device() or path.is_fifo():  # Such as /dev/null, which must stay one.
            path.write_bytes(content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Fails now, if writing `path` after long work would."""
    with writing(path):
        if path.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if path.is_file() or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=path.parent, buffering=0) as file:
                file.write(b"\n")


def append(path: Path, content: bytes) -> None:
    """Adds to a file, all of `content` or none."""
    with writing(path):
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(path, size)
            raise


def replace_folder(new: Path, path: Path) -> None:
    """Gives a folder the name `path`, and only then deletes the one that had it."""
    old = path.with_name(f"{path.name}.old")
    with writing(path):
        if not path.exists():
            new.rename(path)
        elif not _exchange(new, path):
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
            try:
                new.rename(path)
            except BaseException:
                old.rename(path)
                raise
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two names in one step, if the system and the disk can. Python has no call for it."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


def flush(path: Path) -> None:
    """Waits until a file is on the disk, which is when a network disk reports that it is full."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_document(path: Path, document: dict[str, Any]) -> None:
    """Writes a JSON object, stamped with the format version."""
    text = json.dumps({"format_version": FORMAT_VERSION, **document}, indent=1, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


def read_text(path: Path, advice: str = "Save it again with the encoding UTF-8.") -> str:
    """The text of a file. The advice is for one in another encoding."""
    try:
        with reading(path):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StorageError(
            f"Could not read {path}: it is not UTF-8 text, in line {line}. {advice}"
        ) from error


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


def format_bytes(size: int) -> str:
    """A size in decimal units."""
    power = min(max(len(str(size)) - 1, 0) // 3, 4)
    return f"{size / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
