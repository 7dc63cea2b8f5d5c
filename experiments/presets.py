"""The registered algorithms, and their settings for each task and kind of hardware."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxrl import envs
from jaxrl.control import GRU, MFPO, PPO, RFO, SAC, SHAC, TD3, DeltaMemory, GoRL, RecurrentPPO
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.errors import ConfigError, unknown_name
from jaxrl.core.hardware import platform
from jaxrl.envs import adapters
from jaxrl.envs.factory import call_factory
from jaxrl.experiments import (
    gorl_presets,
    mean_field_presets,
    off_policy_presets,
    pixel_presets,
    ppo_presets,
    risk_presets,
    short_horizon_presets,
    text_methods,
    text_presets,
)
from jaxrl.experiments.ppo_presets import OTHER_TASK
from jaxrl.experiments.smoothing_presets import with_caps, with_pave
from jaxrl.llm import GRPO, SelfRewarding
from jaxrl.llm.training.trainer import LanguageTrainer
from jaxrl.mean_field import MeanFieldGame
from jaxrl.risk import CVaRDQN, CVaRQ

_HARDWARE = ("auto", "cpu", "accelerator")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """Settings, and the budget in environment steps that they were chosen for.

    Under another budget, `train` stretches the algorithm's schedules to fit.
    """

    algorithm: Algorithm
    steps: int
    iterations: int | None = None
    """The same budget, for a game: there the steps change with the game's options."""
    pixels: envs.Pixels | None = None
    """For an algorithm that learns from frames, what to pass to `envs.make`."""
    evaluations: int | None = None
    """How many to make, where the usual twenty would take too long."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Entry:
    defaults: Callable[[], Algorithm]
    for_task: Callable[[str, bool], tuple[Algorithm, int]]
    """`(task, on_accelerator) -> (algorithm, budget)`: steps, or for a game iterations."""
    family: str = "control"
    camera: Callable[[str, bool], envs.Pixels | None] = lambda task, on_accelerator: None
    finish: Callable[[Any], Algorithm] = lambda algorithm: algorithm
    """Applies to the settings once the model's size has had its say."""


def _regularized(host: _Entry, add: Callable[..., Algorithm]) -> _Entry:
    def for_task(task: str, on_accelerator: bool) -> tuple[Algorithm, int]:
        algorithm, steps = host.for_task(task, on_accelerator)
        return add(algorithm, task), steps

    return _Entry(defaults=lambda: add(host.defaults()), for_task=for_task)


def _combined(name: str) -> _Entry:
    def finish(grpo: Any) -> Algorithm:
        return text_methods.with_methods(grpo, name)

    for_task = functools.partial(text_presets.from_scratch, GRPO)
    return _Entry(defaults=lambda: finish(GRPO()), for_task=for_task, family="text", finish=finish)


def _without_time(temporal: SelfRewarding) -> Algorithm:
    return temporal.replace(anchored=False, looks_ahead=False)


_SAC = _Entry(defaults=SAC, for_task=off_policy_presets.sac)
_TD3 = _Entry(defaults=TD3, for_task=off_policy_presets.td3)
ALGORITHMS = {
    "ppo": _Entry(defaults=PPO, for_task=ppo_presets.for_task),
    **{
        name: _Entry(
            defaults=RecurrentPPO(memory=memory).replace,
            for_task=functools.partial(ppo_presets.recurrent, memory),
        )
        for name, memory in {"ppo_gru": GRU(), "ppo_delta": DeltaMemory()}.items()
    },
    "sac": _SAC,
    "sac_caps": _regularized(_SAC, with_caps),
    "sac_pave": _regularized(_SAC, with_pave),
    "td3": _TD3,
    "td3_caps": _regularized(_TD3, with_caps),
    "td3_pave": _regularized(_TD3, with_pave),
    "mfpo": _Entry(defaults=MFPO, for_task=off_policy_presets.mfpo),
    "gorl": _Entry(defaults=GoRL, for_task=gorl_presets.with_ppo),
    "gorl_sac": _Entry(defaults=lambda: GoRL(learner=SAC()), for_task=gorl_presets.with_sac),
    "shac": _Entry(defaults=SHAC, for_task=short_horizon_presets.shac),
    "rfo": _Entry(defaults=RFO, for_task=short_horizon_presets.rfo),
    **{
        name: _Entry(
            defaults=algorithm.replace,
            for_task=functools.partial(pixel_presets.for_task, name),
            camera=pixel_presets.camera,
        )
        for name, algorithm in pixel_presets.ALGORITHMS.items()
    },
    "cvar_q": _Entry(defaults=CVaRQ, for_task=risk_presets.tabular, family="tabular"),
    **{
        kind.name: _Entry(
            defaults=kind,
            for_task=functools.partial(text_presets.from_scratch, kind),
            family="text",
        )
        for kind in text_presets.TRAINERS
    },
    "self_rewarding": _Entry(
        defaults=lambda: _without_time(SelfRewarding()),
        for_task=functools.partial(text_presets.from_scratch, SelfRewarding),
        family="text",
        finish=_without_time,
    ),
    **{name: _combined(name) for name in text_methods.METHODS},
    "cvar_dqn": _Entry(defaults=CVaRDQN, for_task=risk_presets.neural),
    **{
        name: _Entry(
            defaults=kind,
            for_task=functools.partial(mean_field_presets.for_game, name),
            family="mean_field",
        )
        for name, kind in mean_field_presets.ALGORITHMS.items()
    },
}


def default_algorithm(name: str) -> Algorithm:
    """A registered algorithm with its default options."""
    return _entry(name).defaults()


def preset(
    algorithm: str,
    task: Any,
    *,
    hardware: str = "auto",
    model: str | None = None,
    revision: str | None = None,
) -> Preset:
    """What `jaxrl train` starts from. `hardware` is `cpu`, `accelerator` or `auto`.

    `task` is anything that `envs.make` takes. One that is not built in gets untuned settings.
    `model` is a language model's checkpoint, at `revision` if it is on the hub. Its size decides
    the settings.
    """
    entry, name = _entry(algorithm), _preset_name(task)
    if name != OTHER_TASK and name not in envs.names(entry.family):
        others = [other for other, one in ALGORITHMS.items() if name in envs.names(one.family)]
        raise ConfigError(f"{algorithm} cannot train on {task}. These can: {', '.join(others)}.")
    if hardware not in _HARDWARE:
        raise unknown_name("preset", hardware, _HARDWARE)
    on_cpu = platform() == "cpu" if hardware == "auto" else hardware == "cpu"
    tuned, budget = entry.for_task(name, not on_cpu)
    if model is not None:
        if not isinstance(tuned, LanguageTrainer):
            raise ConfigError(f"{algorithm} trains no language model, so it takes no model.")
        tuned, budget, evaluations = text_presets.from_checkpoint(
            tuned, model, not on_cpu, revision
        )
        return Preset(algorithm=entry.finish(tuned), steps=budget, evaluations=evaluations)
    if entry.family == "mean_field":
        game = envs.make(task)
        if not isinstance(game, MeanFieldGame):
            raise ConfigError(f"{algorithm} trains on a mean-field game, and {game.name} is none.")
        return Preset(algorithm=tuned, steps=budget * tuned.steps_on(game), iterations=budget)
    pixels = entry.camera(name, not on_cpu)
    if pixels and name == OTHER_TASK and not isinstance(call_factory(task, {})[0], envs.MujocoTask):
        pixels = None  # It must bring its own frames.
    return Preset(algorithm=entry.finish(tuned), steps=budget, pixels=pixels)


def _preset_name(task: Any) -> str:
    """A library's task that has the name of a built-in one gets its settings."""
    if not isinstance(task, str):
        return OTHER_TASK
    if adapters.library_of(task):
        return name if (name := task.partition("/")[2]) in envs.names() else OTHER_TASK
    if task not in envs.names("all"):
        raise unknown_name("task", task, envs.names("all"))
    return task


def _entry(name: str) -> _Entry:
    if "+" in name or name in text_methods.NAMES:
        return _combined(name)
    if name not in ALGORITHMS:
        raise unknown_name("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name]
