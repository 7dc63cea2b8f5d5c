"""Arms that all begin with one tiny model from SFT."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jaxrl
from jaxrl import envs, llm
from jaxrl.core.config import describe
from jaxrl.core.errors import ConfigError, JaxrlError
from jaxrl.envs.registry import default_options
from jaxrl.envs.text.factory import Generated
from jaxrl.experiments.arms import Arm, describe_arm, train_arms
from jaxrl.experiments.reproductions import Options
from jaxrl.storage.paths import model_path

# Without qk_norm, a model this small takes many times as long to learn sums.
ARCHITECTURE = llm.Architecture(mlp_size=128, qk_norm=True)
# Biases and faster rotations let a head attend by position alone, as denoising and long sums need.
POSITIONAL = ARCHITECTURE.replace(qkv_bias=True, rotary_base=20.0)
_SMOKE_SIZES = {"train_size": 64, "held_out_size": 16}
_PATIENCE = 4


def course(
    task: str, iterations: int, task_options: dict[str, Any], kind: Any = llm.SFT, **options: Any
) -> Arm:
    """Supervised training from scratch."""
    usual: dict[str, Any] = {"batch_size": 64, "learning_rate": 2e-3, "ramp_steps": 6_400}
    sft = kind(**usual | {"architecture": ARCHITECTURE} | options, eval_examples=64)
    sizes = {"steps": iterations * sft.batch_size, "num_seeds": 1, "evaluations": 1}
    return Arm(task=task, label="Start", algorithm=sft, task_options=task_options, **sizes)


def at_scale(arm: Arm, scale: str) -> Arm:
    """An arm is written for the `cpu` scale."""
    if scale == "paper":
        raise ConfigError(
            "This method has no paper scale, since jaxrl does not have the paper's data. "
            "`jaxrl train` runs it on your own, with any model."
        )
    if scale == "cpu":
        return arm
    is_generated = isinstance(default_options(arm.task), Generated)
    return arm.replace(
        algorithm=arm.algorithm.replace(eval_examples=8),
        task_options=arm.task_options | _SMOKE_SIZES if is_generated else arm.task_options,
        steps=2 * arm.algorithm.steps_per_iteration,
        num_seeds=min(arm.num_seeds, 2),
        evaluations=2,
    )


def trained_models(arms: Sequence[Arm], options: Options) -> list[str]:
    """The folder of each arm's first seed, which is trained unless it is there."""
    models = [model_path(arm.directory(options.workdir), 0) for arm in arms]
    missing = [arm for arm, model in zip(arms, models, strict=True) if not model.exists()]
    train([at_scale(arm, options.scale) for arm in missing], options, side_by_side=True)
    return [*map(str, models)]


def train(arms: Sequence[Arm], options: Options, side_by_side: bool = False) -> list[jaxrl.Result]:
    """Usually in one process, since they spend much of their time compiling what they share."""
    side_by_side &= options.scale != "smoke"
    return train_arms(arms, options.workdir, physics=options.physics, side_by_side=side_by_side)


def _held_out_reward(policy: llm.LanguagePolicy, task: llm.TextTask) -> float:
    return llm.evaluate(policy, task)["eval/reward"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Readiness:
    """Ends a course by its score, since when that begins to rise differs between machines."""

    at_least: float
    lesson_iterations: int = 10
    """How many are added while the score is lower."""
    score: Callable[[Any, llm.TextTask], float] = _held_out_reward

    def teach(self, arm: Arm, options: Options) -> None:
        """For the arm's own steps at least, and continuing what the workdir holds."""
        most_steps, folder = _PATIENCE * arm.steps, arm.directory(options.workdir)
        if (folder / "config.json").exists():
            arm = arm.replace(steps=jaxrl.load_result(folder).config["steps"])
        task: Any = envs.make(arm.task, **arm.task_options)
        lesson = self.lesson_iterations * arm.algorithm.steps_per_iteration
        while self.score(train([arm], options)[0].policy(0), task) < self.at_least:
            if arm.steps >= most_steps:
                raise JaxrlError(
                    f"The starting model has not learnt {arm.task} in {arm.steps:,} steps."
                )
            arm = arm.replace(steps=arm.steps + lesson)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """The smoke scale keeps the first arm and the last."""

    start: Arm
    readiness: Readiness | None = None
    compared: Sequence[Arm]
    series: Sequence[str] = ()
    """The metrics whose curves are stored, besides that of `metric` as `returns`."""
    metric: str = "eval/reward"
    shrink: Callable[[Any], Any] = lambda algorithm: algorithm
    """What else an arm's algorithm needs at the smoke scale."""
    side_by_side: bool = False

    def arms(self, scale: str) -> list[Arm]:
        """Without their starting model, whose path depends on the workdir."""
        chosen = self.compared
        if scale != "cpu":
            chosen = [
                x.replace(algorithm=self.shrink(x.algorithm)) for x in (chosen[0], chosen[-1])
            ]
        return [at_scale(arm, scale) for arm in chosen]

    def tasks(self, scale: str) -> tuple[str, ...]:
        """There is one."""
        return (at_scale(self.start, scale).task,)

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
        model, arms = self.starting_model(options), self.arms(options.scale)
        started = [x.replace(algorithm=prepare(x.algorithm.replace(model=model))) for x in arms]
        results = train(started, options, self.side_by_side)
        start = at_scale(self.start, options.scale)
        taught = jaxrl.load_result(start.directory(options.workdir))
        return {
            "start": self._describe(start, taught, examine, "eval/loss"),
            "arms": [
                self._describe(*pair, examine, self.metric)
                for pair in zip(arms, results, strict=True)
            ],
        }

    def _describe(
        self, arm: Arm, result: jaxrl.Result, examine: Any, metric: str
    ) -> dict[str, Any]:
        """With the settings as they are written, which name no path."""
        has_metric = any(metric in row for row in result.metrics)
        described = describe_arm(arm, result, metric if has_metric else arm.algorithm.score_metric)
        described["algorithm"] = {"name": arm.algorithm.label, **describe(arm.algorithm)}
        described["steps_per_iteration"] = arm.algorithm.steps_per_iteration
        for run, seed in zip(result.runs, described["seeds"], strict=True):
            for name in {x for x in self.series if any(x in row for row in result.metrics)}:
                seed[name] = [float(f"{x:.6g}") for x in result.curve(name, run.run)[1]]
            if examine and run.status == "ok":
                seed["examined"] = examine(result.policy(run.run))
        return described
