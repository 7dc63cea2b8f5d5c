"""The cache of corpora and their tokens: folders that are whole or absent."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import tqdm

from jaxrl.core import StorageError, files

_VERSION = 3
"""Raise it whenever the same input would give other files."""
_SUMMARY = "summary.json"

Summary = dict[str, Any]


def home() -> Path:
    """It holds copies of the user's text, so no other user may look inside."""
    folder = files.cache_home() / "corpora"
    with files.writing(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def cached(kind: str, key: Any, write: Callable[[Path], Summary]) -> tuple[Path, Summary]:
    """The folder that `write` fills, and what it returns. `key` is JSON data that decides both.

    One process writes it, and any others wait.
    """
    digest = hashlib.sha256(json.dumps([_VERSION, key]).encode()).hexdigest()
    folder = home() / f"{kind}-{digest[:32]}"
    if (summary := _read(folder)) is not None:
        return folder, summary
    partial = folder.with_suffix(files.PARTIAL_SUFFIX)
    with files.writing(folder), filelock.FileLock(folder.with_suffix(".lock")):
        if (summary := _read(folder)) is not None:
            return folder, summary
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            summary = write(partial)
            for name in (sizes := _sizes(partial)):
                files.flush(partial / name)
            files.write_document(partial / _SUMMARY, {"sizes": sizes, "summary": summary})
            files.replace_folder(partial, folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder, summary


def with_progress(blocks: Iterable[bytes], title: str, total: int | None = None) -> Iterator[bytes]:
    """A terminal shows a bar, if they take more than a moment."""
    shown: dict[str, Any] = {"unit": "B", "unit_scale": True, "delay": 3, "leave": False}
    with tqdm.tqdm(desc=title, total=total, disable=None, **shown) as bar:
        for block in blocks:
            yield block
            bar.update(len(block))


def _read(folder: Path) -> Summary | None:
    """None if the folder is absent, or has lost part of a file."""
    with contextlib.suppress(StorageError, OSError):
        stored = files.read_document(folder / _SUMMARY, "sizes", "summary")
        if stored["sizes"].items() <= _sizes(folder).items():
            return dict(stored["summary"])
    return None


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir()}
