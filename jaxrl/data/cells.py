"""Splits a table's lines into cells, whether or not the program that wrote it uses quotes.

Spreadsheets and pandas put quotes around a cell that needs them, and double those within it. A
plain TSV file has no such rule, and a typed file may break it, so that two stray quotes would make
one cell of all the rows between them.
"""

import collections
import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from jaxrl.core import ConfigError

_NO_DELIMITER = "\0"  # No file that is read has it.
_LONGEST_HEADER = 100_000
_LARGEST_CELL = 2**31 - 1
_NO_ACCIDENT = 3
_QUOTED = r'"(?:[^"]++|"")*+"'
_AS_TEXT = "If quotes are plain text in this file, add --set=quotes=false."

_Quoting = Literal["needed", "usual", "needless", "joining"]


class Layout(NamedTuple):
    """How a table is written."""

    delimiter: str | None
    """None for a single column, in which no character separates anything."""
    is_spaced: bool
    """Whether a space follows the delimiter, and so is no part of a cell."""


class Cells(NamedTuple):
    """A row."""

    texts: list[str]
    start: int
    """The index of its first line."""
    lines: int

    @property
    def place(self) -> str:
        """For messages."""
        return f"line {self.start + 1}"


def split_line(line: str, delimiter: str) -> list[str]:
    """The cells of what may be a header."""
    reader = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
    return next(reader, [])


def split_table(
    lines: Sequence[str], start: int, layout: Layout, quotes: bool | None, path: Path
) -> list[Cells]:
    """The rows that are not blank, from the header on. Without `quotes`, the text must tell."""
    delimiter = layout.delimiter or _NO_DELIMITER
    is_tsv = delimiter == "\t" or (not layout.delimiter and path.suffix.lower() == ".tsv")
    if quotes is False or (quotes is None and is_tsv and _is_plain(lines[start:], layout)):
        rows = [Cells(_split_plainly(x, layout), k, 1) for k, x in enumerate(lines[start:], start)]
    else:
        rows = list(_split_at_quotes(lines, start, layout, path))
        if quotes is None:
            _refuse_stray_quotes(lines, rows, layout, is_tsv, path)
    return [row for row in rows if row.start == start or any(map(str.strip, row.texts))]


def _split_plainly(line: str, layout: Layout) -> list[str]:
    cells = line.split(layout.delimiter or _NO_DELIMITER)
    return [cell.lstrip(" ") for cell in cells] if layout.is_spaced else cells


def _split_at_quotes(
    lines: Sequence[str], start: int, layout: Layout, path: Path
) -> Iterator[Cells]:
    reader = csv.reader(
        (f"{line}\n" for line in lines[start:]),
        delimiter=layout.delimiter or _NO_DELIMITER,
        skipinitialspace=layout.is_spaced,
        strict=True,
    )
    read, limit = 0, csv.field_size_limit(_LARGEST_CELL)
    try:
        for texts in reader:
            yield Cells(texts, start + read, reader.line_num - read)
            read = reader.line_num
    except csv.Error as error:
        raise ConfigError(
            f"In line {start + read + 1} of {path}: a cell starts with a quote, and does not end "
            f"with one ({error}). Put quotes around that text, and double those in it. {_AS_TEXT}"
        ) from error
    finally:
        csv.field_size_limit(limit)


def _breaks_the_rule(text: str, layout: Layout) -> bool:
    """Whether it has a quote that no program which quotes its cells would have written."""
    delimiter = re.escape(layout.delimiter or _NO_DELIMITER)
    cell = rf"(?<![^\n{delimiter}]){' *' * layout.is_spaced}{_QUOTED}(?![^\n{delimiter}])"
    return '"' in re.sub(cell, "", text)


def _is_plain(lines: Sequence[str], layout: Layout) -> bool:
    """Whether each line is a whole row, some quote must be text, and none seems to be more."""
    if not _breaks_the_rule("\n".join(lines), layout):
        return False
    rows = [_split_plainly(line, layout) for line in lines if line.strip()]
    doubled = (cell for row in rows for cell in row if '""' in cell)
    is_quoted = '"' in lines[0] or any(re.fullmatch(_QUOTED, cell) for cell in doubled)
    return not is_quoted and len({*map(len, rows)}) == 1


def _refuse_stray_quotes(
    lines: Sequence[str], rows: Sequence[Cells], layout: Layout, is_tsv: bool, path: Path
) -> None:
    """Refuses quotes that may be text, unless the others show that a program put them there."""
    kinds, is_typed = collections.defaultdict[_Quoting, list[Cells]](list), False
    for row in (row for row in rows if '"' in lines[row.start]):
        own = lines[row.start : row.start + row.lines]
        kinds[_quoting(own, row.texts, len(rows[0].texts), layout, is_tsv)].append(row)
        is_typed = is_typed or _breaks_the_rule("\n".join(own), layout)
    joined, needed = kinds["joining"], kinds["needed"]
    if not is_typed and ('"' in lines[rows[0].start] or len(joined) >= _NO_ACCIDENT):
        return
    if needed and not is_typed:
        # Text has lines that look like rows by chance, but seldom with tabs, or many in the only
        # cells that have several.
        is_by_chance = not layout.delimiter or any(row.lines > 1 for row in needed)
        joined = [x for x in joined if not is_by_chance and (is_tsv or x.lines >= _NO_ACCIDENT)]
    for row in joined or ([] if needed else kinds["needless"]):
        fault = "a cell is in quotes that it does not need"
        if row.lines > 1:
            fault = (
                f"a quote opens a cell that ends in line {row.start + row.lines}, but each of "
                "those lines could be a row"
            )
        raise ConfigError(
            f"In {row.place} of {path}: {fault}. {_AS_TEXT} If they enclose cells, add "
            "--set=quotes=true."
        )


def _quoting(
    lines: Sequence[str], texts: Sequence[str], width: int, layout: Layout, is_tsv: bool
) -> _Quoting:
    """What the quotes in the lines of one row do."""
    whole = [len(_split_plainly(line, layout)) == width for line in lines if line.strip()]
    if not (whole[0] and whole[-1] and 2 * sum(whole) > len(whole)):
        return "needed"
    if any('"' in text for text in texts) and not _breaks_the_rule("\n".join(lines), layout):
        return "needed"
    if lines[1:]:
        return "joining"
    pairs = zip(_split_plainly(lines[0], layout), texts, strict=False)
    has_comma = ["," in text for written, text in pairs if written != text]
    if is_tsv:  # Excel quotes a comma there too.
        return "usual" if all(has_comma) else "needless"
    return "needed" if any(has_comma) and not layout.delimiter else "usual"
