"""The files of a user's folder, in the same order on every system."""

import fnmatch
import logging
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from jaxrl.core import ConfigError, files

_logger = logging.getLogger("jaxrl")


def list_files(path: Path, pattern: str = "*", follow_links: bool = False) -> list[Path]:
    """A file itself, or those at any depth of a folder whose paths within it match `pattern`.

    Hidden ones are left out, with a warning. A link that leads out of the folder is refused unless
    `follow_links` is set, since a stranger's folder could name any private file in that way.
    """
    hidden: list[Path] = []
    visited: set[Path] = set()

    def walk(folder: Path) -> Iterator[Path]:
        visited.add(folder.resolve())
        # macOS may store an accent apart from its letter.
        for entry in sorted(folder.iterdir(), key=lambda x: unicodedata.normalize("NFC", x.name)):
            is_folder = entry.is_dir()
            if not (is_folder or fnmatch.fnmatchcase(entry.relative_to(path).as_posix(), pattern)):
                continue
            if entry.name.startswith("."):
                hidden.append(entry)
                continue
            if entry.is_symlink():
                _check_link(entry, path, follow_links)
            if not is_folder:
                yield entry
            elif entry.resolve() not in visited:
                yield from walk(entry)

    with files.reading(path):
        found = list(walk(path)) if path.is_dir() else [path]
        for file in (x for x in found if not x.is_file()):
            file.stat()
            raise ConfigError(f"{file} is a pipe or a device. Save its text in a file first.")
    if hidden:
        _logger.warning("%d hidden files or folders are left out: %s.", len(hidden), _some(hidden))
    if not found:
        which = "" if pattern == "*" else f" that matches {pattern}"
        raise ConfigError(f"The folder {path} is empty: it has no file{which}.")
    return found


def _check_link(link: Path, folder: Path, may_leave: bool) -> None:
    link.stat()  # A broken one raises.
    if not (may_leave or link.resolve().is_relative_to(folder.resolve())):
        raise ConfigError(
            f"{link} is a link out of the folder, to {link.resolve()}. To read what links lead to, "
            "set follow_links to true."
        )


def _some(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (" and others" if paths[3:] else "")
