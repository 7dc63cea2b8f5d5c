"""Rows of JSON Lines, JSON and CSV files, each with the line that it starts on."""

import collections
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxrl.core import files
from jaxrl.core.errors import ConfigError

MAX_BYTES = 1_000_000_000

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_MARKDOWN_FENCE = re.compile(r"```\w*(?=\n)")
_DELIMITERS = ",;\t|"
_LINES_ABOVE_A_HEADER = 20

Rows = Iterator[tuple[int, Any]]


def read_rows(path: Path, prompt_column: str) -> Rows:
    """The names of fields come in lower case. A table's header is the row that names the prompt."""
    kind = path.suffix.lower()
    if kind not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
        raise ConfigError(f"{path} must be a .jsonl, .json, .csv or .tsv file.")
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES / 1e9:g} GB.")
    text = files.read_text(path)
    if fence := _MARKDOWN_FENCE.match(text):  # Copied from a chat or a page.
        text = text[fence.end() :].rstrip().removesuffix("```")
    if kind in (".csv", ".tsv"):
        return _table_rows(text, path, prompt_column)
    return _json_rows(text, path)


def field_name(name: str) -> str:
    """As rows have it."""
    return name.strip().casefold()


def _json_rows(text: str, path: Path) -> Rows:
    """Objects one after another, in an array or not, however they are spread over lines."""
    body, decoder = text.rstrip(), json.JSONDecoder()
    place, end = _skip(body, 0), len(body)
    if body.startswith("[", place):
        if not body.endswith("]"):
            raise ConfigError(f"The array in {path} does not end with ]. Is the file cut short?")
        place, end = place + 1, end - 1
    line, counted = 1, 0
    while (place := _skip(body, place)) < end:
        line, counted = line + body.count("\n", counted, place), place
        try:
            row, place = decoder.raw_decode(body, place)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"In line {line} of {path}: this is not JSON ({error}).") from error
        if isinstance(row, dict):
            row = dict(zip(_names(row, line, path), row.values(), strict=True))
        yield line, row


def _skip(text: str, place: int) -> int:
    gap = _BETWEEN_ROWS.match(text, place)
    return gap.end() if gap else place


def _table_rows(text: str, path: Path, prompt_column: str) -> Rows:
    header_line, delimiter, is_spaced = _find_header(text, path, prompt_column)
    lines = itertools.islice(io.StringIO(text), header_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    line, limit = header_line, csv.field_size_limit(MAX_BYTES)
    try:
        names = _names(next(reader), line, path)
        line = header_line + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ConfigError(
                    f"In line {line} of {path}: there are {len(cells)} cells for {len(names)} "
                    f"columns. Put quotes around text that has a {delimiter!r} in it."
                )
            if any(cell.strip() for cell in cells):
                pairs = itertools.zip_longest(names, cells, fillvalue="")
                yield line, {name: cell for name, cell in pairs if name}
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


def _names(given: Iterable[str], line: int, path: Path) -> list[str]:
    names = [field_name(name) for name in given]
    for name, count in collections.Counter(names).items():
        if name and count > 1:
            raise ConfigError(f"In line {line} of {path}: {name!r} appears {count} times.")
    return names
