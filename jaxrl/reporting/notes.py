"""What a reader must know beside the numbers, in words that suit every medium."""

import collections
import math
from collections.abc import Iterator, Sequence

from jaxrl.reporting.groups import Group
from jaxrl.reporting.seeds import FAILED_EPISODES, NO_SCORE, NO_SIGNAL, STOPPED


def with_faults(text: str, groups: Sequence[Group], *, of_all: bool = False, gap: str = " ") -> str:
    """A text, and in brackets any `faults`."""
    found = faults(groups, of_all=of_all)
    return f"{text}{gap}({found})" if found else text


def faults(groups: Sequence[Group], *, of_all: bool = False) -> str:
    """What went wrong, such as `2 diverged` or `2 of 5 diverged`."""
    among = f" of {sum(len(group.seeds) for group in groups)}" if of_all else ""
    found = [
        f"{count}{among} {status}"
        for status in ("diverged", NO_SCORE, STOPPED, NO_SIGNAL, "unfinished")
        if (count := sum(seed.outcome == status for group in groups for seed in group.seeds))
    ]
    finals = [seed.run.final for group in groups for seed in group.having("ok")]
    counts = {FAILED_EPISODES: "failed episodes"}
    for group in groups:
        counts |= group.family.fault_counts
    for metric, words in counts.items():
        if count := int(sum(final.get(metric) or 0 for final in finals)):
            found.append(f"{words}: {count:,}")
    return ", ".join(found)


def on_counting(groups: Sequence[Group]) -> Iterator[str]:
    """How failed, stopped and unfinished seeds enter the scores, and whose scores they are."""
    failed = {(x.task, x.worst) for x in groups if x.having("diverged")}
    for task, worst in sorted(failed):
        if math.isfinite(worst):
            yield f"A failed seed counts as {worst:g}, the worst score of {task}."
        else:
            yield (
                f"A failed seed counts as {worst:g}, since {task} has no known worst score. For "
                "a mean, state the task's score_range, or use jaxrl report --bounds=LOW,HIGH."
            )
    if any(group.stopped for group in groups):
        yield "A seed that was stopped early counts with the score that it had then."
    if best := [group for group in groups if group.seeds[0].result.is_best]:
        of = "" if len(best) == len(groups) else f" of {'; '.join(x.label for x in best)}"
        yield f"The scores{of} are those of each run's best policy, on fresh episodes."
    if any(group.having("unfinished") for group in groups):
        yield "Unfinished seeds have no final score. Repeat the training command to finish them."
    alive = [seed for group in groups for seed in group.seeds if seed.status != "diverged"]
    if dropped := sum(sum(seed.run.nonfinite.values()) for seed in alive):
        yield f"{dropped:,} transitions or updates were dropped for NaN or infinite values."


def on_ranges(tasks: Sequence[str]) -> Iterator[str]:
    """Asks for those of these tasks."""
    if tasks:
        yield (
            f"The IQM and the performance profile need each task's range of scores, which is not "
            f"known for {'; '.join(tasks)}. Give it with --bounds=TASK=LOW,HIGH, or with `bounds=` "
            "in Python."
        )


def stored_warnings(groups: Sequence[Group]) -> list[str]:
    """What training warned of, once for each sweep or configuration."""
    of_sweeps, of_runs = dict[tuple[str, str], None](), collections.defaultdict(list)
    for group in groups:
        for seed in group.seeds:
            of_sweeps |= dict.fromkeys((seed.source, text) for text in seed.result.warnings)
            for text in seed.run.warnings:
                of_runs[group.label, text].append(str(seed.run.seed))
    return [
        *(f"{source}: {text}" if source else text for source, text in of_sweeps),
        *(
            f"{label}, seed{'s' * (len(seeds) > 1)} {', '.join(seeds)}: {text}"
            for (label, text), seeds in of_runs.items()
        ),
    ]
