"""Whether a command continues a stored run, and if not, what has changed."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.core import Algorithm, ConfigError, StorageError
from jaxrl.core.behaviour import comparison
from jaxrl.core.behaviour.fingerprints import without_addresses
from jaxrl.core.config import plans_of
from jaxrl.core.differences import ABSENT, Difference, differences
from jaxrl.core.problem import TASK_PREFIX
from jaxrl.core.record import type_name
from jaxrl.runner.plan import sources
from jaxrl.runner.plan.budget import Budget
from jaxrl.runner.plan.growth import Growth
from jaxrl.storage import migrations
from jaxrl.storage.history import History

_FIXED_SECTIONS = ("algorithm", "env", "sweep")
_PRECISION = {"matmul_precision": "JAX_DEFAULT_MATMUL_PRECISION", "x64": "JAX_ENABLE_X64"}
_MOST_CHANGES_SHOWN = 12
_logger = logging.getLogger("jaxrl")


def as_recorded(algorithm: Algorithm, stored: dict[str, Any] | None) -> Algorithm:
    """Gives the options that were left open the fixed values that a stored run has for them."""
    if stored is None or stored["algorithm"].get("type") != type_name(type(algorithm)):
        return algorithm
    recorded = migrations.upgraded(stored)["algorithm"]
    fitted = (stored.get("schedule") or {}).get("options", ())
    kept = [name for name in algorithm.derived_options if getattr(algorithm, name) is None]
    kept += [name for name in plans_of(algorithm) if name not in fitted]
    return algorithm.replace(**{name: recorded[name] for name in kept}) if kept else algorithm


def budget_of_schedules(
    algorithm: Algorithm, problem: Any, budget: Budget, stored: dict[str, Any] | None
) -> Budget:
    """A fresh run's own, and the first budget of a run that is extended."""
    if not (plans_of(algorithm) and stored and (schedule := stored.get("schedule"))):
        return budget
    first = Budget(steps=schedule["steps"], iterations=schedule["iterations"], eval_every=None)
    steps = algorithm.steps_on(problem)
    if budget.total_iterations(steps) < first.total_iterations(steps):
        recorded = ", ".join(f"{x}={stored['algorithm'].get(x)}" for x in plans_of(algorithm))
        advice = "" if schedule["varied"] else f" To stop part of the way, set {recorded}."
        unit = "steps" if first.steps else "iterations"
        raise ConfigError(
            f"This run's schedule was made for {schedule[unit]:,} {unit}, more than this budget. "
            f"Raise the budget, or use another workdir.{advice}"
        )
    return first


def continued(
    history: History, growth: Growth | None, config: dict[str, Any], assume_unchanged: bool
) -> dict[str, Any]:
    """`config`, with the stored sweep's machines and warnings. It must continue that sweep."""
    path = history.directory.path
    if history.config != (growth and growth.stored):
        raise StorageError(f"Another command has just trained in {path}. Repeat this one.")
    if growth is None:
        history.check_no_foreign_files()
        return config
    stored, shared = growth.comparable(config, history.started_runs)
    changes = [*changed_settings(stored, shared), *growth.losses(history.started_runs)]
    if changes:
        raise ConfigError(
            f"{path} holds a run with other settings:\n  " + "\n  ".join(changes) + "\n"
            "To continue it, repeat the earlier settings or give `jaxrl train` only its --workdir. "
            "To start again, use another workdir or overwrite it."
        )
    _announce_moves(stored, config)
    _check_precision(path, stored, config)
    # Beside the new fingerprint, since there may be no further checkpoint to hold them.
    texts = stored.get("warnings", []) + _check_behaviour(path, stored, shared, assume_unchanged)
    machines = stored["machines"] + [x for x in config["machines"] if x != stored["machines"][-1]]
    return config | {"machines": machines} | ({"warnings": texts} if texts else {})


def changed_settings(stored: dict[str, Any], config: dict[str, Any]) -> Iterator[str]:
    """An option that the stored run lacks counts as the value that gives its old behaviour."""
    moved, upgraded = sources.moves(stored, config), migrations.upgraded(stored, config)
    for section in (x for x in _FIXED_SECTIONS if stored[x] != config[x]):
        pair = upgraded[section], config[section]
        if comparison.SECTION in stored:  # What is in a file is compared, and not where it is.
            pair = without_addresses(pair[0]), without_addresses(pair[1])
        for change in differences((section,), *pair):
            is_newer = change.old is not ABSENT and _lacks(stored, change.path)
            if change.path not in moved:
                yield f"{change} ({_advice(change)})" if is_newer else str(change)
    yield from sources.changes(stored, config)
    was, now = (one.get("schedule") or {} for one in (stored, config))
    for name in set(was.get("varied", ())).difference(now.get("options", ())):
        yield f"algorithm.{name}: each configuration has a value of its own, so leave it unset"


def _check_behaviour(
    path: Path, stored: dict[str, Any], config: dict[str, Any], assume_unchanged: bool
) -> list[str]:
    """Refuses a run whose task or algorithm does something else now, or returns a warning of it."""
    changes = comparison.changes(migrations.upgraded(stored, config), config)
    changes += migrations.corrected_physics(stored, config)
    changes += migrations.corrected_checkers(stored, config)
    if not changes:
        return []
    if (hidden := len(changes) - _MOST_CHANGES_SHOWN) > 1:
        changes[_MOST_CHANGES_SHOWN:] = [f"and {hidden} more"]
    if not assume_unchanged:
        raise ConfigError(
            f"{path} holds a run of other code or data:\n  " + "\n  ".join(changes) + "\n"
            "Undo that to continue it, or use another workdir. If no result can depend on it, say "
            "so with assume_unchanged, which reports then show."
        )
    text = f"Training went on after changes that were said to have no effect: {'; '.join(changes)}"
    _logger.warning(text)
    return [text]


def _check_precision(path: Path, stored: dict[str, Any], config: dict[str, Any]) -> None:
    """Refuses to continue a run in another precision."""
    old, new = stored["machines"][-1], config["machines"][-1]
    # A CPU multiplies in full precision by default, which other devices must be asked for.
    full = {x["matmul_precision"] for x in (old, new) if x["platform"] != "cpu"} == {"highest"}
    is_kept = full and old["platform"] != new["platform"]
    for name, variable in _PRECISION.items():
        if old[name] != new[name] and not (is_kept and name == "matmul_precision"):
            remedy = "Unset" if old[name] in ("default", False) else "Set"
            value = f"={str(old[name]).lower()}" if remedy == "Set" else ""
            raise ConfigError(
                f"{path} holds a run in another precision: "
                f"{Difference((name,), old[name], new[name])}. {remedy} {variable}{value} to "
                "continue it, or use another workdir."
            )


def _announce_moves(stored: dict[str, Any], config: dict[str, Any]) -> None:
    """Another device or version rounds differently, which changes no problem."""
    moves = differences(("machine",), stored["machines"][-1], config["machines"][-1])
    if listed := "; ".join(str(move) for move in moves if move.path[1] not in _PRECISION):
        _logger.warning("Results may now differ from an unbroken run's: %s", listed)


def _lacks(stored: Any, path: tuple[str | int, ...]) -> bool:
    for key in path:
        if isinstance(stored, dict) and key not in stored:
            return True
        stored = stored[key]
    return False


def _advice(change: Difference) -> str:
    section, *names = map(str, change.path)
    value = json.dumps(change.old, separators=(",", ":"))
    if section == "algorithm":
        remedy = f"set {'.'.join(names)}={value}"
    elif section == "env":  # After the entry that holds the options, if the task has one.
        remedy = f"set {TASK_PREFIX}{'.'.join(names[1:] or names)}={value}"
    else:
        remedy = f"give that value of {names[0]} {'.'.join(names[2:])}={value}"
    return f"the run is older than this option, so {remedy}"
