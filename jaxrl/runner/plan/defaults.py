"""A sweep over an option that other defaults follow, such as a language model's `lora_rank`."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl.core import Algorithm, override
from jaxrl.core.config import Planned, list_options
from jaxrl.core.defaults import Adaptive, unset_options
from jaxrl.core.problem import TASK_PREFIX
from jaxrl.runner.plan.sweep import MAX_RUNS, GridOrList, entries


def spelled_out(algorithm: Algorithm, sweep: GridOrList) -> tuple[Algorithm, GridOrList]:
    """The same runs, where each configuration names all in which it differs from the algorithm.

    So files and reports show the values that each used, and a stored sweep needs no default.
    """
    if not (isinstance(algorithm, Adaptive) and any(unset_options(algorithm))):
        return algorithm, sweep
    listed = entries(sweep := _rereadable(sweep))
    given = algorithm.replace()  # Its checkpoint may have been written since it was made.
    deciding = ({x: one[x] for x in given.deciding_options if x in one} for one in listed)
    # Only the algorithm's own schedules are recorded, so it must have any that a configuration has.
    bases = [given, *(given.replace(**x) for x in {repr(x): x for x in deciding}.values())]
    base = max(bases, key=lambda x: len(x.suitable_defaults(x)))
    implied = [_implied(given, base, entry) for entry in listed]
    return base, [x | y for x, y in zip(listed, implied, strict=True)] if any(implied) else sweep


def _rereadable(values: Any) -> Any:
    if isinstance(values, Mapping):
        return {name: _rereadable(x) for name, x in values.items()}
    return list(itertools.islice(values, MAX_RUNS + 1)) if isinstance(values, Iterator) else values


def _implied(given: Any, base: Algorithm, entry: dict[str, Any]) -> dict[str, Any]:
    configured = override(given, {k: x for k, x in entry.items() if not k.startswith(TASK_PREFIX)})
    own, common = ({x.name: x.value for x in list_options(one)} for one in (configured, base))
    names = {*unset_options(configured), *given.deciding_options}
    names -= {*entry, *configured.unused_options()}
    return {
        name: common[name] if isinstance(own[name], Planned) else own[name]
        for name in names
        # A slot that is swept has its whole config as its label.
        if name.partition(".")[0] not in entry and own[name] != common.get(name)
    }
