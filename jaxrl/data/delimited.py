"""Rows of a CSV or TSV file. What could be read in two ways is refused."""

import decimal
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxrl.core import ConfigError
from jaxrl.data.cells import Cells, Layout, split_line, split_table
from jaxrl.data.names import USUAL_PROMPTS, check_distinct, field_name, no_column

_DELIMITERS = "\t,;|"  # A tab comes first, since it would pass for a space beside a name.
_LINES_ABOVE_A_HEADER = 20
_NAME = re.compile(r"[^\W\d][\w .-]{0,40}")
_FEWEST_SHORT_ROWS = 0.05  # As a share. Fewer are slips, and no habit.
_SPLIT_AT_A_COMMA = re.compile(r"\d\0\d{3}(?!\d)|\0 ")  # In cells that a zero byte joins.
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)
_AMOUNT = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")


def delimited_rows(
    text: str, path: Path, keys: Sequence[str], quotes: bool | None
) -> Iterator[tuple[str, dict[str, str]]]:
    """Those below the header, and below each repeat of it in files that were joined."""
    if not text.strip():
        return
    lines = text.split("\n")
    # Files that were joined have a byte-order mark each.
    marked = {index for index, line in enumerate(lines) if line.startswith("\ufeff")}
    lines = [line.lstrip("\ufeff") for line in lines]
    start, layout = _find_header(lines[:_LINES_ABOVE_A_HEADER], path, keys)
    first, *rest = split_table(lines, start, layout, quotes, path)
    check_distinct(first.texts, first.place, path)
    spellings = {field_name(text): text.strip() for text in first.texts if text.strip()}
    if spellings.keys().isdisjoint(map(field_name, keys)):  # Its quotes are text.
        raise no_column(path, "prompt", keys[0], first.texts)
    titles, prompts = set(lines[:start]), {*map(field_name, keys), *USUAL_PROMPTS}
    sections: list[tuple[Cells, list[Cells]]] = [(first, [])]
    for row in rest:
        header, rows = sections[-1]
        starts_a_file = row.start in marked and lines[row.start] not in titles
        if _is_a_header(row, header, starts_a_file, prompts, path):
            while rows and lines[rows[-1].start] in titles:  # The title again.
                rows.pop()
            sections.append((row, []))
        else:
            rows.append(row)
    for header, rows in sections:
        _check_widths(header, rows, layout, path)
        _refuse_totals(rows, path)
        names = [*map(field_name, header.texts)]
        columns = {spelling: names.index(name) for name, spelling in spellings.items()}
        for row in rows:
            texts = row.texts + [""] * (len(names) - len(row.texts))
            yield row.place, {name: texts[index] for name, index in columns.items()}


def _find_header(top: Sequence[str], path: Path, keys: Sequence[str]) -> tuple[int, Layout]:
    """Its index among the first lines, and how it is written."""
    splits = [
        (index, delimiter, [*filter(None, map(str.strip, split_line(line, delimiter)))])
        for (index, line), delimiter in itertools.product(enumerate(top), _DELIMITERS)
    ]
    found = [x for x in splits if {*map(field_name, keys)} & {*map(field_name, x[2])}]
    if not found:
        widest = max(splits, key=lambda x: len(x[2]))
        raise no_column(path, "prompt", keys[0], widest[2])
    index, delimiter, names = found[0]
    # A title, or a row of names for groups of columns, may have the prompt's name too.
    wider = (x for x in found if len(x[2]) > len(names) and all(map(_NAME.fullmatch, x[2])))
    if later := next(wider, None):
        between = (line.strip(f" {_DELIMITERS}") for line in top[index + 1 : later[0]])
        if any(between):
            raise ConfigError(
                f"In {path}, lines {index + 1} and {later[0] + 1} could each be the header. Delete "
                "any title, and give files the same columns before you join them."
            )
        index, delimiter, names = later
    above = [x[2] for x in splits if x[1] == delimiter and index - 2 <= x[0] < index]
    if names[1:] and [*map(len, above)] == [len(names)] * 2:
        raise ConfigError(
            f"In line {index + 1} of {path}: the header has rows above it, which would be lost. "
            "Move it to the top, or delete them."
        )
    first, *others = split_line(top[index], delimiter)
    if names == [first.strip()]:
        _refuse_a_title(top, index, path)
    return index, Layout(delimiter if others else None, f"{delimiter} " in top[index])


def _refuse_a_title(top: Sequence[str], index: int, path: Path) -> None:
    """What seems a single column may be the title of a table that has other names."""
    lines = [line for line in top[index + 1 :] if line.strip()]
    for delimiter in _DELIMITERS if lines[1:] else ():
        names, below = (split_line(line, delimiter) for line in lines[:2])
        is_prose = f"{delimiter} " in lines[0] and {*map(field_name, names)}.isdisjoint(
            USUAL_PROMPTS
        )
        if 1 < len(names) == len(below) and not is_prose and all(map(_NAME.fullmatch, names)):
            raise ConfigError(
                f"In line {index + 1} of {path}: this seems to be a title, above the columns "
                f"{', '.join(names):.200}. Name one of those with --set=prompt_column=NAME. If "
                "each line is one prompt, put the first in quotes."
            )


def _is_a_header(
    row: Cells, header: Cells, starts_a_file: bool, prompts: set[str], path: Path
) -> bool:
    """Whether it has the header's names, in any order. Refuses the header of another table."""
    names, known = [*map(field_name, row.texts)], [*map(field_name, header.texts)]
    if sorted(filter(None, names)) == sorted(filter(None, known)):
        return True
    # One name alone may be a label, as toxic is in the column of that name.
    is_in_place = any(x and x == y for x, y in zip(names, known, strict=False))
    is_alike = (is_in_place and prompts & {*names}) or len({*names} & {*known} - {""}) > 1
    if (starts_a_file or is_alike) and all(map(_NAME.fullmatch, filter(None, names))):
        raise ConfigError(
            f"In {row.place} of {path}: this seems to be a second header, with other columns: "
            f"{', '.join(row.texts):.200}. Give files the same columns before you join them. If "
            "it is an example, give the columns names that it does not have."
        )
    return False


def _check_widths(header: Cells, rows: Sequence[Cells], layout: Layout, path: Path) -> None:
    """Refuses a row in which text may have slipped into another column, or out of the table."""
    named = [index for index, text in enumerate(header.texts) if text.strip()]
    width, widths = len(header.texts), {len(row.texts) for row in rows}
    if len(widths) == 1 and min(widths) > named[-1]:  # Only the header, or all others, end in one.
        width = min(widths)
    # pandas and R number the rows in a first column without a name.
    has_index = all(len(row.texts[0].split()) == 1 for row in rows)
    known = {*named, 0} if has_index else {*named}

    def refuse(row: Cells, fault: str) -> ConfigError:
        advice = f"Put quotes around text that has a {layout.delimiter!r} in it"
        if len(row.texts) < width:
            advice = (
                f"Give an empty cell its {layout.delimiter!r} too, and put quotes around text "
                "that has a line break in it"
            )
        elif len(row.texts) == len(header.texts):
            advice += ", and name or delete any column without a name"
        if row.lines > 1:
            fault += f", and a quote makes one row of {row.lines} lines"
        return ConfigError(f"In {row.place} of {path}: {fault}. {advice}.")

    for row in rows:
        for index, text in enumerate(row.texts):
            if index not in known and text.strip():
                count = f"there are {len(row.texts)} cells for {len(named)} columns"
                raise refuse(row, f"{count}, and {text!r:.60} is in a column without a name")
    may_be_short = _leaves_off_last_cells(rows, width, layout)
    for row in rows:
        if len(row.texts) > width or (len(row.texts) < width and not may_be_short):
            count = "is 1 cell" if len(row.texts) == 1 else f"are {len(row.texts)} cells"
            raise refuse(row, f"there {count} for {width} columns")


def _leaves_off_last_cells(rows: Sequence[Cells], width: int, layout: Layout) -> bool:
    """Whether short rows are the habit of whoever typed them, and hide no fault."""
    short = [row for row in rows if len(row.texts) < width]
    if len(short) < max(2, _FEWEST_SHORT_ROWS * len(rows)):
        return False
    if any(len(row.texts) == 1 or not row.texts[-1].strip() for row in short):
        return False
    # Among short rows, one with a comma too many looks whole.
    fewest = min(len(row.texts) for row in short)
    longer = ("\0".join(row.texts) for row in rows if len(row.texts) > fewest)
    if layout.delimiter == "," and any(map(_SPLIT_AT_A_COMMA.search, longer)):
        return False
    # A line break without quotes leaves pieces that add up to a whole row.
    separators = 0
    for row in rows:
        separators += len(row.texts) - 1
        if separators >= width:
            return True
        separators %= width - 1
    return separators > 0 or len(short) == len(rows)


def _refuse_totals(rows: Sequence[Cells], path: Path) -> None:
    """Refuses a last row that says it is a total, and has the sum of the numbers above it."""
    label = next(filter(None, map(str.strip, rows[-1].texts))) if rows[2:] else ""
    if not _TOTAL.fullmatch(label):
        return
    for column in itertools.zip_longest(*(row.texts for row in rows), fillvalue=""):
        texts = [text.strip() for text in column if text.strip()]
        if column[-1].strip() and all(map(_AMOUNT.fullmatch, texts)):
            *parts, total = map(decimal.Decimal, texts)
            if sum(parts) == total and sum(map(bool, parts)) > 1:
                raise ConfigError(
                    f"In {rows[-1].place} of {path}: this row adds up those above it. Delete it, "
                    "or move it up if it is an example."
                )
