"""What configurations and methods are called, by default and by the user, and their order."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.core import ConfigError, checked
from jaxrl.reporting.groups import Group, Name, by_task, made_unique, split_by
from jaxrl.reporting.settings import Settings, assignments, differing
from jaxrl.storage.result import SweepResult

MAX_LABEL = 100
_LONGEST_SETTINGS = 40


def what_differs(names: Sequence[Name]) -> tuple[str, list[str]]:
    """The parts that all names have, and the rest of each. No name is left empty."""
    shared = [part for part in names[0] if all(part in name for name in names)]
    if any(set(name) <= set(shared) for name in names):
        shared = [part for part in shared if part != names[0][0]]
    return " ".join(shared), [" ".join(x for x in name if x not in shared) for name in names]


def named_by_differences(groups: Sequence[Group]) -> list[Group]:
    """Each by its algorithm, and what tells it from the others of that algorithm in its figure."""
    names: dict[int, Name] = {}
    for drawn in by_task(groups).values():
        for alike in split_by(drawn, lambda group: group.settings.algorithm):
            names |= dict(zip(map(id, alike), made_unique(_names(alike)), strict=True))
    return [dataclasses.replace(group, name=names[id(group)]) for group in groups]


def _names(groups: Sequence[Group]) -> list[Name]:
    """Directories stand in for settings that are too many to list, or that do not differ."""
    swept = [assignments(group.settings.swept) for group in groups]
    swept = [[x for x in own if not all(x in other for other in swept)] for own in swept]
    unswept = differing([Settings.of(group.seeds[0].result, {}).method for group in groups])
    telling = [x for x in differing([group.settings.method for group in groups]) if x in unswept]
    rest = [assignments(_set_values(group.settings, telling)) for group in groups]

    def named(rest: Sequence[Sequence[str]]) -> list[Name]:
        return [
            (group.settings.algorithm, *own, *others, *_on_variant(group))
            for group, own, others in zip(groups, swept, rest, strict=True)
        ]

    if any(len(" ".join(own)) > _LONGEST_SETTINGS for own in rest):
        return named([[_source(group)] for group in groups])
    names = named(rest)
    return [
        (*name, _source(group)) if names.count(name) > 1 else name
        for name, group in zip(names, groups, strict=True)
    ]


def _set_values(settings: Settings, names: Sequence[str]) -> dict[str, Any]:
    swept = tuple(f"{name}." for name in settings.swept)
    unswept = (name for name in names if not f"{name}.".startswith(swept))
    return {name: settings.method[name] for name in unswept if name in settings.method}


def _source(group: Group) -> str:
    first, *others = group.sources
    return f"source={first}" + f" and {len(others)} more" * bool(others)


def _on_variant(group: Group) -> Name:
    return (f"on {group.variant}",) if group.variant else ()


def as_the_user_wants(
    groups: Sequence[Group], sources: Mapping[str, SweepResult], labels: Any, order: Any
) -> list[Group]:
    """With the user's labels. Methods in `order` come first, then labelled ones, then the rest."""
    labels, order = _checked_labels(labels), checked("order", order, tuple[str, ...])
    labelled: dict[Name, str] = {}
    for key, label in labels.items():
        method, *others = found = _methods_called(key, groups, sources, "labels")
        if others:
            raise ConfigError(
                f"The label {label!r} would stand for {len(found)} methods, since {key!r} fits "
                f"{_listed(found)}. Give each a label of its own."
            )
        if labelled.setdefault(method, label) != label:
            raise ConfigError(
                f"{_listed([method])} has two labels: {labelled[method]!r} and {label!r}."
            )
    methods = dict.fromkeys(group.method for group in groups)
    for twins in split_by(methods, lambda method: labelled.get(method, " ".join(method))):
        if len(twins) > 1 and (taken := [labelled[x] for x in twins if x in labelled]):
            raise ConfigError(
                f"The label {taken[0]!r} would stand for {len(twins)} methods: {_listed(twins)}. "
                "Give each a label of its own."
            )
    ordered: list[Name] = []
    for key in order:
        found = [method for method, label in labelled.items() if label == key.strip()]
        found = found or _methods_called(key.strip(), groups, sources, "order")
        if not (new := [method for method in found if method not in ordered]):
            raise ConfigError(f"The order names {_listed(found)} twice.")
        ordered += new
    places = {method: place for place, method in enumerate(dict.fromkeys([*ordered, *labelled]))}

    def renamed(group: Group) -> Group:
        group = dataclasses.replace(group, place=places.get(group.method, math.inf))
        if not (label := labelled.get(group.method)):
            return group
        return dataclasses.replace(group, name=(label, *_on_variant(group)), method=(label,))

    arranged = sorted(map(renamed, groups), key=lambda group: group.place)
    for drawn in by_task(arranged).values():
        for label in labels.values():
            if sum(group.label == label for group in drawn) > 1:
                raise ConfigError(f"The label {label!r} is another configuration's name.")
    return arranged


def _checked_labels(labels: Any) -> dict[str, str]:
    if not isinstance(labels, Mapping):
        raise ConfigError(f"labels={labels!r} must be a dict, such as {{'ppo': 'PPO'}}.")
    keys = [os.fspath(key) if isinstance(key, os.PathLike) else key for key in labels]
    for text in (*keys, *labels.values()):
        if not (isinstance(text, str) and text.strip() and text.isprintable()):
            raise ConfigError(f"In the labels, {text!r} must be a line of text that is not empty.")
    for label in labels.values():
        if len(label) > MAX_LABEL:
            raise ConfigError(f"The label {label[:20]!r}… has more than {MAX_LABEL} characters.")
    return {key: label.strip() for key, label in zip(keys, labels.values(), strict=True)}


def _methods_called(
    key: str, groups: Sequence[Group], sources: Mapping[str, SweepResult], where: str
) -> list[Name]:
    """The method of this name, or else those of a configuration that all its words describe."""

    def describes(word: str, group: Group) -> bool:
        folders = {str(sources[name].workdir) for name in group.sources}
        settings = group.settings.method | group.settings.swept
        name, _, value = word.partition("=")
        return (
            word in (*group.settings.algorithm.split(), *group.name, *group.method, *group.sources)
            or word in assignments(settings)
            or _is_number(value, settings.get(name))
            or os.path.realpath(os.path.expanduser(word)) in folders
        )

    words = key.split() if key.isprintable() else []
    found = [group for group in groups if words == " ".join(group.method).split()]
    if words and not found:
        found = [x for x in groups if words == x.label.split() or describes(key, x)]
        found = found or [x for x in groups if all(describes(word, x) for word in words)]
    if not found:
        methods = _listed([group.method for group in groups])
        raise ConfigError(f"In the {where}, {key!r} fits no method. The methods are {methods}.")
    return list(dict.fromkeys(group.method for group in found))


def _is_number(text: str, value: Any) -> bool:
    """However it is written: 3e-4 is 0.0003."""
    try:
        return bool(float(text) == value)
    except ValueError:
        return False


def _listed(methods: Sequence[Name]) -> str:
    return ", ".join(repr(" ".join(method)) for method in dict.fromkeys(methods))
