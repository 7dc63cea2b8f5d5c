"""The HTML report. Everything that comes from a run is escaped."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from jaxrl.core import JaxrlError
from jaxrl.core.family import SnapshotFigure
from jaxrl.reporting import elements, notes
from jaxrl.reporting.comparison import Comparison, left_out
from jaxrl.reporting.comparison_figures import comparison_figures
from jaxrl.reporting.elements import details, grid, keyed, note, picture, table
from jaxrl.reporting.figures import MAX_CURVES, curves_figure, line_style
from jaxrl.reporting.groups import Group, by_task, split_by
from jaxrl.reporting.labels import what_differs
from jaxrl.reporting.page_videos import Clip
from jaxrl.reporting.pooling import separations
from jaxrl.reporting.reward_terms import RewardTerms
from jaxrl.reporting.settings import differing
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import (
    SCORE_COLUMNS,
    format_estimate,
    format_number,
    group_row,
    seeds_cell,
)
from jaxrl.storage.result import SweepResult

# In inches.
_WIDE, _MEDIUM, _SMALL = (9, 4.2), (5.2, 3.6), (4, 2.6)
# The folded sections of curves, by the start of their metrics' names.
_SECTIONS = {
    "eval/reward/": "Each reward term in evaluation",
    "train/reward/": "Each reward term in training",
    "eval/mean/": "The task's metrics in evaluation: means over an episode",
    "eval/total/": "The task's metrics in evaluation: totals of an episode",
    "train/mean/": "The task's metrics in training: means over an episode",
    "train/total/": "The task's metrics in training: totals of an episode",
    "": "Training returns, losses and other metrics",
}


def render_page(
    sources: Mapping[str, SweepResult],
    groups: Sequence[Group],
    comparisons: Sequence[Comparison],
    clips: Sequence[Clip],
) -> str:
    """The comparisons across tasks, one section for each task, then each sweep's settings."""
    has_best = any(result.is_best for result in sources.values())
    introduction = "Scores are those of the final weights, not the best. " * (not has_best) + (
        "Bands and ± are 95% t intervals over seeds, not episodes. A band ends where the range of "
        "the score does, and a ± is given whole. IQM is the mean without the best and worst "
        "quarter of the seeds."
    )
    parts = [elements.HEAD, "<h1>jaxrl report</h1>", note(introduction)]
    parts += (part for one in comparisons for part in _comparison_section(one))
    unmatched = left_out(groups, comparisons)
    if unmatched and len({group.task for group in groups}) > 1:
        names = "; ".join(f"{group.label} ({group.task})" for group in unmatched)
        parts.append(note(f"Not compared across tasks, for want of a match on another: {names}."))
    for (task_name, metric), own in by_task(groups).items():
        parts += _task_section(task_name, metric, own, clips)
    parts.append("<h2>Settings</h2>")
    for name, result in sources.items():
        config = {key: value for key, value in result.config.items() if key != "batches"}
        text = json.dumps({**config, "timing": result.timing}, indent=2, ensure_ascii=False)
        held = "; ".join(group.label for group in groups if name in group.sources)
        parts.append(details(name, f"{note(f'It holds {held}.')}<pre>{escape(text)}</pre>"))
    return "\n".join([*parts, "</body></html>\n"])


def _comparison_section(comparison: Comparison) -> Iterator[str]:
    yield f"<h2>Across {len(comparison.tasks)} tasks</h2>"
    yield note(
        "Every task weighs the same. A diverged seed has the worst score, and loses to any that "
        "finished. Intervals are 95%, over seeds, and hold for these tasks only."
    )
    yield from map(note, notes.on_ranges(comparison.tasks_without_range))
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
    yield table(("Method", "Runs", "IQM", "Mean rank"), rows, "scores")
    names = {x: notes.with_faults(x, y, of_all=True) for x, y in groups.items()}
    if rows := [
        [escape(f"{names[a]} over {names[b]}"), f"{x.value:.2f}", f"{x.low:.2f} to {x.high:.2f}"]
        for (a, b), x in comparison.improvements().items()
    ]:
        yield table(("Improvement", "Probability", "Interval"), rows, "scores")
    for method, own in groups.items():
        if varying := differing([group.settings.method for group in own]):
            yield note(f"From task to task, {method} differs in {', '.join(varying)}.")
    wide, narrow = (comparison_figures(comparison, width) for width in (7, _SMALL[0]))
    yield from (picture(figure, x, x, narrow[x]) for x, figure in wide.items())
    scales = dict.fromkeys(comparison.tasks, (math.nan, math.nan)) | comparison.scales
    rows = [[escape(task), *map(format_number, ends)] for task, ends in scales.items()]
    yield table(("Task", "Counts as 0", "Counts as 1"), rows, "scores")


def _task_section(
    task: str, metric: str, groups: list[Group], clips: Sequence[Clip]
) -> Iterator[str]:
    drawn = groups[:MAX_CURVES]
    yield f"<h2>{escape(task)}</h2>"
    wide, narrow = (curves_figure(drawn, metric, size) for size in (_WIDE, _SMALL))
    yield picture(wide, metric, _description(drawn, metric), narrow)
    rows = [list(map(escape, group_row(group))) for group in groups]
    for index, group in enumerate(drawn):
        rows[index][0] = keyed(group.label, *line_style(index))
    yield table(SCORE_COLUMNS, rows, "scores")
    yield from map(note, _notes(groups))
    if stored := notes.stored_warnings(groups):
        yield f"<h3>Warnings</h3><ul>{''.join(f'<li>{escape(x)}</li>' for x in stored)}</ul>"
    if failures := list(_failure_rows(groups)):
        yield "<h3>Failed and unfinished seeds</h3>"
        columns = ("Configuration", "Run", "Seed", "Status", "Step", "Cause")
        yield table(columns, (map(escape, row) for row in failures), "failures")
    if own := [clip for group in drawn for clip in clips if clip.group is group]:
        yield f"<h3>Videos</h3>{grid(map(_clip, own))}"
    if terms := RewardTerms.of(drawn):
        yield from _reward_terms(terms)
    for figure in groups[0].family.figures:
        yield from _snapshots(drawn, figure)
    yield from _samples(drawn)
    yield from _other_metrics(drawn, metric)


def _clip(clip: Clip) -> str:
    player = elements.video(clip.content) if clip.content else ""
    return elements.captioned(player + note(clip.caption), clip.group.label)


def _reward_terms(terms: RewardTerms) -> Iterator[str]:
    yield "<h3>What the return is made of</h3>"
    phase = "evaluation" if terms.phase == "eval" else "training"
    yield note(
        f"Each term's total in an episode of {phase}, as a mean over seeds. Gains are stacked "
        "above zero and costs below, and the black line is the return. The table has the final "
        "values, where every seed has one."
    )
    pairs = zip(terms.groups, terms.figures(_MEDIUM), strict=True)
    yield grid((picture(x, group.label, "Stacked reward terms") for group, x in pairs), 26)
    rows = [
        [keyed(name, color, pixels=12), *(_final(x, terms.metric(name)) for x in terms.groups)]
        for name, color in terms.colors.items()
    ]
    returns = [_final(group, f"{terms.phase}/return") for group in terms.groups]
    _, names = what_differs([group.name for group in terms.groups])
    yield table(("Term", *names), [*rows, [keyed("return", "black"), *returns]], "scores")


def _final(group: Group, metric: str) -> str:
    values = [seed.run.final.get(metric) for seed in group.having("ok", "diverged")]
    return format_estimate(mean([math.nan if x is None else x for x in values]))


def _other_metrics(groups: list[Group], score: str) -> Iterator[str]:
    """Each section repeats the legend, which stays in sight while its figures scroll by."""
    _, names = what_differs([group.name for group in groups])
    keys = "".join(keyed(name, *line_style(x)) for x, name in enumerate(names))
    left = {name for group in groups for name in group.metrics} - {score}
    for prefix, title in _SECTIONS.items():
        left -= (own := {name for name in left if name.startswith(prefix)})
        figures = [
            picture(
                curves_figure(groups, x, _SMALL), x.removeprefix(prefix), _description(groups, x)
            )
            for x in sorted(own)
        ]
        if figures:
            yield details(title, f'<p class="legend">{keys}</p>{grid(figures)}')


def _notes(groups: list[Group]) -> Iterator[str]:
    if any(len(group.scores) == 1 for group in groups):
        yield "One seed gives no interval: the spread between seeds takes at least two."
    yield from notes.on_counting(groups)
    if any(group.having("diverged", "unfinished") or group.stopped for group in groups):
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


def _description(groups: list[Group], metric: str) -> str:
    return f"{metric} against {groups[0].family.x_axis}s"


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
            yield picture(figure.draw(array), caption, figure.description)
            break
        else:
            yield note(f"{group.label} has no readable {figure.snapshot.removeprefix('eval/')}.")


def _samples(groups: list[Group]) -> Iterator[str]:
    """The first and the latest replies of each configuration's first run."""
    for group in groups:
        seed = group.seeds[0]
        if own := [row for row in seed.result.samples if row["run"] == seed.run.run]:
            shown = [row for row in own if row["step"] in (own[0]["step"], own[-1]["step"])]
            columns = ("step", "prompt", "completion", "reward")
            cells = ((escape(_as_text(row.get(name))) for name in columns) for row in shown)
            yield f"<h3>Held-out replies of {escape(group.label)}, seed {seed.run.seed}</h3>"
            yield table([name.capitalize() for name in columns], cells, "samples")


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
