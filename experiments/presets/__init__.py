"""The settings that `jaxrl train` starts from, for each algorithm, task and kind of hardware."""

import contextlib
from typing import Any

from jaxrl import envs
from jaxrl.core import Algorithm, ConfigError, unknown_name
from jaxrl.core.family import DEFAULT, family_of, find_family
from jaxrl.core.hardware import platform
from jaxrl.envs import adapters
from jaxrl.envs.factory import call_factory
from jaxrl.envs.registry import family_of_task
from jaxrl.experiments.presets.method import OTHER_TASK, Method, Preset, Target, combined
from jaxrl.experiments.presets.registry import ALGORITHMS, ENTRIES, Entry

__all__ = ["ALGORITHMS", "Preset", "data_task", "default_algorithm", "preset"]

_HARDWARE = ("auto", "cpu", "accelerator")


def default_algorithm(name: str, family: str | None = None) -> Algorithm:
    """A registered algorithm with its default options. `family` decides a name that two have."""
    return _find(name, family)[0].defaults()


def data_task(algorithm: str) -> str:
    """The built-in task that `--data` makes for a registered algorithm."""
    families = [x.family for x in ENTRIES if x.name == algorithm] or [_find(algorithm, None)[1]]
    for family in families:
        if task := find_family(family).data_task:
            return task
    raise ConfigError(f"{algorithm} cannot train on --data. Name its task with --env.")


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
    name, wanted = _identify(task)
    if not wanted and sum(entry.name == algorithm for entry in ENTRIES) > 1:
        wanted = family_of(envs.make(task)).name
    method, family = _find(algorithm, wanted)
    if wanted and wanted != family:
        others = [entry.name for entry in ENTRIES if entry.is_listed and entry.family == wanted]
        raise ConfigError(f"{algorithm} cannot train on {task}. These can: {', '.join(others)}.")
    if hardware not in _HARDWARE:
        raise unknown_name("preset", hardware, _HARDWARE)
    if model is not None and not method.takes_model:
        raise ConfigError(f"{algorithm} trains no language model, so it takes no model.")
    on_cpu = hardware == "cpu"
    if hardware == "auto":  # Gymnasium's tasks stay on the host, where thousands would not fit.
        on_cpu = platform() == "cpu" or (family == DEFAULT and _is_of_gymnasium(task))
    target = Target(task=name, source=task, on_cpu=on_cpu, model=model, revision=revision)
    return method.preset(target)


def _is_of_gymnasium(task: Any) -> bool:
    with contextlib.suppress(Exception):  # The user's function may need options.
        task = call_factory(task, {})[0]
    return adapters.library_of(task) == "gymnasium"


def _find(name: str, family: str | None) -> tuple[Method, str]:
    """The method of a name, or of several that `+` joins, and its family."""
    if "+" not in name:
        if not (entry := _entry(name, family)):
            raise unknown_name("algorithm", name, ALGORITHMS)
        return entry.load(), entry.family
    variants = {}
    for part in name.split("+"):
        if not (entry := _entry(part, family)) or not entry.load().host:
            raise unknown_name(
                "method that combines", part, [x.name for x in ENTRIES if x.load().host]
            )
        variants[part], family = entry.load(), entry.family
    return combined(variants), str(family)


def _entry(name: str, family: str | None) -> Entry | None:
    """That of the family if it has the name, and else the first."""
    named = (entry for entry in ENTRIES if entry.name == name)
    return min(named, key=lambda entry: entry.family != family, default=None)


def _identify(task: Any) -> tuple[str, str | None]:
    """The name and the family of the built-in task whose settings a task gets, if any."""
    if not isinstance(task, str):
        return OTHER_TASK, None
    if adapters.library_of(task) and (task := task.partition("/")[2]) not in envs.names():
        return OTHER_TASK, None
    return task, family_of_task(task).name
