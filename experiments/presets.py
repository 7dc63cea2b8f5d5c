"""The registered algorithms, and their settings for each task and kind of hardware."""

import dataclasses
from collections.abc import Callable

import jax

from jaxrl import envs
from jaxrl.algorithm import Algorithm
from jaxrl.control import PPO
from jaxrl.errors import unknown_name
from jaxrl.experiments import ppo_presets

_HARDWARE = ("auto", "cpu", "accelerator")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """Settings, and the budget in environment steps that they were chosen for."""

    algorithm: Algorithm
    steps: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Entry:
    defaults: Callable[[], Algorithm]
    for_task: Callable[[str, bool], tuple[Algorithm, int]]
    """`(task, on_accelerator) -> (algorithm, steps)`."""


ALGORITHMS = {PPO.name: _Entry(defaults=PPO, for_task=ppo_presets.for_task)}


def default_algorithm(name: str) -> Algorithm:
    """A registered algorithm with its default options."""
    return _entry(name).defaults()


def preset(algorithm: str, task: str, *, hardware: str = "auto") -> Preset:
    """What `jaxrl train` starts from. `hardware` is `cpu`, `accelerator` or `auto`."""
    entry = _entry(algorithm)
    if task not in envs.names():
        raise unknown_name("task", task, envs.names())
    if hardware not in _HARDWARE:
        raise unknown_name("preset", hardware, _HARDWARE)
    on_cpu = jax.default_backend() == "cpu" if hardware == "auto" else hardware == "cpu"
    tuned, steps = entry.for_task(task, not on_cpu)
    return Preset(algorithm=tuned, steps=steps)


def _entry(name: str) -> _Entry:
    if name not in ALGORITHMS:
        raise unknown_name("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name]
