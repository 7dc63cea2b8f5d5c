"""The HTML report. Everything that comes from a run is escaped."""

import base64
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

from jaxrl.core import JaxrlError
from jaxrl.core.family import SnapshotFigure
from jaxrl.reporting import notes
from jaxrl.reporting.comparison import Comparison, left_out
from jaxrl.reporting.comparison_figures import comparison_figures
from jaxrl.reporting.figures import MAX_CURVES, as_svg, curves_figure, line_style
from jaxrl.reporting.groups import Group, by_task, split_by
from jaxrl.reporting.pooling import separations
from jaxrl.reporting.settings import differing
from jaxrl.reporting.tables import (
    SCORE_COLUMNS,
    format_estimate,
    format_number,
    group_row,
    seeds_cell,
)
from jaxrl.storage.result import SweepResult

_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>jaxrl report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
table { border-collapse: collapse; display: block; overflow-x: auto; margin: 1rem 0 }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #e4e4e4; text-align: left }
.scores :is(th, td):not(:first-child) { text-align: right; white-space: nowrap }
.samples td { white-space: pre-wrap; vertical-align: top }
.key { display: inline-block; width: 1.6rem; margin-right: .5rem; vertical-align: middle }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); gap: 1rem }
.note { color: #555 } figure { margin: .5rem 0 } img { max-width: 100% }
figcaption, summary { font-weight: 600 } details { margin: .6rem 0 } pre { overflow-x: auto }
</style></head><body>
<h1>jaxrl report</h1>
<p class="note">Scores are those of the final weights, not the best. Bands and &plusmn; are 95%
t intervals over seeds, not episodes. IQM is the mean without the best and worst quarter of the
seeds.</p>"""


def render_page(
    sources: Mapping[str, SweepResult], groups: Sequence[Group], comparisons: Sequence[Comparison]
) -> str:
    """The comparisons across tasks, one section for each task, then each sweep's settings."""
    parts = [_HEAD, *(part for one in comparisons for part in _comparison_section(one))]
    unmatched = left_out(groups, comparisons)
    if unmatched and len({group.task for group in groups}) > 1:
        names = "; ".join(f"{group.label} ({group.task})" for group in unmatched)
        parts.append(_note(f"Not compared across tasks, for want of a match on another: {names}."))
    for (task_name, metric), own in by_task(groups).items():
        parts += _task_section(task_name, metric, own)
    parts.append("<h2>Settings</h2>")
    for name, result in sources.items():
        config = {key: value for key, value in result.config.items() if key != "batches"}
        text = json.dumps({**config, "timing": result.timing}, indent=2, ensure_ascii=False)
        parts.append(_details(name, f"<pre>{escape(text)}</pre>"))
    return "\n".join([*parts, "</body></html>\n"])


def _comparison_section(comparison: Comparison) -> Iterator[str]:
    yield f"<h2>Across {len(comparison.tasks)} tasks</h2>"
    yield _note(
        "Every task weighs the same. A diverged seed has the worst score, and loses to any that "
        "finished. Intervals are 95%, over seeds, and hold for these tasks only."
    )
    yield from map(_note, notes.on_ranges(comparison.tasks_without_range))
    means, ranks = comparison.interquartile_means(), comparison.mean_ranks()
    groups = {method: comparison.groups(method) for method in comparison.methods}
    rows = [
        [
            escape(x),
            seeds_cell(y),
            format_estimate(means[x]) if x in means else "-",
            f"{ranks[x]:.2f}",
        ]
        for x, y in groups.items()
    ]
    yield _table(("Method", "Runs", "IQM", "Mean rank"), rows, "scores")
    names = {x: notes.with_faults(x, y, of_all=True) for x, y in groups.items()}
    if rows := [
        [escape(f"{names[a]} over {names[b]}"), f"{x.value:.2f}", f"{x.low:.2f} to {x.high:.2f}"]
        for (a, b), x in comparison.improvements().items()
    ]:
        yield _table(("Improvement", "Probability", "Interval"), rows, "scores")
    for method, own in groups.items():
        if varying := differing([group.settings.method for group in own]):
            yield _note(f"From task to task, {method} differs in {', '.join(varying)}.")
    with warnings.catch_warnings():  # The tables show the names that a figure's font cannot.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figures = comparison_figures(comparison, 7).items()
        yield from [_picture(as_svg(figure), caption, caption) for caption, figure in figures]
    scales = dict.fromkeys(comparison.tasks, (math.nan, math.nan)) | comparison.scales
    rows = [[escape(task), *map(format_number, ends)] for task, ends in scales.items()]
    yield _table(("Task", "Counts as 0", "Counts as 1"), rows, "scores")


def _task_section(task: str, metric: str, groups: list[Group]) -> Iterator[str]:
    drawn = groups[:MAX_CURVES]
    yield f"<h2>{escape(task)}</h2>"
    yield _figure(drawn, metric, (9, 4.2))
    rows = [list(map(escape, group_row(group))) for group in groups]
    for index, row in enumerate(rows[:MAX_CURVES]):
        color, dash = line_style(index)
        row[0] = f'<span class="key" style="border-top: 3px {dash} {color}"></span>{row[0]}'
    yield _table(SCORE_COLUMNS, rows, "scores")
    yield from map(_note, _notes(groups))
    if stored := notes.stored_warnings(groups):
        yield f"<h3>Warnings</h3><ul>{''.join(f'<li>{escape(x)}</li>' for x in stored)}</ul>"
    if failures := list(_failure_rows(groups)):
        yield "<h3>Failed and unfinished seeds</h3>"
        columns = ("Configuration", "Run", "Seed", "Status", "Step", "Cause")
        yield _table(columns, (map(escape, row) for row in failures), "failures")
    for figure in groups[0].family.figures:
        yield from _snapshots(drawn, figure)
    yield from _samples(drawn)
    others = sorted({name for group in drawn for name in group.metrics} - {metric})
    figures = "".join(_figure(drawn, name, (4, 2.6)) for name in others)
    yield _details(
        "Training returns, losses and other metrics", f'<div class="grid">{figures}</div>'
    )


def _notes(groups: list[Group]) -> Iterator[str]:
    if any(len(group.scores) == 1 for group in groups):
        yield "One seed gives no interval: the spread between seeds takes at least two."
    yield from notes.on_counting(groups)
    if any(group.having("diverged", "unfinished") for group in groups):
        yield "Where a curve lacks a seed's value, it has no mean. Thin lines are the other seeds."
    yield from separations(groups)
    for alike in split_by(groups, lambda group: [group.task, group.settings.method_name]):
        if names := differing([group.settings.method for group in alike]):
            yield f"{'; '.join(group.label for group in alike)} differ in {', '.join(names)}."
    if len(groups) > MAX_CURVES:
        yield f"Only the first {MAX_CURVES} configurations are drawn."


def _failure_rows(groups: list[Group]) -> Iterator[list[str]]:
    for group in groups:
        for seed in group.having("diverged", "unfinished"):
            numbers = str(seed.run.run), str(seed.run.seed)
            yield [group.label, *numbers, seed.outcome, f"{seed.run.steps:,}", seed.cause]


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _figure(groups: list[Group], metric: str, size: tuple[float, float]) -> str:
    svg = as_svg(curves_figure(groups, metric, size))
    return _picture(svg, metric, f"{metric} against {groups[0].family.x_axis}s")


def _snapshots(groups: list[Group], figure: SnapshotFigure) -> Iterator[str]:
    """That of the first seed of each configuration that has one."""
    yield f"<h3>{escape(figure.title)}</h3>"
    for group in groups:
        for seed in group.seeds:
            try:
                array = seed.result.snapshot(figure.snapshot, seed.run.run)
            except JaxrlError:
                continue
            caption = f"{group.label}, seed {seed.run.seed}"
            yield _picture(as_svg(figure.draw(array)), caption, figure.description)
            break
        else:
            yield _note(f"{group.label} has no readable {figure.snapshot.removeprefix('eval/')}.")


def _samples(groups: list[Group]) -> Iterator[str]:
    """The first and the latest replies of each configuration's first run."""
    for group in groups:
        seed = group.seeds[0]
        if own := [row for row in seed.result.samples if row["run"] == seed.run.run]:
            shown = [row for row in own if row["step"] in (own[0]["step"], own[-1]["step"])]
            columns = ("step", "prompt", "completion", "reward")
            cells = ((escape(_as_text(row.get(name))) for name in columns) for row in shown)
            yield f"<h3>Held-out replies of {escape(group.label)}, seed {seed.run.seed}</h3>"
            yield _table([name.capitalize() for name in columns], cells, "samples")


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _picture(svg: bytes, caption: str, description: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    image = f'<img alt="{escape(description)}" src="{source}">'
    return f"<figure><figcaption>{escape(caption)}</figcaption>{image}</figure>"


def _table(columns: Sequence[str], rows: Iterable[Iterable[str]], style: str) -> str:
    header = "".join(f"<th>{name}</th>" for name in columns)
    body = "\n".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<table class="{style}"><tr>{header}</tr>\n{body}</table>'


def _details(summary: str, content: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{content}</details>"
