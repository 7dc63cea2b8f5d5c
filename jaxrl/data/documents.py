"""Documents of files or strings, as a stream of UTF-8 in which `END` closes each.

The stream comes in blocks, and a document may span any number of them. None is blank.
"""

import codecs
import gzip
import zlib
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxrl.core import ConfigError, StorageError, files
from jaxrl.data import tables
from jaxrl.data.names import field_name, no_column

END = b"\xff"
"""No UTF-8 text has this byte."""

BLOCK_BYTES = 1 << 20
MAX_LINE_BYTES = 64_000_000
"""Of a line of JSON, or of a run of white space, since each is held in memory."""

Format = Literal["auto", "text", "jsonl", "parquet"]

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_ADVICE = (
    "If it is text, save it with the encoding UTF-8. In a folder, choose the files to read, as in "
    "'--set=pattern=*.txt'."
)
_ONE_A_LINE = "It must hold one object on each line. To read it as plain text, set format to text."


def format_of(path: Path, given: Format) -> str:
    """By its suffix, before any `.gz`, unless one is given."""
    if given != "auto":
        return given
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        raise ConfigError(
            f"{path} is a table. Save its rows as JSON Lines or Parquet, or set format to text to "
            "read all of it as plain text."
        )
    return _FORMATS.get(suffix, "text")


def read_documents(
    path: Path, kind: str, column: str, separator: str | None
) -> Generator[bytes, None, bool]:
    """A plain file is one document, or is cut at each `separator`. A row is its `column`.

    It returns whether it met the separator.
    """
    if kind == "text":
        return (yield from _plain_documents(path, separator.encode() if separator else None))
    rows = tables.parquet_rows(path) if kind == "parquet" else _json_rows(path)
    yield from _closed(_cells(rows, path, column), f" of {path}")
    return False


def string_documents(texts: Iterable[str], noun: str) -> Iterator[bytes]:
    """Each string is one. Messages call it `noun` and its number."""
    return _closed(((f"{noun} {k}", text) for k, text in enumerate(texts, 1)), "")


def check_start(path: Path, kind: str) -> None:
    """Refuses most files that are no text at once, before any other is read in full."""
    if kind != "parquet":
        next(_blocks(path), None)


def is_packed(path: Path) -> bool:
    """Whether gzip has compressed it."""
    return path.suffix.lower() == ".gz"


def blocks_of(file: Any) -> Iterator[bytes]:
    """The rest of an open file."""
    return iter(lambda: file.read(BLOCK_BYTES), b"")


def count_byte(block: bytes, byte: bytes) -> int:
    """Several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(byte)))


def _blocks(path: Path) -> Iterator[bytes]:
    """What `files.read_text` gives, as UTF-8 and a block at a time."""
    validator = codecs.getincrementaldecoder("utf-8")()
    opener: Any = gzip.open if is_packed(path) else open
    line, was_return = 1, False
    try:
        with files.reading(path), opener(path, "rb") as file:
            if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
                file.seek(0)
            for raw in blocks_of(file):
                block, was_return = raw.removeprefix(b"\n" * was_return), raw.endswith(b"\r")
                if b"\r" in block:
                    block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                validator.decode(block)
                if b"\0" in block:  # English in UTF-16 is valid UTF-8.
                    raise _not_text(path, line + block.count(b"\n", 0, block.index(0)))
                line += count_byte(block, b"\n")
                yield block
            validator.decode(b"", final=True)
    except UnicodeDecodeError as error:
        raise _not_text(path, line + error.object.count(b"\n", 0, error.start)) from error
    except (EOFError, zlib.error) as error:
        raise StorageError(f"Could not read {path}: the archive is damaged ({error}).") from error


def _not_text(path: Path, line: int) -> StorageError:
    return StorageError(
        f"Could not read {path}: line {line} is not UTF-8 text, but binary data or another "
        f"encoding, such as UTF-16. {_ADVICE}"
    )


def _plain_documents(path: Path, separator: bytes | None) -> Generator[bytes, None, bool]:
    """Each loses the empty lines at its start and the white space at its end."""
    unsure = len(separator) - 1 if separator else 0  # So many bytes may begin a separator.
    held, is_open, was_cut = b"", False, False
    for block in _blocks(path):
        *closed, rest = (held + block).split(separator) if separator else [held + block]
        was_cut = was_cut or bool(closed)
        if closed and is_open:
            yield closed.pop(0).rstrip() + END
            is_open = False
        yield b"".join(text + END for x in closed if (text := x.rstrip().lstrip(b"\n")))
        text = rest[: max(len(rest) - unsure, 0)].rstrip()
        if len(held := rest[len(text) :]) > MAX_LINE_BYTES:
            raise ConfigError(f"{path} has white space beyond the limit of {_limit()} in a row.")
        yield text if is_open else text.lstrip(b"\n")
        is_open = is_open or bool(text)
    if is_open or held.strip():
        yield (held if is_open else held.lstrip(b"\n")).rstrip() + END
    return was_cut


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    number, parts = 1, [b""]
    for block in _blocks(path):
        first, *others = block.split(b"\n")
        parts.append(first)
        if sum(map(len, parts)) > MAX_LINE_BYTES:
            raise ConfigError(
                f"Line {number} of {path} is longer than the limit of {_limit()}. {_ONE_A_LINE}"
            )
        if others:
            yield from enumerate([b"".join(parts), *others[:-1]], number)
            number, parts = number + len(others), others[-1:]
    yield number, b"".join(parts)


def _json_rows(path: Path) -> tables.Rows:
    for number, line in _lines(path):
        if (text := line.decode().lstrip("\ufeff")).strip():  # Joined files have a mark each.
            yield f"line {number}", tables.parse_json(text, number, path, _ONE_A_LINE)


def _cells(rows: tables.Rows, path: Path, column: str) -> tables.Rows:
    for place, row in rows:
        if not isinstance(row, dict):
            raise ConfigError(f"In {place} of {path}: this is no JSON object. {_ONE_A_LINE}")
        names = (name for name in row if field_name(name) == field_name(column))
        if (name := column if column in row else next(names, None)) is None:
            raise ConfigError(f"In {place}: {no_column(path, 'text', column, row)}")
        yield place, row[name]


def _closed(texts: tables.Rows, source: str) -> Iterator[bytes]:
    for place, text in texts:
        if not isinstance(text, str):
            raise ConfigError(f"In {place}{source}: the text is {text!r:.60}, and not a string.")
        try:
            encoded = text.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(
                f"In {place}{source}: character {error.start + 1} of the text is not Unicode."
            ) from error
        if encoded.strip():
            yield encoded + END


def _limit() -> str:
    return files.format_bytes(MAX_LINE_BYTES)
