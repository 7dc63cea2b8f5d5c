"""What `--set`, `--sweep` and `--sweep_file` change in an algorithm and its task."""

import collections
import dataclasses
import json
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from jaxrl.core import Algorithm, Config, ConfigError
from jaxrl.core.problem import TASK_PREFIX
from jaxrl.experiments.cli import parsing, tasks
from jaxrl.runner.plan import sweep as sweeps

_LARGEST_FILE = 32_000_000
_EXAMPLE = '[{"gamma": 0.9}, {"learning_rate": 1e-3, "env.mass": 2}]'

Grid = dict[str, list[Any]]
Listed = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Changes:
    """In a sweep, the task's options have their prefix."""

    options: dict[str, Any]
    task_options: dict[str, Any]
    sweep: Grid | Listed

    @classmethod
    def of(
        cls,
        values: flags.FlagValues,
        settings: Sequence[str],
        algorithm: Algorithm,
        task: Any,
        pixels: Config | None,
    ) -> "Changes":
        """`settings` are values of `--set`. A file's configurations take each of `--sweep`."""
        types, is_open = tasks.option_types(task, pixels)
        task_flags = types, is_open, vars(algorithm)
        task_options, assignments = parsing.parse_task_flags("set", settings, *task_flags)
        task_grid, swept = parsing.parse_task_flags("sweep", values.sweep or [], *task_flags)
        options = parsing.parse_settings(algorithm, assignments)
        grid = parsing.parse_sweep(algorithm, swept)
        if both := sorted(
            (options.keys() & grid.keys()) | (task_options.keys() & task_grid.keys())
        ):
            raise ConfigError(f"{both[0]} is given to both --set and --sweep.")
        grid |= {TASK_PREFIX + name: tasks.as_typed(name, x) for name, x in task_grid.items()}
        if values.sweep_file is None:
            return cls(options=options, task_options=task_options, sweep=grid)
        listed = _read_list(values.sweep_file, types.keys() - vars(algorithm).keys())
        if both := sorted({name for entry in listed for name in entry if name in grid}):
            raise ConfigError(f"{both[0]} is given to both --sweep and --sweep_file.")
        combinations = sweeps.entries(grid, len(listed))
        sweep = [entry | more for entry in listed for more in combinations]
        return cls(options=options, task_options=task_options, sweep=sweep)


def _read_list(name: str, of_task: Container[str]) -> Listed:
    """`of_task` are the options that are the task's even without their prefix."""
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise ConfigError(f"It is larger than the limit, {_LARGEST_FILE:,} bytes")
        listed = json.loads(content, object_pairs_hook=_without_repeats)
        if not (listed and isinstance(listed, list) and all(isinstance(x, dict) for x in listed)):
            raise ConfigError(f"It must hold a list of configurations, such as {_EXAMPLE}")
        return [
            _without_repeats([(TASK_PREFIX * (k in of_task) + k, x) for k, x in _dotted(entry)])
            for entry in listed
        ]
    except OSError as error:
        raise ConfigError(f"Could not read --sweep_file={name}: {error.strerror}.") from error
    except ConfigError as error:
        raise ConfigError(f"--sweep_file={name} cannot be used. {error}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"--sweep_file={name} is not valid JSON: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in collections.Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ConfigError(f"A configuration gives {name} twice")
    return dict(pairs)


def _dotted(options: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, parsing.as_tuples(value)
