"""What a paper's `presets.py` defines for each of its algorithms."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from jaxrl import envs
from jaxrl.core import Algorithm, Config, ConfigError

OTHER_TASK = "other"
"""In every table of presets, whatever is not built in."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """Settings, and the budget in environment steps that they were chosen for.

    Under another budget, `train` stretches the algorithm's schedules to fit.
    """

    algorithm: Algorithm
    steps: int
    iterations: int | None = None
    """The same budget, for a game: there the steps change with the game's options."""
    pixels: envs.Pixels | None = None
    """For an algorithm that learns from frames, what to pass to `envs.make`."""
    steps_for: Callable[[Any, Any], int] | None = None
    """The budget for an algorithm's final options and a problem, if it depends on those."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """What a preset is asked for."""

    task: str
    """The name of a built-in task of the method's family, or `OTHER_TASK`."""
    source: Any
    """The task as it was given, for `envs.make`."""
    on_cpu: bool
    model: str | None
    revision: str | None


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """The options that a variant sets in its host."""

    options: Mapping[str, Any]
    adapt: Callable[[Any, dict[str, Any]], dict[str, Any]] = lambda host, options: options
    """Revises the options of all the variants that `+` joins, given the unchanged host."""
    adapts_last: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """An algorithm's defaults and presets."""

    defaults: Callable[[], Algorithm]
    preset: Callable[[Target], Preset]
    takes_model: bool = False
    host: "Method | None" = None
    """Of a `variant`, like `changes`."""
    changes: tuple[Change, ...] = ()


def variant(host: Method, *changes: Change) -> Method:
    """The host with other objects in its slots. Variants combine: `--algo=dopr+pmd_mean`."""

    def changed(algorithm: Algorithm) -> Algorithm:
        options = {name: x for change in changes for name, x in change.options.items()}
        for change in sorted(changes, key=lambda change: change.adapts_last):
            options = change.adapt(algorithm, options)
        return algorithm.replace(**options)

    def preset(target: Target) -> Preset:
        found = host.preset(target)
        return dataclasses.replace(found, algorithm=changed(found.algorithm))

    return dataclasses.replace(
        host, defaults=lambda: changed(host.defaults()), preset=preset, host=host, changes=changes
    )


def combined(variants: Mapping[str, Method]) -> Method:
    """Refuses two that fill the same slot. The order of the names makes no difference."""
    host, *others = (method.host for method in variants.values())
    if not host or any(other is not host for other in others):
        raise ConfigError(f"{' and '.join(variants)} are not variants of one algorithm.")
    owners = {change: name for name, method in variants.items() for change in method.changes}
    for first, second in itertools.combinations(owners, 2):
        for option, value in first.options.items():
            if option in second.options and (
                isinstance(value, Config) or value != second.options[option]
            ):
                slot = f"{type(host.defaults()).__name__}'s {option}"
                raise ConfigError(f"{owners[first]} and {owners[second]} both replace {slot}.")
    return variant(host, *sorted(owners, key=owners.__getitem__))
