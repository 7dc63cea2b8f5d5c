"""Finds the runs of a stored sweep in one that may have more seeds and configurations."""

import collections
import contextlib
import copy
import functools
import json
import operator
from collections.abc import Callable, Iterator
from typing import Any

from jaxrl.core import Algorithm, ConfigError, describe
from jaxrl.core.behaviour import fingerprints
from jaxrl.core.behaviour.comparison import SECTION
from jaxrl.core.config import find_option, plans_of
from jaxrl.core.problem import TASK_PREFIX, Problem, as_stored, task_options
from jaxrl.runner.plan.sweep import RunSpec, Sweep
from jaxrl.storage import migrations, numbering

_MOST_SEEDS_SHOWN = 8


class Growth:
    """A stored configuration lives on in one with the same swept values, or the same settings.

    Attributes:
      stored: The config of the stored sweep.
      sweep: The new one, numbered so that the stored runs come first, in their order.
      keeps_all: Whether it has every stored run, started or not.
    """

    def __init__(
        self, stored: dict[str, Any], sweep: Sweep, algorithm: Algorithm, problem: Problem
    ) -> None:
        self.stored, self._algorithm, self._problem = stored, algorithm, problem
        self._upgraded = migrations.upgraded(stored)
        self._old = numbering.configurations(self._upgraded["sweep"])
        self._runs, self._heirs = numbering.runs(stored), dict[int, RunSpec]()
        self._match(sweep, lambda old: old, lambda new: new.overrides)
        if SECTION in stored:  # What is in a file is compared, and not where it is.
            moved = fingerprints.without_addresses
            self._match(sweep, moved, lambda new: moved(new.overrides))
        with contextlib.suppress(ConfigError, KeyError, TypeError):  # They are other algorithms.
            self._match(sweep, self._old_settings, self._new_settings)
        seeds, heirs = set(sweep.seeds), self._heirs
        kept = [(x, heirs[i].configuration) for x, i in self._runs if x in seeds and i in heirs]
        self.sweep, self.keeps_all = sweep.beginning_with(kept), len(kept) == len(self._runs)

    def losses(self, started: int) -> Iterator[str]:
        """What the new sweep lacks of the first so many stored runs."""
        seeds = list(dict.fromkeys(seed for seed, _ in self._runs[:started]))
        if not set(seeds) <= set(self.sweep.seeds):
            was, now = _abridged(seeds), _abridged(self.sweep.seeds)
            yield f"seeds: {was} -> {now} (seeds can only be added)"
        if lost := self._lost(started):
            rule = "configurations can only be added"
            if names := sorted((self.sweep.grid or {}).keys() - lost[0].keys()):
                rule += f", so {names[0]} must also take the value that it had"
            yield f"the sweep lacks {json.dumps(lost[0])} ({rule})"

    def comparable(self, config: dict[str, Any], started: int) -> tuple[dict[str, Any], ...]:
        """The stored config and the new one, less what differs because the sweep grew or moved."""
        stored = copy.deepcopy(self.stored)
        for name in stored["algorithm"].keys() & self._algorithm.placement_options:
            stored["algorithm"][name] = config["algorithm"][name]
        if self._lost(started):
            return stored, config
        stored["sweep"], pairs = (
            config["sweep"],
            [(self._old[i], x) for i, x in self._heirs.items()],
        )
        # No run has the algorithm's own value of an option that each was given by a sweep.
        for name in set.intersection(*({*old, *new.overrides} for old, new in pairs)):
            with contextlib.suppress(ConfigError, KeyError, TypeError):
                *slots, last = find_option(self._algorithm, name).name.split(".")
                was, now = (_within(x["algorithm"], slots) for x in (stored, config))
                was |= {x: now[x] for x in (last, f"{last}_checksum") if x in now}
        if "sources" in stored:
            dropped = _texts(self._old) - _texts([old for old, _ in pairs])
            stored["sources"] = [x for x in stored["sources"] if x["name"] not in dropped]
        if SECTION not in stored:
            return stored, config
        labels = {key_of(task_options(old)): task_options(new.overrides) for old, new in pairs}
        for task in stored[SECTION]["tasks"]:
            task["swept"] = labels.get(key_of(swept := task.get("swept", {})), swept)
        if len(pairs) == len(self.sweep.configurations):
            return stored, config
        heirs = {x.program_key: x for x in self.sweep.configurations[: len(pairs)]}.values()
        problem = self.sweep.specs[0].problem.problem
        code = fingerprints.of_algorithms([x.algorithm for x in heirs], problem)
        return stored, config | {SECTION: config[SECTION] | {"algorithm": as_stored(code)}}

    def _lost(self, started: int) -> list[dict[str, Any]]:
        return [self._old[index] for _, index in self._runs[:started] if index not in self._heirs]

    def _match(
        self,
        sweep: Sweep,
        of_old: Callable[[dict[str, Any]], Any],
        of_new: Callable[[RunSpec], Any],
    ) -> None:
        """Pairs what is left on both sides, where equally many look alike."""
        if len(self._heirs) == len(self._old):
            return
        old, new = collections.defaultdict(list), collections.defaultdict(list)
        taken = {spec.configuration for spec in self._heirs.values()}
        for index, overrides in enumerate(self._old):
            if index not in self._heirs:
                old[key_of(of_old(overrides))].append(index)
        for spec in sweep.configurations:
            if spec.configuration not in taken:
                new[key_of(of_new(spec))].append(spec)
        for key, indices in old.items():
            if len(indices) == len(new[key]):
                self._heirs.update(zip(indices, new[key], strict=True))

    def _old_settings(self, overrides: dict[str, Any]) -> Any:
        planned = (self.stored.get("schedule") or {}).get("options", ())
        options = _without(copy.deepcopy(self._upgraded["algorithm"]), "name", *planned)
        for name, value in overrides.items():
            if name in vars(self._algorithm):
                options[name] = copy.deepcopy(value)
            elif not name.startswith(TASK_PREFIX):
                *slots, last = find_option(self._algorithm, name).name.split(".")
                _within(options, slots)[last] = value
        recorded = migrations.completed(options)  # A swept value may leave an option unused.
        return {name: recorded[name] for name in options}, task_options(overrides)

    def _new_settings(self, spec: RunSpec) -> Any:
        is_unchanged = spec.problem.problem.describe() == self._problem.describe()
        options = _without(describe(spec.algorithm), *plans_of(spec.algorithm))
        return options, {} if is_unchanged else task_options(spec.overrides)


def key_of(data: Any) -> str:
    """Equal for equal swept values, such as 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(as_stored(data)), parse_int=float), sort_keys=True)


def _within(options: dict[str, Any], slots: list[str]) -> dict[str, Any]:
    return functools.reduce(operator.getitem, slots, options)


def _without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Nor checksums, which the sweep's `sources` cover."""
    return {k: x for k, x in options.items() if k not in names and not k.endswith("_checksum")}


def _texts(configurations: list[dict[str, Any]]) -> set[str]:
    return {x for one in configurations for x in one.values() if isinstance(x, str)}


def _abridged(seeds: list[int]) -> str:
    is_short = len(seeds) <= _MOST_SEEDS_SHOWN
    return str(seeds) if is_short else f"[{seeds[0]}, {seeds[1]}, ..., {seeds[-1]}]"
