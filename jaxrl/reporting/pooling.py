"""Sorts several sweeps into tasks and experiments, alike in whatever order they are named."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.core import unknown_name
from jaxrl.core.score_ranges import Range
from jaxrl.reporting.groups import Group, by_task, group_runs, made_unique, partition, split_by
from jaxrl.reporting.labels import named_by_differences
from jaxrl.reporting.methods import with_methods
from jaxrl.reporting.seeds import Seed
from jaxrl.reporting.settings import differing, format_overrides
from jaxrl.storage.result import SweepResult

ANY_TASK = ""
_LONGEST_VARIANT = 40


def by_source(results: Iterable[SweepResult]) -> dict[str, SweepResult]:
    """Each sweep once, by a short name without the directories that they share."""
    distinct = {_identity(result): result for result in results}
    ordered = [distinct[key] for key in sorted(distinct)]
    parents = [result.workdir.parent for result in ordered if result.workdir]
    shared = Path(os.path.commonpath(parents)) if parents else Path()
    names = [
        result.workdir.relative_to(shared).as_posix() if result.workdir else f"result {index + 1}"
        for index, result in enumerate(ordered)
    ]
    unique = made_unique([(name,) for name in names])
    return {name: result for (name,), result in zip(unique, ordered, strict=True)}


def groups_of(sources: Mapping[str, SweepResult], bounds: Mapping[str, Range]) -> list[Group]:
    """One for each experiment, with its name and that of its method."""
    found = [group for name, result in sources.items() for group in group_runs(result, name)]
    groups = []
    for task, variant, own in _tasks(found):
        name = own[0].settings.task_name
        given = bounds.get(task) or bounds.get(name) or bounds.get(ANY_TASK)
        for alike in split_by(own, _method_of):
            for parts in partition(alike, _reason_to_keep_apart):
                of_task: dict[str, Any] = {"task": task, "variant": format_overrides(variant)}
                groups.append(dataclasses.replace(_pooled(parts), bounds=given, **of_task))
    known = {name for group in groups for name in (group.task, group.settings.task_name)}
    for name in sorted(bounds.keys() - known - {ANY_TASK}):
        raise unknown_name("task in the bounds", name, sorted(known))
    places = {name: place for place, name in enumerate(sources)}
    groups.sort(key=lambda group: (places[group.sources[0]], group.seeds[0].run.run))
    return named_by_differences(with_methods(groups))


def separations(groups: Sequence[Group]) -> Iterator[str]:
    """Why groups are not of one task or one experiment, where their names do not show it."""
    for namesakes in by_task(groups).values():
        tasks = [own[0] for own in split_by(namesakes, lambda group: group.task)]
        numbered = [group for group in tasks if " version=" in group.task]
        for first, second in itertools.combinations(numbered, 2):
            names = differing([first.settings.task, second.settings.task])
            if changes := names or first.settings.task_changes(second.settings):
                yield f"{first.task} and {second.task} differ: {'; '.join(changes)}."
    for alike in split_by(groups, lambda group: [group.task, _method_of(group)]):
        for first, second in itertools.combinations(alike, 2):
            if reason := _reason_to_keep_apart(first, second):
                yield f"{first.label} and {second.label} are not pooled: {reason}."


def _identity(result: SweepResult) -> tuple[str, ...]:
    content = [result.config, result.runs, result.metrics, result.warnings]
    names = (result.config[part]["name"] for part in ("env", "algorithm"))
    return str(result.workdir or ""), *names, json.dumps(content, sort_keys=True, default=repr)


def _method_of(group: Group) -> Any:
    return group.settings.method_name, group.settings.method


def _tasks(groups: Sequence[Group]) -> Iterator[tuple[str, dict[str, Any], list[Group]]]:
    """Each task's unique name, the settings that tell it from its namesakes, and its groups."""
    for namesakes in split_by(groups, lambda group: group.settings.task_name):
        by_metric = split_by(namesakes, lambda group: group.score_metric)
        for own in by_metric:
            metric = {"metric": own[0].score_metric} if len(by_metric) > 1 else {}
            for variant, version in _variants(own):
                name = f"{own[0].settings.task_name} {format_overrides(variant | metric)}"
                yield name.strip(), variant, version


def _variants(groups: Sequence[Group]) -> list[tuple[dict[str, Any], list[Group]]]:
    """They are numbered where their settings are equal, or too long for a legend."""
    telling, found = differing([group.settings.task for group in groups]), []
    for alike in split_by(groups, lambda group: group.settings.task):
        task, sweeps = alike[0].settings.task, split_by(alike, lambda group: group.sources)
        versions = partition(sweeps, lambda a, b: a[0].settings.task_changes(b[0].settings))
        for number, version in enumerate(versions, start=1):
            variant = {name: task[name] for name in telling if name in task}
            variant |= {"version": number} if len(versions) > 1 else {}
            found.append((variant, [group for sweep in version for group in sweep]))
    is_one_sweep = len({group.sources for group in groups}) == 1
    if is_one_sweep or all(len(format_overrides(x)) <= _LONGEST_VARIANT for x, _ in found):
        return found
    return [({"version": number}, own) for number, (_, own) in enumerate(found, start=1)]


def _reason_to_keep_apart(first: Group, second: Group) -> str:
    """For equal settings. A shared seed shows a change that no fingerprint has seen."""
    if changes := first.settings.run_changes(second.settings):
        return "; ".join(changes)
    theirs = {seed.run.seed: seed for seed in second.seeds}
    for seed in first.seeds:
        if seed.run.seed in theirs and seed.contradicts(theirs[seed.run.seed]):
            return f"seed {seed.run.seed} ended differently in the two"
    return ""


def _pooled(parts: Sequence[Group]) -> Group:
    """Of a seed's copies, the one that got furthest counts, and of those the worst."""

    def precedence(seed: Seed) -> tuple[bool, int, float]:
        score = seed.score if seed.status == "ok" else 0
        return seed.status == "unfinished", -seed.run.steps, -score if parts[0].minimizes else score

    copies = split_by((seed for part in parts for seed in part.seeds), lambda seed: seed.run.seed)
    return dataclasses.replace(
        parts[0],
        seeds=sorted((min(x, key=precedence) for x in copies), key=lambda seed: seed.run.seed),
        sources=tuple(dict.fromkeys(name for part in parts for name in part.sources)),
    )
