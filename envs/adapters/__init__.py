"""Environments of other libraries. A library is imported only if it is named."""

import functools
import importlib.util
from collections.abc import Mapping
from typing import Any, cast

import jax

from jaxrl.core import ConfigError, Environment, checked
from jaxrl.core.environment import abstract_key

# Each has a module `LIBRARY_tasks` here, with `load(name, options)` and `adapt(env, options)`.
# Gymnasium is first, since the others have wrappers that are environments of its.
_PACKAGES = {
    "gymnasium": "gymnasium",
    "playground": "mujoco_playground",
    "brax": "brax",
    "gymnax": "gymnax",
}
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
    "brax/walker2d": "Run with a planar biped without falling.",
    "gymnasium/ID": "Any Gymnasium environment, in host processes, such as gymnasium/Acrobot-v1.",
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


def make(
    library: str,
    task: Any,
    physics: str,
    options: dict[str, Any],
    factory: functools.partial[Any] | None,
) -> Environment:
    """`factory` makes `task` again, if a function or a class of the user's made it.

    `options` are the library's own, `episode_length`, `privileged_keys`, and on MJX
    `legacy_physics`.
    """
    is_mjx = library in ("playground", "brax")
    if is_mjx and physics not in ("auto", "mjx"):
        raise ConfigError(f"A task of {library} runs on MJX in JAX, not with physics={physics}.")
    if library == "gymnasium" and physics != "auto":
        raise ConfigError(f"A Gymnasium environment steps itself, not with physics={physics}.")
    if library == "gymnax" and not importlib.util.find_spec(library):
        raise ConfigError("This task needs gymnax: pip install gymnax")
    module = importlib.import_module(f"{__name__}.{library}_tasks")
    options = dict(options)
    legacy = is_mjx and options.pop("legacy_physics", False)
    privileged = options.pop("privileged_keys", None)
    if isinstance(task, str):
        env = module.load(task.partition("/")[2], dict(options))
        vars(env).update(name=task, options=options)
    elif library == "gymnasium":
        env = module.adapt(task, options, factory)
        vars(env).update(options=options)
    else:
        env = module.adapt(task, options)
    if is_mjx:
        env.choose_physics(legacy=checked("legacy_physics", legacy, bool))
    env.privileged_keys = _privileged_keys(env, privileged)
    return cast(Environment, env)


def as_names(option: str, value: Any) -> tuple[str, ...]:
    """The command line gives a list of one name as that name."""
    names: tuple[str, ...]
    names = checked(option, (value,) if isinstance(value, str) else value, tuple[str, ...])
    return names


def _privileged_keys(env: Environment, given: Any) -> tuple[str, ...]:
    """By default, the entry that Playground's robots keep for their critics."""
    if given is not None:
        return as_names("privileged_keys", given)
    observation = jax.eval_shape(env.reset, abstract_key())[1]
    keys = set(observation) if isinstance(observation, Mapping) else set()
    return ("privileged_state",) if keys > {"privileged_state"} else ()
