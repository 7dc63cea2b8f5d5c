"""Finds which experiments on different tasks are of one method."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxrl.reporting.groups import Group, made_unique, partition, split_by
from jaxrl.reporting.settings import assignments, differing

# An experiment, with what may tell it from others of its algorithm.
_Entry = tuple[Group, dict[str, Any]]


def with_methods(groups: Sequence[Group]) -> list[Group]:
    """Gives each the name of its method, with the settings that tell it from its namesakes."""
    names, members = [], []
    for namesakes in split_by(groups, lambda group: group.settings.method_name):
        telling = _telling(entries := _entries(namesakes))
        for matched in _matched(entries):
            for alike in partition(matched, lambda a, b: _code_changes(a[0], b[0])):
                (group, own), varying = alike[0], differing([settings for _, settings in alike])
                shown = {name: own[name] for name in telling if name in own and name not in varying}
                names.append((*group.settings.method_name, *assignments(shown)))
                members.append([one for one, _ in alike])
    methods = {id(x): y for own, y in zip(members, made_unique(names), strict=True) for x in own}
    return [dataclasses.replace(group, method=methods[id(group)]) for group in groups]


def _code_changes(first: Group, second: Group) -> list[str]:
    return first.settings.code_changes(second.settings)


def _entries(groups: Sequence[Group]) -> list[_Entry]:
    """Equal settings that were not pooled go by the version of their code, or by directory."""
    parts = partition(groups, _code_changes)
    versions = {id(group): number for number, part in enumerate(parts, 1) for group in part}
    entries = []
    for twins in split_by(groups, lambda group: [group.task, group.settings.method]):
        by_code = len({versions[id(group)] for group in twins}) == len(twins)
        for group in twins:
            mark = {"version": versions[id(group)]} if by_code else {"source": group.sources[0]}
            entries.append((group, group.settings.method | (mark if len(twins) > 1 else {})))
    return entries


def _telling(entries: Sequence[_Entry]) -> list[str]:
    """Presets differ from task to task, so only differences within a task tell methods apart."""
    tasks = split_by(entries, lambda entry: entry[0].task)
    return sorted({name for own in tasks for name in differing([settings for _, settings in own])})


def _matched(entries: Sequence[_Entry]) -> list[Sequence[_Entry]]:
    """The variants on the most tasks go first, so that the rest match as they would alone."""
    if not (telling := _telling(entries)):
        is_one_method = len({group.task for group, _ in entries}) == len(entries) > 0
        return [entries] if is_one_method else [[entry] for entry in entries]
    variants = split_by(entries, lambda entry: [entry[1].get(name) for name in telling])
    widest = max(map(len, variants))
    rest = [entry for variant in variants if len(variant) < widest for entry in variant]
    taken = [part for x in variants if len(x) == widest for part in _matched(x)]
    return [*taken, *_matched(rest)]
