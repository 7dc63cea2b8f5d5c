"""A comparison of methods for language models, which all begin with one tiny model from SFT."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jaxrl
from jaxrl import envs, llm
from jaxrl.core import ConfigError, JaxrlError, describe as describe_config
from jaxrl.envs.registry import default_options
from jaxrl.envs.text.factory import Generated
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.training import train
from jaxrl.storage.paths import model_path

# Without qk_norm, a model this small takes many times as long to learn sums.
ARCHITECTURE = llm.Architecture(mlp_size=128, qk_norm=True)
# Biases and faster rotations let a head attend by position alone, as denoising and long sums need.
POSITIONAL = ARCHITECTURE.replace(qkv_bias=True, rotary_base=20.0)
_SMOKE_SIZES = {"train_size": 64, "held_out_size": 16}
_PATIENCE = 4


def course(
    task: str, iterations: int, task_options: dict[str, Any], kind: Any = llm.SFT, **options: Any
) -> Condition:
    """Supervised training from scratch."""
    usual: dict[str, Any] = {"batch_size": 64, "learning_rate": 2e-3, "ramp_steps": 6_400}
    sft = kind(**usual | {"architecture": ARCHITECTURE} | options, eval_examples=64)
    steps = iterations * sft.batch_size
    return compare(task, {"Start": sft}, steps, 1, evaluations=1, task_options=task_options)[0]


def at_scale(condition: Condition, scale: str) -> Condition:
    """A condition is written for the `cpu` scale."""
    if scale == "paper":
        raise ConfigError(
            "This method has no paper scale, since jaxrl does not have the paper's data. "
            "`jaxrl train` runs it on your own, with any model."
        )
    if scale == "cpu":
        return condition
    sizes = _SMOKE_SIZES if isinstance(default_options(condition.task), Generated) else {}
    return condition.replace(
        algorithm=condition.algorithm.replace(eval_examples=8),
        task_options=condition.task_options | sizes,
        steps=2 * condition.algorithm.steps_per_iteration,
        num_seeds=min(condition.num_seeds, 2),
        evaluations=2,
    )


def trained_models(conditions: Sequence[Condition], options: Options) -> list[str]:
    """The folder of each condition's first seed, which is trained unless it is there."""
    models = [model_path(condition.directory(options.workdir), 0) for condition in conditions]
    missing = [one for one, model in zip(conditions, models, strict=True) if not model.exists()]
    train([at_scale(one, options.scale) for one in missing], options)
    return [*map(str, models)]


def _held_out_reward(policy: llm.LanguagePolicy, task: llm.TextTask) -> float:
    return llm.evaluate(policy, task)["eval/reward"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Readiness:
    """Ends a course by its score, since when that begins to rise differs between machines."""

    at_least: float
    lesson_iterations: int = 10
    """How many are added while the score is lower."""
    score: Callable[[Any, llm.TextTask], float] = _held_out_reward

    def teach(self, condition: Condition, options: Options) -> None:
        """For the condition's own steps at least, and continuing what the workdir holds."""
        most_steps, folder = _PATIENCE * condition.steps, condition.directory(options.workdir)
        if (folder / "config.json").exists():
            condition = condition.replace(steps=jaxrl.load_result(folder).config["steps"])
        task: Any = envs.make(condition.task, **condition.task_options)
        lesson = self.lesson_iterations * condition.algorithm.steps_per_iteration
        while self.score(train([condition], options)[0][1].policy(0), task) < self.at_least:
            if condition.steps >= most_steps:
                raise JaxrlError(
                    f"The starting model has not learnt {condition.task} "
                    f"in {condition.steps:,} steps."
                )
            condition = condition.replace(steps=condition.steps + lesson)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """The smoke scale keeps the first condition and the last."""

    start: Condition
    readiness: Readiness | None = None
    compared: Sequence[Condition]
    series: Sequence[str] = ()
    """The metrics whose curves are stored, besides that of `metric` as `returns`."""
    metric: str = "eval/reward"
    shrink: Callable[[Any], Any] = lambda algorithm: algorithm
    """What else a condition's algorithm needs at the smoke scale."""
    side_by_side: bool = False
    """In one process, conditions share what they compile, which may be most of their time."""

    def conditions(self, scale: str) -> list[Condition]:
        """Without their starting model, whose path depends on the workdir."""
        chosen = self.compared
        if scale != "cpu":
            chosen = [
                x.replace(algorithm=self.shrink(x.algorithm)) for x in (chosen[0], chosen[-1])
            ]
        return [at_scale(condition, scale) for condition in chosen]

    def starting_model(self, options: Options) -> str:
        """Its folder. It is trained first, if it is not there."""
        if self.readiness and options.scale == "cpu":
            self.readiness.teach(self.start, options)
        return trained_models([self.start], options)[0]

    def measure(
        self,
        options: Options,
        prepare: Callable[[Any], Any] = lambda algorithm: algorithm,
        examine: Callable[[llm.LanguagePolicy], dict[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """`prepare` may give an algorithm other files of the workdir.

        `examine` measures each final policy, and the starting model, for the seed's `examined`.
        """
        model, listed = self.starting_model(options), self.conditions(options.scale)
        started = [x.replace(algorithm=prepare(x.algorithm.replace(model=model))) for x in listed]
        trained = train(started, options, self.side_by_side)
        start = at_scale(self.start, options.scale)
        taught = jaxrl.load_result(start.directory(options.workdir))
        return {
            "start": _describe(start, taught, "eval/loss", (), examine),
            "conditions": [
                _describe(one, result, self.metric, self.series, examine)
                for one, (_, result) in zip(listed, trained, strict=True)
            ],
        }


def _describe(
    condition: Condition, result: jaxrl.Result, metric: str, series: Sequence[str], examine: Any
) -> Described:
    """With the settings as they are written, which name no path."""
    algorithm = condition.algorithm
    metric = metric if any(metric in row for row in result.metrics) else algorithm.score_metric
    examined = examine and (lambda policy, seed: {"examined": examine(policy)})
    return describe(condition, result, metric, series=series, examine=examined) | {
        "algorithm": {"name": algorithm.label, **describe_config(algorithm)},
        "steps_per_iteration": algorithm.steps_per_iteration,
    }
