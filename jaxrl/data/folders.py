"""The files of a user's folder, in the same order on every system."""

import collections
import fnmatch
import logging
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from jaxrl.core import ConfigError, files

_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")
_logger = logging.getLogger("jaxrl")


def list_files(path: Path, pattern: str = "*", follow_links: bool = False) -> list[Path]:
    """A file itself, or those at any depth of a folder whose paths within it match `pattern`.

    Run directories are left out, and with a warning so are hidden files. A link to a hidden file
    or out of the folder is refused unless `follow_links` is set, as it could name a private file.
    """
    hidden: list[Path] = []
    visited: set[Path] = set()

    def walk(folder: Path) -> Iterator[Path]:
        visited.add(folder.resolve())
        # macOS may store an accent apart from its letter.
        for entry in sorted(folder.iterdir(), key=lambda x: unicodedata.normalize("NFC", x.name)):
            is_folder = entry.is_dir()
            if not (is_folder or _matches(entry.relative_to(path), pattern)):
                continue
            if entry.name.startswith("."):
                hidden.append(entry)
                continue
            if entry.is_symlink():
                _check_link(entry, path, follow_links)
            if not is_folder:
                yield entry
            elif entry.resolve() not in visited and not _is_a_run(entry):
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


def check_alike(folder: Path, paths: list[Path]) -> None:
    """Refuses what is probably more than a corpus: several kinds of file, or several splits."""
    names = {path: path.relative_to(folder).as_posix().lower() for path in paths}
    kinds = collections.Counter(Path(x.removesuffix(".gz")).suffix for x in names.values())
    advice = "Choose those to read, as in '--set=pattern={}', or read all with '--set=pattern=**'."
    if len(kinds) > 1:
        counts = ", ".join(f"{n} {kind or 'without a suffix'}" for kind, n in kinds.most_common(8))
        usual = advice.format("*" + (kinds.most_common(1)[0][0] or ".txt"))
        raise ConfigError(f"The folder {folder} has files of several kinds: {counts}. {usual}")
    held_out = [path for path, name in names.items() if _HELD_OUT.search(name)]
    if held_out and any(_TRAINING.search(x) and not _HELD_OUT.search(x) for x in names.values()):
        raise ConfigError(
            f"The folder {folder} has held-out files beside its training files: "
            f"{_some(held_out)}. {advice.format('*train*')}"
        )


def _matches(path: Path, pattern: str) -> bool:
    """In either case. `*` spans folders, and `**/` may stand for none."""
    forms = pattern, pattern.replace("**/", "")
    return any(fnmatch.fnmatchcase(path.as_posix().lower(), form.lower()) for form in forms)


def _is_a_run(folder: Path) -> bool:
    """A run within its own corpus would otherwise change it."""
    return (folder / "config.json").is_file() and (folder / "metrics.jsonl").is_file()


def _check_link(link: Path, folder: Path, may_leave: bool) -> None:
    link.stat()  # A broken one raises.
    target, inside = link.resolve(), folder.resolve()
    if may_leave:
        return
    is_out = not target.is_relative_to(inside)
    if is_out or any(part.startswith(".") for part in target.relative_to(inside).parts):
        which = "out of the folder" if is_out else "that shows a hidden file"
        raise ConfigError(
            f"{link} is a link {which}, to {target}. To read what links lead to, "
            "set follow_links to true."
        )


def _some(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (" and others" if paths[3:] else "")
