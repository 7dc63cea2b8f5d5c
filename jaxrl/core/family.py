"""A kind of problem, and all that the runner, the reports and the command line need of it."""

import dataclasses
import importlib
from collections.abc import Callable, Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxrl.core.errors import ConfigError
from jaxrl.core.policy import Policy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Each module defines `FAMILY`, and is imported when that is first asked for.
_MODULES = {
    "control": "jaxrl.rl.family",
    "mean_field": "jaxrl.mean_field.family",
    "tabular": "jaxrl.risk.family",
    "text": "jaxrl.llm.family",
    "corpus": "jaxrl.llm.pretraining.family",
}
DEFAULT = next(iter(_MODULES))
"""That of a problem whose description has no entry `family`."""

_registered: dict[str, "Family"] = {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalRequest:
    """What `jaxrl eval` asks of one run.

    Attributes:
      episodes: How many episodes, examples or other cases to score.
      metric: The run's `score_metric`.
      options: The algorithm's, as `config.json` has them, with the run's swept values.
      policy_changes: The options of the policy that flags have changed.
      settings: What the flags of a language model give, as keywords of `llm.score_model`.
    """

    episodes: int
    seed: int
    deterministic: bool
    metric: str
    options: Mapping[str, Any]
    policy_changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scores:
    """Those of one saved policy.

    Attributes:
      metrics: By the names under which training logs them.
      heading: What was measured, for the table of all runs.
      by_episode: Lists with an entry for each episode, which `--json` prints.
      replies: A language model's `ModelScores`, which `--out` keeps.
    """

    metrics: Mapping[str, float]
    heading: str
    by_episode: Mapping[str, list[float]] = dataclasses.field(default_factory=dict)
    replies: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class SnapshotFigure:
    """A section of the report, which draws an array from each configuration's last evaluation."""

    snapshot: str
    title: str
    description: str
    draw: Callable[[np.ndarray], "Figure"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A problem belongs to the family that the entry `family` of its description names.

    Attributes:
      name: That entry.
      score: `(policy, problem, request)`, for `jaxrl eval`.
      package: Where its algorithms and its `evaluate` are, for error messages.
      tasks: The module whose `TASKS` maps names to what makes the built-in problems.
      title: Their heading in `jaxrl list`, if it is not "NAME tasks".
      episode: `(policy, problem, seed=, deterministic=)` gives the steps that `play` renders.
      render: `(problem, env_state, size)` draws one of them, if problems have no `render`.
      step_seconds: How long a video shows a step, unless the problem has its own `step_seconds`.
      example_observation: `(policy, problem)` gives the shapes for which a policy is exported.
      unseen: `(problem, the algorithm's options)` gives the problem on which a best policy is
        scored. If training always evaluates on the same cases, which then choose that policy, it
        must evaluate on others.
      data_task: The built-in task that `--data` makes for its algorithms, as the option `path`.
      scored_data: `(path)` gives the options with which that task evaluates on all of the data.
      file_options: The options of its tasks that name data files, which may move.
      code_options: Those that name the user's code, which a stored run cannot choose. Each has the
        error that asks for it again, where `{}` is the stored value.
      x_axis: What learning curves are drawn against.
      x_label: The unit of that.
      log_scale: The metrics that are drawn on a logarithmic scale.
      metric_ranges: The bounds of those metrics that have the same ones on every problem.
      fault_counts: Words for the counts that a score should not be read without, by metric.
      companion_metrics: The console and the table of final scores show the first of these that a
        run logs beside its score, unless the score is one of them.
      figures: Further sections of the report.
    """

    name: str
    score: Callable[[Policy, Any, EvalRequest], Scores]
    package: str = "jaxrl"
    tasks: str | None = None
    title: str | None = None
    episode: Callable[..., Iterator[Any]] | None = None
    render: Callable[[Any, Any, int], np.ndarray] | None = None
    step_seconds: float = 0.1
    example_observation: Callable[[Policy, Any], Any] | None = None
    unseen: Callable[[Any, Mapping[str, Any]], Any] = lambda problem, options: problem
    data_task: str | None = None
    scored_data: Callable[[str], Mapping[str, Any]] = lambda path: {"path": path}
    file_options: tuple[str, ...] = ()
    code_options: Mapping[str, str] = dataclasses.field(default_factory=dict)
    x_axis: Literal["step", "iteration"] = "step"
    x_label: str = "environment steps"
    log_scale: tuple[str, ...] = ()
    metric_ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    fault_counts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    companion_metrics: tuple[str, ...] = ()
    figures: tuple[SnapshotFigure, ...] = ()

    def companion(self, score_metric: str, logged: Container[str]) -> str | None:
        """The metric to show beside a score, if there is one."""
        names = () if score_metric in self.companion_metrics else self.companion_metrics
        return next((name for name in names if name in logged), None)

    def built_in_tasks(self) -> Mapping[str, Any]:
        """What makes each, by name."""
        return importlib.import_module(self.tasks).TASKS if self.tasks else {}


def register_family(family: Family) -> None:
    """Adds one of your own, or replaces it."""
    if family.name in (*_MODULES, "all"):
        raise ConfigError(f"{family.name!r} is taken by jaxrl. Give your family another name.")
    _registered[family.name] = family


def family_names() -> tuple[str, ...]:
    """Ours, then the user's. It imports none."""
    return *_MODULES, *_registered


def find_family(name: Any) -> Family:
    """An unknown name gives the default, since an environment may have an attribute `family`."""
    if str(name) in _registered:
        return _registered[name]
    family: Family = importlib.import_module(_MODULES.get(str(name), _MODULES[DEFAULT])).FAMILY
    return family


def family_of(problem: Any) -> Family:
    """That of a problem, or of its description."""
    if hasattr(type(problem), "describe"):
        problem = problem.describe()
    return find_family(problem.get("family") if isinstance(problem, Mapping) else DEFAULT)
