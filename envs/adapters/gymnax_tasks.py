"""gymnax's environments."""

import copy
import dataclasses
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import environment, spaces

from jaxrl.core import (
    Box,
    ConfigError,
    Discrete,
    Environment,
    TimeStep,
    checked,
    trees,
    unknown_name,
)
from jaxrl.envs.adapters.casting import cast_like


class GymnaxAdapter(Environment):
    """`max_steps_in_episode` truncates."""

    def __init__(self, env: Any, params: Any) -> None:
        self._env, self._params, self.name = env, params, env.name
        self.episode_length = checked("episode_length", params.max_steps_in_episode, int, minimum=1)
        self._space = env.action_space(params)
        self.action_space = _action_space(self._space)
        self.params = dataclasses.asdict(params)

    def _behaviour_parts(self) -> dict[str, Any]:
        return {"env": self._env}

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        observation, state = trees.strongly_typed(self._env.reset(key, self._params))
        return state, observation

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, TimeStep]:
        env, arguments = self._env, (key, state, action.reshape(self._space.shape), self._params)
        if isinstance(env, environment.Environment):
            observation, after, reward, terminated, _ = env.step_env(*arguments)
            truncated = env.is_truncated(after, self._params)
        else:  # A wrapper works only through `step`, whose own reset is then thrown away.
            _, after, reward, terminated, truncated, info = env.step(*arguments)
            observation = info["final_observation"]
        seen = jax.eval_shape(self.reset, key)
        after, observation = cast_like((after, observation), seen, self.name)
        reward, terminated, truncated = map(jnp.squeeze, (reward, terminated, truncated))
        return after, TimeStep(
            observation=observation, reward=reward, terminated=terminated, truncated=truncated
        )

    def for_gradients(self) -> Environment:
        # By default gymnax stops them, and training would silently see zeros.
        env = self._env
        if not (isinstance(env, environment.Environment) and env.supports_transition_gradients):
            raise ConfigError(f"gymnax gives no gradients of {self.name}. Train with PPO or SAC.")
        opened = copy.copy(self)
        opened._env = env.with_transition_gradients()
        return Environment.for_gradients(opened)

    def render(self, state: Any, size: int, camera: str | None = None) -> np.ndarray:
        if camera or not hasattr(self._env, "render"):
            return super().render(state, size, camera)
        from matplotlib import pyplot  # Late, since it picks a backend.
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        figure, _ = self._env.render(state, self._params)
        pyplot.close(figure)
        figure.set(size_inches=(4, 4), dpi=size / 4)
        (canvas := FigureCanvasAgg(figure)).draw()
        return np.array(canvas.buffer_rgba())[..., :3]


def load(name: str, options: dict[str, Any]) -> GymnaxAdapter:
    """A registered one. Options that are not among its params go to its constructor."""
    if name not in gymnax.registered_envs:
        raise unknown_name("gymnax task", name, gymnax.registered_envs)
    known = [*vars(gymnax.make(name)[1]), "episode_length"]
    own = {option: options.pop(option) for option in options.keys() - set(known)}
    try:
        made = gymnax.make(name, **own)
    except TypeError as error:
        raise unknown_name(f"option of {name}", ", ".join(own), known) from error
    return adapt(made, options)


def adapt(task: Any, options: dict[str, Any]) -> GymnaxAdapter:
    """An environment, or the pair that `gymnax.make` returns. The options replace params."""
    env, params = task if isinstance(task, tuple) else (task, task.default_params)
    if not hasattr(env, "is_truncated"):
        raise ConfigError("This gymnax takes a time limit for an ending. Install 1.1 or later.")
    if "episode_length" in options:
        options["max_steps_in_episode"] = options.pop("episode_length")
    for name, value in options.items():
        if name not in vars(params):
            raise unknown_name(f"option of {env.name}", name, vars(params))
        if (kind := type(getattr(params, name))) in (bool, int, float):
            options[name] = checked(name, value, kind)
    return GymnaxAdapter(env, params.replace(**options))


def _action_space(space: Any) -> Box | Discrete:
    if isinstance(space, spaces.Discrete):
        return Discrete(size=space.n)
    if not isinstance(space, spaces.Box):
        raise ConfigError(f"Actions must be Discrete or a Box, not a {type(space).__name__}.")
    low, high = (np.broadcast_to(x, space.shape).ravel() for x in (space.low, space.high))
    return Box(low=tuple(low), high=tuple(high))
