"""Makes a sweep again from what `config.json` says of it, with the values that flags add."""

import contextlib
from collections.abc import Callable, Container
from typing import Any

from absl import flags

from jaxrl.core import Algorithm, ConfigError, describe
from jaxrl.core.config import find_option
from jaxrl.core.problem import TASK_PREFIX
from jaxrl.experiments.cli import parsing
from jaxrl.experiments.cli.changes import Grid, Listed
from jaxrl.experiments.cli.stored_options import Rebuilder, shown
from jaxrl.runner.plan.growth import key_of
from jaxrl.runner.plan.sweep import entries


class StoredSweep:
    """Values that are code or credentials must all be given again, and those then replace them."""

    def __init__(
        self,
        recorded: Grid | Listed,
        algorithm: Algorithm | None,
        rebuilder: Rebuilder,
        values: flags.FlagValues,
    ) -> None:
        grids = [recorded] if isinstance(recorded, dict) else list(map(_as_grid, recorded))
        annotations = {x: _annotation(algorithm, x) for x in {y for grid in grids for y in grid}}

        def is_withheld(name: str, value: Any) -> bool:
            return rebuilder.needs_flag(name, value, annotations[name])

        withheld = {k for grid in grids for k in grid for x in grid[k] if is_withheld(k, x)}
        self._rebuilder, self._withheld = rebuilder, withheld
        self._sweep = _mapped(recorded, lambda k, x: x if k in withheld else rebuilder.value(k, x))
        swept = parsing.split("sweep", values.sweep or [])
        for name in () if values.sweep_file else sorted(withheld):
            if isinstance(recorded, list):
                rebuilder.ask_for("--sweep_file=FILE.json")
            elif not {name, name.removeprefix(TASK_PREFIX)} & swept.keys():
                typed = (shown(name, x) if is_withheld(name, x) else str(x) for x in recorded[name])
                rebuilder.ask_for(f"--sweep={name}={','.join(typed)}")

    def grown(self, given: Grid | Listed, unswept: Callable[[str], list[Any]]) -> Grid | Listed:
        """A grid gains values, and a list configurations. Those that it has may be given again.

        `unswept` gives the value that all runs have for an option that the grid lacks, if known.
        """
        recorded, given = self._sweep, _mapped(given, self._rebuilder.loaded)
        if isinstance(recorded, dict) and isinstance(given, dict):
            return recorded | {
                name: x
                if name in self._withheld
                else _joined(recorded.get(name) or unswept(name), x)
                for name, x in given.items()
            }
        if self._withheld:
            return given
        return _joined(entries(recorded), entries(given)) if given else recorded

    def replaced(self, given: Grid | Listed, fixed: Container[str]) -> Grid | Listed:
        """That of a new start. A grid keeps the options that are neither given nor `fixed`."""
        recorded, given = self._sweep, _mapped(given, self._rebuilder.loaded)
        if isinstance(recorded, dict) and isinstance(given, dict):
            return {name: x for name, x in recorded.items() if name not in fixed} | given
        return given or recorded


def _as_grid(entry: dict[str, Any]) -> Grid:
    return {name: [value] for name, value in entry.items()}


def _mapped(sweep: Grid | Listed, function: Callable[[str, Any], Any]) -> Grid | Listed:
    if isinstance(sweep, list):
        return [{name: function(name, x) for name, x in entry.items()} for entry in sweep]
    return {name: [function(name, x) for x in choices] for name, choices in sweep.items()}


def _annotation(algorithm: Algorithm | None, name: str) -> Any:
    with contextlib.suppress(ConfigError):  # It is the task's, or a whole nested config.
        return algorithm and find_option(algorithm, name).annotation
    return None


def _joined(old: list[Any], new: list[Any]) -> list[Any]:
    known = {key_of(describe(x)) for x in old}
    return old + [x for x in new if key_of(describe(x)) not in known]
