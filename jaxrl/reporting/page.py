"""The HTML report. Everything that comes from a run is escaped."""

import base64
import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from jaxrl.reporting.comparison import Comparison
from jaxrl.reporting.comparison_figures import comparison_figures
from jaxrl.reporting.figures import MAX_CURVES, as_svg, curves_figure, line_style, x_axis
from jaxrl.reporting.groups import Group, by_task, source_names
from jaxrl.reporting.population import first_population, population_figure
from jaxrl.reporting.tables import SCORE_COLUMNS, format_estimate, format_number, group_row
from jaxrl.runner.result import Result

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
    results: Sequence[Result], groups: Sequence[Group], comparison: Comparison | None
) -> str:
    """The comparison across tasks, one section for each task, then each sweep's settings."""
    parts, names = (
        [_HEAD, *(_comparison_section(comparison) if comparison else ())],
        source_names(results),
    )
    for (task_name, metric), own in by_task(groups).items():
        parts += _task_section(task_name, metric, own)
    parts.append("<h2>Settings</h2>")
    for name, result in zip(names, results, strict=True):
        config = {key: value for key, value in result.config.items() if key != "batches"}
        text = json.dumps({**config, "timing": result.timing}, indent=2, ensure_ascii=False)
        parts.append(_details(name, f"<pre>{escape(text)}</pre>"))
    return "\n".join([*parts, "</body></html>\n"])


def _comparison_section(comparison: Comparison) -> Iterator[str]:
    yield f"<h2>Across {len(comparison.bounds)} tasks</h2>"
    yield (
        '<p class="note">Every task weighs the same, on the scale below. A diverged seed counts '
        "as the lowest score. Intervals are 95%, over seeds, and hold for these tasks only.</p>"
    )
    if comparison.left_out:
        names = escape("; ".join(comparison.left_out))
        yield f'<p class="note">Left out, since they are not shared by all: {names}.</p>'
    means = comparison.interquartile_means()
    runs = {method: str(sum(map(len, tasks))) for method, tasks in comparison.scores.items()}
    rows = [[escape(method), runs[method], format_estimate(x)] for method, x in means.items()]
    yield _table(("Method", "Runs", "IQM"), rows, "scores")
    if rows := [
        [escape(f"{a} over {b}"), f"{x.value:.2f}", f"{x.low:.2f} to {x.high:.2f}"]
        for (a, b), x in comparison.improvements().items()
    ]:
        yield _table(("Improvement", "Probability", "Interval"), rows, "scores")
    with warnings.catch_warnings():  # The tables show the names that a figure's font cannot.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figures = comparison_figures(comparison, 7).items()
        yield from [_picture(as_svg(figure), caption, caption) for caption, figure in figures]
    rows = [[escape(task), *map(format_number, ends)] for task, ends in comparison.bounds.items()]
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
    yield from (f'<p class="note">{note}</p>' for note in _notes(groups))
    if failures := list(_failure_rows(groups)):
        yield "<h3>Failed and unfinished seeds</h3>"
        columns = ("Configuration", "Run", "Seed", "Status", "Step", "Cause")
        yield _table(columns, (map(escape, row) for row in failures), "failures")
    if groups[0].is_of_a_game:
        yield from _populations(drawn)
    yield from _samples(drawn)
    others = sorted({name for group in drawn for name in group.metrics} - {metric})
    figures = "".join(_figure(drawn, name, (4, 2.6)) for name in others)
    yield _details(
        "Training returns, losses and other metrics", f'<div class="grid">{figures}</div>'
    )


def _notes(groups: list[Group]) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    if any(len(group.scores) == 1 for group in groups):
        yield "One seed gives no interval: the spread between seeds takes at least two."
    if any(run.status == "diverged" for run in runs):
        yield "Diverged seeds are left out of curves and scores, which flatters those figures."
    if any(run.status == "unfinished" for run in runs):
        yield "Unfinished seeds are in the curves as far as they got, but not in the scores."
    if dropped := sum(sum(run.nonfinite.values()) for run in runs if run.status != "diverged"):
        yield f"{dropped:,} transitions or updates were dropped for NaN or infinite values."
    if cut := sum(run.final.get("eval/nonfinite_episodes", 0) for run in runs):
        yield f"{cut:,} of the final evaluation episodes were cut short by NaN or infinite values."
    if len({json.dumps(group.result.config["env"], sort_keys=True) for group in groups}) > 1:
        yield "These sweeps differ in their task's settings or physics engine; see Settings."
    if len(groups) > MAX_CURVES:
        yield f"Only the first {MAX_CURVES} configurations are drawn."


def _failure_rows(groups: list[Group]) -> Iterator[list[str]]:
    for group in groups:
        for run in group.runs:
            if run.status != "ok":
                numbers = str(run.run), str(run.seed)
                yield [group.label, *numbers, run.status, f"{run.steps:,}", run.error or ""]


def _figure(groups: list[Group], metric: str, size: tuple[float, float]) -> str:
    svg = as_svg(curves_figure(groups, metric, size))
    return _picture(svg, metric, f"{metric} against {x_axis(groups)}s")


def _populations(groups: list[Group]) -> Iterator[str]:
    yield "<h3>The population over time</h3>"
    for group in groups:
        if found := first_population(group):
            seed, population = found
            svg = as_svg(population_figure(population))
            yield _picture(svg, f"{group.label}, seed {seed}", "Shares by time and state")
        else:
            yield f'<p class="note">{escape(group.label)} has no readable population.</p>'


def _samples(groups: list[Group]) -> Iterator[str]:
    """The first and the latest replies of each configuration's first run."""
    for group in groups:
        if own := [row for row in group.result.samples if row["run"] == group.runs[0].run]:
            shown = [row for row in own if row["step"] in (own[0]["step"], own[-1]["step"])]
            columns = ("step", "prompt", "completion", "reward")
            cells = ((escape(_as_text(row.get(name))) for name in columns) for row in shown)
            yield f"<h3>Held-out replies of {escape(group.label)}, seed {group.runs[0].seed}</h3>"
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
