"""Markdown tables, as the manual shows them."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from jaxrl.experiments.comparison import scores
from jaxrl.experiments.comparison.results import Described

Row = Mapping[str, str]
"""Cells by the title of their column."""


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header."""
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def table_of(rows: Iterable[Row]) -> str:
    """A table with the columns of its first row."""
    listed = list(rows)
    titles = list(listed[0])
    return markdown_table([titles, *([row[title] for title in titles] for row in listed)])


def table_by_columns(columns: Sequence[Row]) -> str:
    """The same, transposed."""
    return markdown_table([[title, *(column[title] for column in columns)] for title in columns[0]])


def task_tables(conditions: Sequence[Described], *rows: Callable[[Described], Row]) -> str:
    """For each task, a heading and a table for each kind of row."""
    return "\n\n".join(
        part
        for group in scores.by_task(conditions).values()
        for part in (heading(group), *(table_of(map(row, group)) for row in rows))
    )


def heading(conditions: Sequence[Described]) -> str:
    """What the conditions of one task share."""
    first = conditions[0]
    return f"**{first['task']}**, {first['steps']:,} steps, {len(first['seeds'])} seeds"
