"""Where the documents of a corpus come from."""

import contextlib
import dataclasses
import hashlib
import logging
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxrl.core import Config, ConfigError, files, option
from jaxrl.data import documents
from jaxrl.data.folders import check_alike, list_files
from jaxrl.llm.pretraining import store

_LINE_END = re.compile(r"\\r\\n|\r\n|\\[nr]|\r")
_logger = logging.getLogger("jaxrl")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Documents:
    """A stream of them, which is read only if the cache has nothing under its `key`."""

    name: str
    key: Any
    blocks: Callable[[], Iterable[bytes]]


class CorpusReader(Config):
    """How files become documents."""

    format: documents.Format = option("auto", "text, jsonl or parquet. [by each file's suffix]")
    text_column: str = option("text", "The field that holds a row's text, in JSONL or Parquet.")
    separator: str | None = option(
        None, "What parts the documents of a plain file, where \\n is a line end. [none]"
    )
    pattern: str = option("*", "Which files of a folder to read: *.txt, or ** for all of any kind.")
    follow_links: bool = option(
        False, "Whether to read links that lead out of a folder, or to a hidden file."
    )

    def validate(self) -> None:
        if self.separator == "":
            raise ConfigError("separator is empty. Write a line end as \\n, in quotes.")
        if self.separator and re.fullmatch("[nr]+", self.separator):
            raise ConfigError(
                f"separator={self.separator} would cut words, and a shell has probably taken its "
                "backslashes. Put the flag in quotes, as in '--set=separator=\\n\\n'."
            )

    def documents(self, name: str, needs_separator: bool = False) -> Documents:
        """Those of a file or a folder. This reads every byte once, to know it in the cache."""
        paths = list_files(Path(name).expanduser(), self.pattern, self.follow_links)
        if self.pattern == "*":
            check_alike(Path(name).expanduser(), paths)
        kinds = [documents.format_of(path, self.format) for path in paths]
        separator = self.separator and _LINE_END.sub("\n", self.separator)
        if separator and "text" not in kinds:
            _logger.warning("separator is for plain text, so each row of %s stays whole.", name)
        content, stamps = hashlib.sha256(), [_stamp(path) for path in paths]
        for path, kind in zip(paths, kinds, strict=True):
            documents.check_start(path, kind)
        for path, kind in zip(paths, kinds, strict=True):
            content.update(f"{kind} {documents.is_packed(path)} {_digest(path)}".encode())

        def blocks() -> Iterator[bytes]:
            was_cut = False
            for path, kind, stamp in zip(paths, kinds, stamps, strict=True):
                own = documents.read_documents(path, kind, self.text_column, separator)
                was_cut = (yield from own) or was_cut
                if _stamp(path) != stamp:
                    raise ConfigError(f"{path} changed while it was read. Repeat the command.")
            if needs_separator and separator and "text" in kinds and not was_cut:
                raise ConfigError(f"separator={separator!r} occurs nowhere in {name}.")

        key = content.hexdigest(), self.text_column, separator
        return Documents(name=name, key=key, blocks=blocks)


@contextlib.contextmanager
def from_strings(texts: Iterable[str], name: str, noun: str) -> Iterator[Documents]:
    """They wait in a file, since a generator can be read only once."""
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise ConfigError(
            f"{name} needs a list of strings, and not {texts!r:.60}. Put a single text in "
            'brackets. For files, use envs.make("Corpus", path=...).'
        )
    with tempfile.TemporaryFile(dir=store.home()) as file:
        with files.writing(store.home()):
            file.writelines(documents.string_documents(texts, noun))
            file.seek(0)
        key = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        yield Documents(name=name, key=key, blocks=lambda: documents.blocks_of(file))


def _digest(path: Path) -> str:
    with files.reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> tuple[int, ...]:
    with files.reading(path):
        found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns
