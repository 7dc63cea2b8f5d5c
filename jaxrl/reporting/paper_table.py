"""A paper's table of methods against tasks, and its notes, in no markup yet."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrl.reporting import notes
from jaxrl.reporting.comparison import Comparison
from jaxrl.reporting.groups import Group, by_task, split_by
from jaxrl.reporting.rounding import Rounded, rounded
from jaxrl.reporting.statistics import Estimate, mean

FAULTS, UNEQUAL = "†", "‡"
_SUMMARY = "Normalised IQM"
# Methods round one budget up to whole rollouts, each of its own size.
_ROUNDING_OF_A_BUDGET = 1.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cell:
    """A score. It has no `number` while no seed has ended, and `seeds` unless all cells agree."""

    number: Rounded | None
    seeds: int | None = None
    is_bold: bool = False
    mark: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaperTable:
    """Each row has a name, and a cell under every heading but the first, or None if it was not run.

    All text is plain.
    """

    headings: list[str]
    rows: Sequence[tuple[str, Sequence[Cell | str | None]]]
    notes: list[str]


def paper_table(groups: Sequence[Group], comparisons: Sequence[Comparison]) -> PaperTable:
    """The longer of the two lists, methods or tasks, runs down the page."""
    methods = list(dict.fromkeys(map(_method, groups)))
    tasks = [own for x in by_task(groups).values() for own in split_by(x, lambda one: one.task)]
    counts = {len(group.scores) for group in groups if group.scores}
    columns = {_heading(own): _cells(own, len(counts) > 1) for own in tasks}
    remarks = list(_on_cells(groups, counts))
    for whole in (one for one in comparisons if len(one.tasks) == len(tasks) and one.scores):
        columns[_SUMMARY] = _summary(whole)
        remarks.append(
            f"{_SUMMARY} is the mean of the middle half of all runs' scores, each scaled from 0 at "
            "the worst end of its task's range to 1 at the best."
        )
    if any(cell.is_bold for cells in columns.values() for cell in cells.values()):
        remarks.append("A score is bold if its interval is clear of every other method's.")
    remarks += [*_on_runs(groups, tasks), *notes.on_counting(groups)]
    remarks += [f"Warning: {text}" for text in notes.stored_warnings(groups)]
    if len(tasks) > len(methods):
        rows = [(name, list(map(cells.get, methods))) for name, cells in columns.items()]
        return PaperTable(headings=["Task", *methods], rows=rows, notes=remarks)
    rows = [(method, [cells.get(method) for cells in columns.values()]) for method in methods]
    return PaperTable(headings=["Method", *columns], rows=rows, notes=remarks)


def _method(group: Group) -> str:
    return " ".join(group.method)


def _heading(groups: Sequence[Group]) -> str:
    mark = f" {UNEQUAL}" if _have_unequal_budgets(groups) else ""
    return f"{groups[0].task}{' ↓' * groups[0].minimizes}{mark}"


def _cells(groups: Sequence[Group], shows_seeds: bool) -> dict[str, Cell]:
    means = {_method(group): mean(group.scores) for group in groups}
    winner = _clear_winner(means, groups[0].minimizes) if _is_fair(groups) else None
    return {
        method: Cell(
            number=rounded(means[method]) if group.scores else None,
            seeds=len(group.scores) if shows_seeds and group.scores else None,
            is_bold=method == winner,
            mark=FAULTS * bool(notes.faults([group])),
        )
        for method, group in zip(means, groups, strict=True)
    }


def _summary(comparison: Comparison) -> dict[str, Cell]:
    means = comparison.interquartile_means()
    tasks = zip(*map(comparison.groups, means), strict=True)
    winner = _clear_winner(means, minimizes=False) if all(map(_is_fair, tasks)) else None
    return {
        method: Cell(
            number=rounded(estimate),
            is_bold=method == winner,
            mark=FAULTS * bool(notes.faults(comparison.groups(method))),
        )
        for method, estimate in means.items()
    }


def _clear_winner(means: Mapping[str, Estimate], minimizes: bool) -> str | None:
    """The one whose interval lies beyond all others, both before and after rounding."""
    if len(means) < 2 or not all(math.isfinite(x.margin) for x in means.values()):
        return None
    sign = -1 if minimizes else 1

    def beats(first: Any, second: Any) -> bool:
        return bool(sign * first.value - first.margin > sign * second.value + second.margin)

    best, *others = sorted(means, key=lambda method: -sign * means[method].value)
    pairs = [(means[best], means[other]) for other in others]
    return best if all(beats(a, b) and beats(rounded(a), rounded(b)) for a, b in pairs) else None


def _is_fair(groups: Sequence[Group]) -> bool:
    """Whether these methods had the same training to spend on their task."""
    return not (_have_unequal_budgets(groups) or any(group.stopped for group in groups))


def _budget(group: Group) -> int | None:
    """What its full runs spent, along the axis of its curves."""
    full = [seed for seed in group.having("ok") if not seed.is_stopped]
    if group.family.x_axis == "step":
        return max((x.run.steps for x in full), default=group.settings.config.get("steps"))
    logged = (row["iteration"] for seed in full for row in seed.rows)
    return max(logged, default=group.settings.config.get("iterations"))


def _have_unequal_budgets(groups: Sequence[Group]) -> bool:
    spent = set(filter(None, map(_budget, groups)))
    asked = {(x.settings.config.get("steps"), x.settings.config.get("iterations")) for x in groups}
    return len(spent) > 1 and (len(asked) > 1 or max(spent) > _ROUNDING_OF_A_BUDGET * min(spent))


def _on_cells(groups: Sequence[Group], counts: set[int]) -> Iterator[str]:
    by_metric = split_by(groups, lambda group: group.score_metric)
    metric = groups[0].score_metric if len(by_metric) == 1 else "score"
    seeds = f"{min(counts)} seeds" if len(counts) == 1 else "n seeds"
    if counts == {1}:
        yield f"Each cell is the {metric} of one seed, which gives no interval."
    else:
        yield f"Each cell is the mean {metric} over {seeds}, ± its 95% t interval."
        if 1 in counts:
            yield "One seed gives no interval."
    for own in by_metric if len(by_metric) > 1 else ():
        yield f"The score is {own[0].score_metric} on {'; '.join(sorted({x.task for x in own}))}."
    if any(group.minimizes for group in groups):
        yield "Lower is better where a task has ↓."
    for group in groups:
        estimate, (low, high) = mean(group.scores), group.limits(group.score_metric)
        if estimate.margin > max(0, min(estimate.value - low, high - estimate.value)):
            yield "A margin is given whole, even where it reaches past the range of the score."
            break


def _on_runs(groups: Sequence[Group], tasks: Sequence[Sequence[Group]]) -> Iterator[str]:
    for own in tasks:
        for group in own:
            if faults := notes.faults([group], of_all=True):
                yield f"{FAULTS} {_method(group)} on {group.task}: {faults}."
    for own in filter(_have_unequal_budgets, tasks):
        spent = "; ".join(f"{_method(x)} {budget:,}" for x in own if (budget := _budget(x)))
        yield f"{UNEQUAL} Budgets differ on {own[0].task}, in {own[0].family.x_label}: {spent}."
    if tuned := dict.fromkeys(_method(x) for x in groups if "init_from" in x.settings.config):
        yield f"Started from trained weights, whose training is in no budget: {'; '.join(tuned)}."
