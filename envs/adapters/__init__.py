"""Environments of Playground, brax and gymnax. A library is imported only if it is named."""

import importlib
from typing import Any, cast

from jaxrl.core import ConfigError, Environment, checked

# Each has a module `LIBRARY_tasks` here, with `load(name, options)` and `adapt(env, options)`.
_PACKAGES = {"playground": "mujoco_playground", "brax": "brax", "gymnax": "gymnax"}
PREFIXES = tuple(f"{library}/" for library in _PACKAGES)
LISTED = {
    "brax/ant": "Run on four legs without falling.",
    "brax/halfcheetah": "Run with a planar cheetah.",
    "brax/hopper": "Hop forward without falling.",
    "brax/humanoid": "Run with a humanoid without falling.",
    "brax/humanoidstandup": "Get up from the ground with a humanoid.",
    "brax/inverted_double_pendulum": "Keep a pole of two links upright on a cart.",
    "brax/inverted_pendulum": "Keep a pole upright on a cart.",
    "brax/pusher": "Push an object to a goal with an arm.",
    "brax/reacher": "Reach a target with an arm of two links.",
    "brax/swimmer": "Swim forward with a body of three links.",
    "brax/walker2d": "Run with a planar biped without falling.",
    "playground/NAME": "Any task of MuJoCo Playground, such as playground/BallInCup.",
    "gymnax/NAME": "Any task of gymnax, once it is installed, such as gymnax/Acrobot-v1.",
}
"""The lines of `jaxrl list`, which must not wait for a library to be imported."""


def library_of(task: Any) -> str | None:
    """That of a name such as `brax/ant`, of an environment, or of gymnax's `(env, params)`."""
    if isinstance(task, str):
        return task.partition("/")[0] if task.startswith(PREFIXES) else None
    env = task[0] if isinstance(task, tuple) and task else task
    packages = {kind.__module__.partition(".")[0] for kind in type(env).__mro__}
    return next((name for name, package in _PACKAGES.items() if package in packages), None)


def make(library: str, task: Any, physics: str, options: dict[str, Any]) -> Environment:
    """`options` are the library's own, `episode_length`, and on MJX `legacy_physics`."""
    if library != "gymnax" and physics not in ("auto", "mjx"):
        raise ConfigError(f"A task of {library} runs on MJX in JAX, not with physics={physics}.")
    try:
        module = importlib.import_module(f"{__name__}.{library}_tasks")
    except ModuleNotFoundError as error:
        raise ConfigError(f"This task needs {error.name}: pip install {library}") from error
    options = dict(options)
    legacy = library != "gymnax" and options.pop("legacy_physics", False)
    if isinstance(task, str):
        env = module.load(task.partition("/")[2], dict(options))
        vars(env).update(name=task, options=options)
    else:
        env = module.adapt(task, options)
    if library != "gymnax":
        env.choose_physics(legacy=checked("legacy_physics", legacy, bool))
    return cast(Environment, env)
