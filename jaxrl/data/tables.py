"""Rows of JSON Lines, JSON, CSV and Parquet files, each with its place, such as `line 3`."""

import decimal
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxrl.core import ConfigError, StorageError, files
from jaxrl.data.delimited import delimited_rows
from jaxrl.data.names import check_distinct

MAX_BYTES = 1_000_000_000

_SAVE_AGAIN = "In Excel, Save As CSV UTF-8. In a text editor, save it with the encoding UTF-8."

Rows = Iterator[tuple[str, Any]]


class Number(float):
    """A float whose `str` is its spelling in a file, such as `2.50`."""

    _spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number._spelling = spelling
        return number

    def __str__(self) -> str:
        return self._spelling


def read_rows(path: Path, keys: Sequence[str], quotes: bool | None = None) -> Rows:
    """Fields have the file's own names, in its order.

    A table's header is the row that has one of the `keys`, the names that the prompt may have.
    `quotes` is whether quotes enclose its cells, or are text.
    """
    kind = path.suffix.lower()
    if kind not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"):
        raise ConfigError(
            f"{path} must be a .jsonl, .json, .csv, .tsv or .parquet file. Save a spreadsheet as "
            "CSV UTF-8, and unpack an archive."
        )
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES / 1e9:g} GB.")
    if kind == ".parquet":
        return parquet_rows(path)
    text = files.read_text(path, _SAVE_AGAIN)
    if (zero := text.find("\0")) >= 0:  # English in UTF-16 is valid UTF-8.
        line = text.count("\n", 0, zero) + 1
        raise StorageError(
            f"Could not read {path}: it is not UTF-8 text, since line {line} has a zero byte, as "
            f"UTF-16 does. {_SAVE_AGAIN}"
        )
    if text.startswith("```"):  # A table would gain a row of backticks.
        raise ConfigError(f"In line 1 of {path}: this is a Markdown fence. Delete both of them.")
    if kind in (".csv", ".tsv"):
        return delimited_rows(text, path, keys, quotes)
    return _json_rows(text, path)


def _number(spelling: str) -> float:
    return number if repr(number := float(spelling)) == spelling else Number(spelling)


_DECODER = json.JSONDecoder(parse_float=_number)


def parse_json(text: str, line: int, path: Path, advice: str) -> Any:
    """The value of a text that begins in this line of a file."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"In line {line + getattr(error, 'lineno', 1) - 1} of {path}: this is not JSON "
            f"({getattr(error, 'msg', error)}). {advice}"
        ) from error


def _json_rows(text: str, path: Path) -> Rows:
    """One array, or one value on each line."""
    advice = "The file must hold one array, or one object on each line."
    parse = functools.partial(parse_json, path=path, advice=advice)
    rows: Rows
    if text.lstrip().startswith("["):
        rows = ((f"row {k}", row) for k, row in enumerate(parse(text, 1), 1))
    else:  # Files that were joined have a byte-order mark each.
        lines = enumerate((line.lstrip("\ufeff") for line in text.split("\n")), 1)
        rows = ((f"line {k}", parse(line, k)) for k, line in lines if line.strip())
    for place, row in rows:
        if isinstance(row, dict):
            check_distinct(row, place, path)
            if row and all(isinstance(column, dict) and "0" in column for column in row.values()):
                raise ConfigError(
                    f"In {place} of {path}: these are whole columns, as pandas saves them by "
                    'default. Save rows instead, with to_json(orient="records", lines=True).'
                )
        yield place, row


def parquet_rows(path: Path) -> Rows:
    """Only a few of them are in memory at a time."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ConfigError("Parquet files need PyArrow: pip install pyarrow") from error
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            check_distinct(file.schema_arrow.names, "the header", path)
            types = {field.name: field.type for field in file.schema_arrow}
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", {name: _as_json(x, types[name]) for name, x in row.items()}
    except (OSError, pyarrow.ArrowException) as error:
        raise StorageError(f"Could not read {path}: {error}") from error


def _as_json(value: Any, kind: Any) -> Any:
    """A value of an Arrow type, as the same row in a JSON file would have it."""
    if isinstance(value, dict):  # Each has the keys of all others in its column, as nulls.
        return {name: _as_json(x, kind[name].type) for name, x in value.items() if x is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # A map.
        return {name: _as_json(x, kind.item_type) for name, x in value}
    if isinstance(value, list):
        return [_as_json(x, getattr(kind, "value_type", None)) for x in value]
    if isinstance(value, float):  # In double precision, a float32's 0.1 is 0.10000000149011612.
        number = np.float32(value) if str(kind) == "float" else value
        return _number(np.format_float_positional(number, trim="0"))
    return _number(f"{value:f}") if isinstance(value, decimal.Decimal) else value
