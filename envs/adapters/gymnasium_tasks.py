"""Gymnasium's environments, by name, from a class or a function, or as an instance."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec, load_env_creator

from jaxrl.core import ConfigError, checked, unknown_name
from jaxrl.envs.adapters import as_names
from jaxrl.envs.gymnasium_vector.environment import GymnasiumEnv
from jaxrl.envs.gymnasium_vector.worker import Recipe

_OUR_OPTIONS: tuple[str, ...] = ("episode_length", "info_keys")


def load(name: str, options: dict[str, Any]) -> GymnasiumEnv:
    """A registered one. `gymnasium.make` takes the options that are not ours."""
    if name not in gymnasium.registry:  # That also keeps a stored name from importing a module.
        raise ConfigError(
            f"{unknown_name('Gymnasium task', name, gymnasium.registry)} If a package registers "
            "it, import that first, or use --env=gymnasium/PACKAGE:ID."
        )
    ours = {x: options.pop(x) for x in _OUR_OPTIONS if x in options}
    if "episode_length" in ours:  # In place of the spec's, so it may be longer.
        length = checked("episode_length", ours["episode_length"], int, minimum=1)
        options.setdefault("max_episode_steps", length)
    make = functools.partial(gymnasium.make, name, **options)
    try:
        env = make()
    except Exception as error:  # Constructors raise all kinds.
        raise ConfigError(f"Gymnasium could not make {name}: {error!r}") from error
    return _vectorized(f"gymnasium/{name}", env, make, ours, {})


def adapt(env: Any, options: dict[str, Any], make: functools.partial[Any] | None) -> GymnasiumEnv:
    """One that `make` has made. Without that, the workers get copies of it."""
    if not isinstance(env, gymnasium.Env):
        raise ConfigError(
            f"A {type(env).__name__} is not a gymnasium.Env. Give one environment, or a function "
            "that makes one: jaxrl makes the vector."
        )
    spec = env.unwrapped.spec
    name = f"gymnasium/{spec.id}" if spec else type(env.unwrapped).__name__
    if unknown := sorted(options.keys() - set(_OUR_OPTIONS)):
        raise ConfigError(f"{name} is already built, so {', '.join(unknown)} cannot be set.")
    if make:
        # A constructor that takes `episode_length` has used that option up.
        options = {"episode_length": make.keywords.get("episode_length")} | options
        return _vectorized(name, env, make, options, {"make": make})
    if any(isinstance(layer, gymnasium.utils.EzPickle) for layer in _layers(env)):
        raise ConfigError(
            f"A copy of this {name} would lose whatever was changed after it was made. Give its "
            "name, as in 'gymnasium/Hopper-v5', or a function that makes it."
        )
    try:
        make = functools.partial(copy.deepcopy, copy.deepcopy(env))
    except TypeError as error:
        raise ConfigError(
            f"This {name} cannot be copied: {error}. Give its class, or a function that makes one."
        ) from error
    return _vectorized(name, env, make, options, {"instance": _layers(env)})


def _vectorized(
    name: str, env: Any, make: Callable[[], Any], options: dict[str, Any], code: dict[str, Any]
) -> GymnasiumEnv:
    """`env` shows what `make` makes. It is closed unless it is the user's own instance."""
    try:
        _check_layers(name, env)
        spec = _registration(env)
        recipe = Recipe(
            make=make,
            observation_space=env.observation_space,
            action_space=env.action_space,
            episode_length=_episode_length(name, env, options.get("episode_length")),
            info_keys=as_names("info_keys", options.get("info_keys", ())),
        )
        # A name in the user's code does not lead to what is registered under it.
        code |= {type(layer).__name__: type(layer) for layer in _layers(env)}
        code |= {"entry_point": spec.entry_point, "kwargs": spec.kwargs} if spec else {}
        return GymnasiumEnv(name, recipe, code, env.metadata.get("render_fps"))
    finally:
        if "instance" not in code:
            env.close()


def _layers(env: Any) -> list[Any]:
    return [env, *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _check_layers(name: str, env: Any) -> None:
    for space in ("observation_space", "action_space"):
        if not isinstance(getattr(env, space, None), gymnasium.Space):
            raise ConfigError(f"{name}.{space} must be one of gymnasium.spaces.")
    if env.render_mode == "human":
        raise ConfigError(f"Every copy of {name} would open a window. Leave render_mode out.")
    for layer in _layers(env):
        if isinstance(layer, wrappers.NormalizeObservation | wrappers.NormalizeReward):
            raise ConfigError(
                f"Pass {name} without its {type(layer).__name__}. Each copy would keep statistics "
                "of its own, which no saved policy or score could account for. The algorithms "
                "normalise for themselves."
            )


def _episode_length(name: str, env: Any, given: Any) -> int:
    limits = [x._max_episode_steps for x in _layers(env) if isinstance(x, wrappers.TimeLimit)]
    if given is None and not limits:
        raise ConfigError(
            f"{name} has no time limit, and evaluation needs one. Give episode_length=N, or "
            "--set=env.episode_length=N."
        )
    length: int = checked("episode_length", min(limits) if given is None else given, int, minimum=1)
    if limits and length > min(limits):
        raise ConfigError(
            f"episode_length={length} is beyond the {min(limits)} steps of the TimeLimit of {name}."
        )
    return length


def _registration(env: Any) -> EnvSpec | None:
    """With its entry point loaded, so that a fingerprint covers the code that it names."""
    spec = env.unwrapped.spec and gymnasium.registry.get(env.unwrapped.spec.id)
    if not spec or not isinstance(spec.entry_point, str):
        return spec
    creator: Any = load_env_creator(spec.entry_point)
    return dataclasses.replace(spec, entry_point=creator)
