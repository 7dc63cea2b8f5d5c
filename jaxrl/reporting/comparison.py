"""Methods compared across tasks, on scores brought to one scale (Agarwal et al., 2021)."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.errors import unknown_name
from jaxrl.problem import MADE_WITH, TASK_PREFIX
from jaxrl.reporting import statistics
from jaxrl.reporting.groups import Group, format_overrides
from jaxrl.reporting.statistics import Estimate, Probability

Bounds = tuple[float, float]
ANY_TASK = ""

# How a task is simulated or filmed belongs to the method. What distracts from it does not.
_OF_THE_SIMULATION = ("physics", "model", "solver", "solver_changes")
_OF_THE_SCENE = "background_discs"
_SECTIONS_OF_OPTIONS = ("dynamics", "options", MADE_WITH, "pixels")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The methods that were trained on several tasks, on the tasks that all of them share."""

    bounds: dict[str, Bounds]
    """For each task, the scores that count as 0 and as 1."""
    scores: dict[str, list[np.ndarray]]
    """For each method and task, those of its seeds on that scale. A diverged one has the lowest."""
    left_out: list[str]

    def interquartile_means(self) -> dict[str, Estimate]:
        """By method."""
        return {x: statistics.interquartile_mean_of_tasks(one) for x, one in self.scores.items()}

    def profile(self, method: str) -> dict[float, Probability]:
        """The share of runs above a score, at every score where it changes and at both ends."""
        everything = np.concatenate([x for tasks in self.scores.values() for x in tasks])
        ends = min(everything.min(), 0) - 0.02, max(everything.max(), 1) + 0.02
        thresholds = np.unique([*ends, *np.concatenate(self.scores[method])])
        return {float(x): statistics.share_above(self.scores[method], x) for x in thresholds}

    def improvements(self) -> dict[tuple[str, str], Probability]:
        """For each pair of methods, the chance that the one with the higher IQM beats the other."""
        means = self.interquartile_means()
        ranked = sorted(means, key=lambda method: -means[method].value)
        return {
            (a, b): statistics.probability_of_improvement(self.scores[a], self.scores[b])
            for a, b in itertools.combinations(ranked, 2)
        }


def compare(groups: Sequence[Group], bounds: Mapping[str, Bounds]) -> Comparison | None:
    """None unless some method has ended on several tasks. `bounds` replace those of the data."""
    known = {group.result.config["env"]["name"] for group in groups}
    for name in bounds.keys() - known - {ANY_TASK}:
        raise unknown_name("task in the bounds", name, known)
    groups = [x for x in groups if any(run.status != "unfinished" for run in x.runs)]
    tasks = _task_names(groups)
    cells: dict[str, dict[str, list[Group]]] = collections.defaultdict(dict)
    for group, task, method in zip(groups, tasks, _method_names(groups, tasks), strict=True):
        cells[method].setdefault(task, []).append(group)
    broad = {method: found for method, found in cells.items() if len(found) > 1}
    shared = [x for x in dict.fromkeys(tasks) if broad and all(x in y for y in broad.values())]
    if len(shared) < 2:
        return None
    scales = {}
    for task in shared:
        of_task = [group for found in broad.values() for group in found[task]]
        given = bounds.get(of_task[0].result.config["env"]["name"], bounds.get(ANY_TASK))
        scales[task] = given or _seen_bounds(of_task)
    scores = {x: [_normalized(y[task], scales[task]) for task in shared] for x, y in broad.items()}
    lowest = min(0, *(np.nan_to_num(x).min() for one in scores.values() for x in one))
    return Comparison(
        bounds=scales,
        scores={x: [np.nan_to_num(y, nan=lowest) for y in one] for x, one in scores.items()},
        left_out=[x for x in (*cells, *dict.fromkeys(tasks)) if x not in (*broad, *shared)],
    )


def _seen_bounds(groups: Sequence[Group]) -> Bounds:
    """The worst and the best of all scores before and after training."""
    metric = groups[0].score_metric
    seen = [score for group in groups for score in group.scores]
    first_rows = [row for group in groups for row in group.rows if row["step"] == 0]
    seen += [row[metric] for row in first_rows if row.get(metric) is not None]
    low, high = min(seen, default=0.0), max(seen, default=0.0)
    return (high, low) if groups[0].result.config.get("minimizes_score") else (low, high)


def _normalized(groups: Sequence[Group], bounds: Bounds) -> np.ndarray:
    """Directories with the same settings are pooled, and a seed that they share counts once."""
    metric, (worst, best) = groups[0].score_metric, bounds
    ended = {x.seed: x for group in groups for x in group.runs if x.status != "unfinished"}
    scores = np.array([run.final.get(metric, np.nan) for run in ended.values()], float)
    return (scores - worst) / (best - worst or 1)


def _task_names(groups: Sequence[Group]) -> list[str]:
    names = [group.result.config["env"]["name"] for group in groups]
    settings = [_env_settings(group)[0] | {"metric": group.score_metric} for group in groups]
    return _told_apart(names, [""] * len(names), settings)


def _env_settings(group: Group) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that make it another task, and those of the method. Set and swept ones look alike."""
    env = dict(group.result.config["env"])
    camera = env.get("pixels", {}).keys() - {_OF_THE_SCENE}
    if env.keys() & {"dynamics", MADE_WITH}:
        env.pop("model", None)  # It only repeats them.
    if "model" in group.result.config["env"]:
        env.pop("episode_length", None)  # A camera's repeats change it.
    for section in _SECTIONS_OF_OPTIONS:
        env |= env.pop(section, {})
    env |= {x.removeprefix(TASK_PREFIX): y for x, y in _overrides(group, True).items()}
    env = {name: _plain(x) for name, x in env.items() if (name, x) != (_OF_THE_SCENE, 0)}
    of_method = {x: env.pop(x) for x in (*_OF_THE_SIMULATION, *camera) if x in env}
    return dict(_flattened(env)), dict(_flattened(of_method))


def _plain(value: Any) -> Any:
    """One spelling of 2, 2.0 and [2.0]."""
    if isinstance(value, list):
        return _plain(value[0]) if len(value) == 1 else list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _method_names(groups: Sequence[Group], tasks: Sequence[str]) -> list[str]:
    """Presets differ from task to task, so only differences within a task tell methods apart."""
    names, settings = [], []
    for group in groups:
        config, swept = group.result.config, _overrides(group, False)
        names.append(f"{config['algorithm']['name']} {format_overrides(swept)}".strip())
        budget = {name: config.get(name) for name in ("steps", "iterations")}
        settings.append(dict(_flattened(config["algorithm"])) | budget | swept)
        settings[-1] |= _env_settings(group)[1]
    return _told_apart(names, tasks, settings)


def _told_apart(
    names: Sequence[str], scopes: Sequence[str], settings: Sequence[dict[str, Any]]
) -> list[str]:
    """Adds to a name the settings in which its bearers differ within any scope."""
    first: dict[tuple[str, str], dict[str, Any]] = {}
    telling: dict[str, set[str]] = collections.defaultdict(set)
    for name, scope, own in zip(names, scopes, settings, strict=True):
        other = first.setdefault((name, scope), own)
        telling[name] |= {key for key in {*own, *other} if own.get(key) != other.get(key)}
    return [
        f"{name} {format_overrides({x: own[x] for x in sorted(telling[name]) if x in own})}".strip()
        for name, own in zip(names, settings, strict=True)
    ]


def _overrides(group: Group, of_task: bool) -> dict[str, Any]:
    overrides = group.runs[0].overrides
    return {name: x for name, x in overrides.items() if name.startswith(TASK_PREFIX) == of_task}


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
