"""A path in the user's code counts by what is there, and not by where that is."""

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from jaxrl.core import files
from jaxrl.core.behaviour.hashing import digest

_PATH = re.compile(r"[^\n]{0,1000}(/[^\n/]{1,255}|\.[A-Za-z]\w{0,11})")
_READS = re.compile(r"open|load|loadtxt|genfromtxt|read|readlines|read_\w+|from_\w*(file|path)")
_WRITES = re.compile(r"write\w*|dump|save\w*|to_csv|flush|file|connect|commit|FileHandler|shelve")


def may_be_one(text: str) -> bool:
    """Whether it has a folder or a suffix."""
    return bool(_PATH.fullmatch(text))


def writes(words: Iterable[str]) -> bool:
    """Whether code of these words may write to the files that it names, which are then logs."""
    return any(map(_WRITES.fullmatch, words))


def only_reads(words: Iterable[str]) -> bool:
    """Whether it opens files, and writes to none."""
    return any(map(_READS.fullmatch, words)) and not writes(words)


def only_writes(words: Iterable[str]) -> bool:
    """Whether it opens files just to write to them, so that their names do not matter."""
    return writes(words) and not any(x != "open" and _READS.fullmatch(x) for x in words)


def digest_of_path(text: str, folders: Iterable[str], *, is_read: bool) -> str:
    """A relative one may be in the working directory or in any of `folders`."""
    for path in (text, *(os.path.join(folder, text) for folder in sorted(folders))):
        if is_read and os.path.isfile(path):
            status = os.stat(path)
            return _digest_of_file(os.path.abspath(path), status.st_mtime_ns, status.st_size)
    is_placed = os.path.isabs(text) and os.path.isdir(os.path.dirname(text))
    return digest(os.path.basename(text) if is_placed else text)


@functools.lru_cache(maxsize=256)
def _digest_of_file(path: str, modified: int, size: int) -> str:
    return digest(files.checksum(Path(path)), size)
