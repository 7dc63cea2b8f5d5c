"""Rows of JSON Lines, JSON, CSV and Parquet files, each with its place, such as `line 3`."""

import collections
import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxrl.core import ConfigError, StorageError, files

MAX_BYTES = 1_000_000_000

_DELIMITERS = ",;\t|"
_LINES_ABOVE_A_HEADER = 20

Rows = Iterator[tuple[str, Any]]


def read_rows(path: Path, prompt_column: str) -> Rows:
    """The names of fields come in lower case. A table's header is the row that names the prompt."""
    kind = path.suffix.lower()
    if kind not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"):
        raise ConfigError(f"{path} must be a .jsonl, .json, .csv, .tsv or .parquet file.")
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES / 1e9:g} GB.")
    if kind == ".parquet":
        return _parquet_rows(path)
    if (text := files.read_text(path)).startswith("```"):  # A table would gain a row of backticks.
        raise ConfigError(f"In line 1 of {path}: this is a Markdown fence. Delete both of them.")
    if kind in (".csv", ".tsv"):
        return _table_rows(text, path, prompt_column)
    return _json_rows(text, path)


def field_name(name: str) -> str:
    """As rows have it."""
    return name.strip().casefold()


def _json_rows(text: str, path: Path) -> Rows:
    """One array, or one value on each line."""

    def parse(text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ConfigError(
                f"In line {line + getattr(error, 'lineno', 1) - 1} of {path}: this is not JSON "
                f"({getattr(error, 'msg', error)}). The file must hold one array, or one object "
                "on each line."
            ) from error

    rows: Rows
    if text.lstrip().startswith("["):
        rows = ((f"row {k}", row) for k, row in enumerate(parse(text, 1), 1))
    else:  # Files that were joined have a byte-order mark each.
        lines = enumerate((line.lstrip("\ufeff") for line in text.split("\n")), 1)
        rows = ((f"line {k}", parse(line, k)) for k, line in lines if line.strip())
    for place, row in rows:
        if isinstance(row, dict):
            row = dict(zip(_names(row, place, path), row.values(), strict=True))
        yield place, row


def _parquet_rows(path: Path) -> Rows:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise ConfigError("Parquet files need PyArrow: pip install pyarrow") from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = _names(file.schema_arrow.names, "the header", path)
            rows = (row for batch in file.iter_batches() for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", dict(zip(names, row.values(), strict=True))
    except (OSError, pyarrow.ArrowException) as error:
        raise StorageError(f"Could not read {path}: {error}") from error


def _table_rows(text: str, path: Path, prompt_column: str) -> Rows:
    header_line, delimiter, is_spaced = _find_header(text, path, prompt_column)
    lines = itertools.islice(io.StringIO(text), header_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line, limit = header_line, csv.field_size_limit(MAX_BYTES)
    try:
        names = _names(next(reader), f"line {line}", path)
        line = header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ConfigError(
                    f"In line {line} of {path}: there are {len(cells)} cells for {len(names)} "
                    f"columns. Put quotes around text that has a {delimiter!r} in it."
                )
            if any(cell.strip() for cell in cells):
                pairs = itertools.zip_longest(names, cells, fillvalue="")
                yield f"line {line}", {name: cell for name, cell in pairs if name}
            line = header_line + reader.line_num
    except csv.Error as error:
        raise ConfigError(f"In line {line} of {path}: a quote is amiss ({error}).") from error
    finally:
        csv.field_size_limit(limit)


def _find_header(text: str, path: Path, prompt_column: str) -> tuple[int, str, bool]:
    """Its line, its separator, and whether a space follows that and so is no part of a cell."""
    top = list(itertools.islice(io.StringIO(text), _LINES_ABOVE_A_HEADER))
    for (index, line), delimiter in itertools.product(enumerate(top), _DELIMITERS):
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        if prompt_column in map(field_name, cells):
            # In a single column, no character separates anything.
            return index + 1, delimiter if cells[1:] else "\x1f", f"{delimiter} " in line
    first = next((line.strip() for line in top if line.strip()), "")
    raise ConfigError(
        f"{path} has no column {prompt_column!r}; it starts with {first!r:.100}. "
        "Add a header, or set prompt_column."
    )


def _names(given: Iterable[str], place: str, path: Path) -> list[str]:
    names = [field_name(name) for name in given]
    for name, count in collections.Counter(names).items():
        if name and count > 1:
            raise ConfigError(f"In {place} of {path}: {name!r} appears {count} times.")
    return names
