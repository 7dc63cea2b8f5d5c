"""What a run's `config.json` says of its task and of its method, in a form that compares."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from jaxrl.core.behaviour.comparison import SECTION, changes
from jaxrl.core.behaviour.fingerprints import without_addresses
from jaxrl.core.problem import MADE_WITH, TASK_PREFIX
from jaxrl.core.score_ranges import stated_range
from jaxrl.storage.result import SweepResult

# How a task is simulated or rendered belongs to the method. What distracts from it does not.
_OF_THE_SIMULATION = ("physics", "legacy_physics", "solver", "solver_changes")
_OF_THE_READING = "legacy_rows"  # The checksums of the examples show whether it matters.
_OF_THE_SCENE = "background_discs"
_SECTIONS_OF_OPTIONS = ("dynamics", "options", MADE_WITH, "pixels")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Those of one configuration of a sweep. A task's option looks alike, set or swept."""

    config: dict[str, Any]
    overrides: dict[str, Any]
    task: dict[str, Any]
    method: dict[str, Any]
    """The algorithm's options, the budget, the engine, the camera, the precision and the start."""

    @classmethod
    def of(cls, result: SweepResult, overrides: dict[str, Any]) -> "Settings":
        """`overrides` are the values that the sweep gave it."""
        config = result.config
        task, simulation = _split_task(without_addresses(config["env"]), overrides)
        options = _flattened(without_addresses(config["algorithm"]))
        for name, value in _swept(overrides, of_task=False).items():
            options = {x: y for x, y in options.items() if not f"{x}.".startswith(f"{name}.")}
            options |= _flattened({name: value})
        metric = config["score_metric"]
        task |= {"metric": metric, "minimized": config["minimizes_score"]}
        task |= {x: options[x] for x in config["score_options"] if x in options}
        budget = {x: config[x] for x in ("steps", "iterations") if config.get(x) is not None}
        method = options | budget | simulation | {"precision": _precision(config)}
        method |= {"weights": "best"} if result.is_best else {}
        if start := config.get("init_from"):
            method.pop("starts_trained", None)  # It says no more than `init_from` does.
            method["init_from"] = PurePath(start["source"] or "policy").name
            method["critic_warmup_steps"] = start["critic_warmup_steps"]
        return cls(config=config, overrides=overrides, task=task, method=method)

    @property
    def task_name(self) -> str:
        """Without its options."""
        return str(self.config["env"]["name"])

    @property
    def algorithm(self) -> str:
        """Its name, which tells a start from trained weights from a random one."""
        return str(self.config["algorithm"]["name"]) + " fine-tuned" * ("init_from" in self.config)

    @property
    def swept(self) -> dict[str, Any]:
        """The values that a sweep gave the algorithm."""
        return _swept(self.overrides, of_task=False)

    @property
    def method_name(self) -> tuple[str, ...]:
        """The algorithm, and each of those values."""
        return self.algorithm, *assignments(dict(sorted(self.swept.items())))

    def value_of(self, name: str) -> Any:
        """That of an option by its name in a sweep, whether this configuration names it or not."""
        if name in self.overrides:
            return self.overrides[name]
        known = self.task | self.method if name.startswith(TASK_PREFIX) else self.method
        name = name.removeprefix(TASK_PREFIX)
        parts = {x[len(name) + 1 :]: y for x, y in known.items() if x.startswith(f"{name}.")}
        return known.get(name, parts or None)

    def task_changes(self, other: "Settings") -> list[str]:
        """What makes them two tasks, although their `task` settings are equal."""
        first, second = (without_addresses(x.config["env"]) for x in (self, other))
        found = self._moved_files(other, "env")
        if self.config["built_in_task"] != other.config["built_in_task"]:
            found.append("only one is built in")
        if not _last_equally_long(first, second) and "episode_length" not in self.task:
            found.append("the length of an episode")
        ranges = {stated_range(x.config, self.task["metric"]) for x in (self, other)} - {None}
        if len(ranges) > 1:
            found.append("the range of its score")
        # Another engine or option changes the recorded model of the same task.
        if first | {"model": None} == second | {"model": None} and first != second:
            found.append("its model")
        # Fingerprints are the same on every engine and camera, but not under another solver.
        if all(first.get(x) == second.get(x) for x in ("solver_changes", "legacy_physics")):
            found += changes(self.config, other.config, only="task")
        return found

    def code_changes(self, other: "Settings") -> list[str]:
        """What differs in the user's own code for the algorithm, whatever the tasks."""
        first, second = (x.config.get(SECTION) for x in (self, other))
        if not (first and second):
            return []
        return changes({SECTION: first | {"tasks": []}}, {SECTION: second | {"tasks": []}})

    def run_changes(self, other: "Settings") -> list[str]:
        """What makes them two experiments, although all their settings are equal."""
        found = changes(self.config, other.config) + self._moved_files(other, "algorithm")
        starts = [x.config.get("init_from") for x in (self, other)]
        if all(starts) and not _start_alike(*starts):
            found.append("they were fine-tuned from different weights")
        return found

    def _moved_files(self, other: "Settings", section: str) -> list[str]:
        """Only fingerprints can show that a file in another place is the same file."""
        if self.config.get(SECTION) and other.config.get(SECTION):
            return []
        first, second = (_addresses(x.config[section]) for x in (self, other))
        return [name for name in differing([first, second]) if name in first and name in second]


def assignments(values: Mapping[str, Any]) -> list[str]:
    """Each as `name=value`."""
    return [
        f"{name}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for name, value in values.items()
    ]


def format_overrides(overrides: Mapping[str, Any]) -> str:
    """Swept values as `name=value`."""
    return " ".join(assignments(overrides))


def differing(settings: list[dict[str, Any]]) -> list[str]:
    """The names whose values are not the same in all."""
    names = sorted({name for one in settings for name in one})
    return [x for x in names if any(one.get(x) != settings[0].get(x) for one in settings)]


def _start_alike(first: Any, second: Any) -> bool:
    """A source may have been trained further between two uses, which its hashes show."""
    if any(first[name] != second[name] for name in ("source", "kind", "runs")):
        return False
    ours, theirs = ({x: y["sha256"] for x, y in one["seeds"].items()} for one in (first, second))
    # Only a run directory has weights of its own for each seed, so that none need be in both.
    is_by_seed = first["source"] and first["kind"] == "run"
    if first["shared"] or second["shared"] or not is_by_seed:
        return not set(ours.values()).isdisjoint(theirs.values())
    return all(ours[seed] == theirs[seed] for seed in ours.keys() & theirs.keys())


def _addresses(settings: dict[str, Any]) -> dict[str, Any]:
    blanked = _flattened(without_addresses(settings))
    return {name: x for name, x in _flattened(settings).items() if blanked.get(name) != x}


def _split_task(env: dict[str, Any], overrides: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """The settings that make it another task, and those that belong to the method."""
    camera = env.get("pixels", {}).keys() - {_OF_THE_SCENE}
    if "physics" in env and "model" in env:  # Both depend on the method, too: see `task_changes`.
        env = {name: x for name, x in env.items() if name not in ("model", "episode_length")}
    env = dict(env)
    for section in _SECTIONS_OF_OPTIONS:
        if isinstance(env.get(section), dict):
            env |= env.pop(section)
    env.pop(_OF_THE_READING, None)
    env |= {x.removeprefix(TASK_PREFIX): y for x, y in _swept(overrides, of_task=True).items()}
    env = {name: _plain(x) for name, x in env.items() if (name, x) != (_OF_THE_SCENE, 0)}
    of_method = {x: env.pop(x) for x in (*_OF_THE_SIMULATION, *sorted(camera)) if x in env}
    return _flattened(env), _flattened(of_method)


def _last_equally_long(*tasks: dict[str, Any]) -> bool:
    """In the task's own steps, of which a camera's last action may repeat fewer."""
    repeats = [task.get("pixels", {}).get("action_repeat", 1) for task in tasks]
    ends = [task.get("episode_length", 0) * x for task, x in zip(tasks, repeats, strict=True)]
    return bool(min(ends) > max(end - x for end, x in zip(ends, repeats, strict=True)))


def _precision(config: dict[str, Any]) -> str:
    """JAX's default for products is another on each kind of device."""
    found = {
        f"{'x64' if x.get('x64') else 'x32'}/{x.get('matmul_precision')}/{x.get('platform')}"
        for x in config.get("machines", ())
    }
    return "+".join(sorted(found))


def _plain(value: Any) -> Any:
    """One spelling of 2, 2.0 and [2.0]."""
    if isinstance(value, list):
        return _plain(value[0]) if len(value) == 1 else list(map(_plain, value))
    is_whole = isinstance(value, float) and math.isfinite(value) and value.is_integer()
    return int(value) if is_whole else value


def _swept(overrides: dict[str, Any], *, of_task: bool) -> dict[str, Any]:
    return {name: x for name, x in overrides.items() if name.startswith(TASK_PREFIX) == of_task}


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        path = prefix + name
        flat |= _flattened(value, f"{path}.") if isinstance(value, dict) else {path: value}
    return flat
