"""What brax and Playground share: a `State` with `obs`, `reward` and `done`, and wrappers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.core import Box, ConfigError, Environment, Record, TimeStep, checked, trees
from jaxrl.core.behaviour.hashing import Table
from jaxrl.core.behaviour.traces import Traceable
from jaxrl.core.problem import variant
from jaxrl.envs.action_repeat import repeat_action
from jaxrl.envs.adapters.casting import cast_like
from jaxrl.envs.metric_names import loggable_names
from jaxrl.envs.physics import agreement, definition, mjx_contacts, models
from jaxrl.envs.physics.mjx_patches import Patches, stepping
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.pixels.video_frames import VideoRenderer

# They batch, count steps or restart episodes, all of which the collector does.
_TRAINING_WRAPPERS = {
    *("AutoResetWrapper", "BraxAutoResetWrapper", "EpisodeWrapper", "EvalWrapper", "VmapWrapper")
}
_BATCHED_WRAPPERS = {"DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper"}
_MOST_ENTRIES_OF_A_METRIC = 32


class AdaptedState(Record):
    """The library's whole state, its `info` too, and the episode's age."""

    inner: Any
    steps: jax.Array


class MjxAdapter(Environment):
    """Actions are in [-1, 1]. `done` terminates, and the time limit truncates."""

    def __init__(
        self,
        env: Any,
        model: mujoco.MjModel | None,
        data_of: Callable[[Any], Any],
        *,
        episode_length: int = 1000,
        action_repeat: int = 1,
    ) -> None:
        self._env, self._data_of, self._renderer = env, data_of, model and VideoRenderer(model)
        self._limit = checked("episode_length", episode_length, int, minimum=1)
        self.action_repeat = checked("action_repeat", action_repeat, int, minimum=1)
        self.name = type(env.unwrapped).__name__
        self.episode_length = -(-self._limit // action_repeat)
        self.action_space = Box(low=(-1.0,) * env.action_size, high=(1.0,) * env.action_size)
        self.model = model and models.fingerprint(model)
        self._mj_model = model
        self._patches: Patches = {}
        # Compiled, so that MJX is traced once however many programs use it.
        self._reset, self._step = jax.jit(self._inner_reset), jax.jit(self._inner_step)

    def choose_physics(self, *, legacy: bool) -> None:
        """Before the first step: unless `legacy`, MJX loses no contact and no ray of this task."""
        if self._mj_model is None:
            return
        unseen = agreement.blind_rangefinders(self._mj_model)
        if unseen and not legacy:
            raise ConfigError(f"On MJX, the rays of {self.name} would pass through a {unseen[0]}.")
        patches = mjx_contacts.with_room(self._mj_model, MujocoTask.max_contacts)
        self._patches = {} if legacy else patches
        if unseen or patches:
            self.legacy_physics = legacy

    def _behaviour_parts(self) -> dict[str, Any]:
        if self._mj_model is None:
            return {"env": self._env}
        digests = functools.partial(definition.model_digests, self._mj_model)
        return {"env": self._env, "model": Table(digests, tool="mujoco-core")}

    def _behaviour_trace(self) -> Traceable:
        """Summing metrics over a repeated action would change the digest of all that loop does."""

        def step(*arguments: Any) -> tuple[AdaptedState, TimeStep]:
            state, outcome = self._step(*arguments)
            return state, outcome.replace(metrics={})

        return Environment._behaviour_trace(variant(self, _step=step))

    def reset(self, key: jax.Array) -> tuple[AdaptedState, Any]:
        inner = self._reset(key)
        return AdaptedState(inner=inner, steps=jnp.zeros((), jnp.int32)), inner.obs

    def step(
        self, key: jax.Array, state: AdaptedState, action: jax.Array
    ) -> tuple[AdaptedState, TimeStep]:
        if self.action_repeat == 1:
            state, outcome = self._step(key, state, action)
        else:
            state, outcome = repeat_action(self._step, key, state, action, self.action_repeat)
        return state, outcome.replace(observation=state.inner.obs)

    @property
    def step_seconds(self) -> float | None:
        return float(self._env.dt) * self.action_repeat if self._renderer else None

    def render(self, state: AdaptedState, size: int, camera: str | None = None) -> np.ndarray:
        if not self._renderer:
            return super().render(state, size, camera)
        return self._renderer.picture(vars(self._data_of(state.inner)), size, camera)

    def _inner_reset(self, key: jax.Array) -> Any:
        with stepping(self._patches):
            inner = self._env.reset(jax.random.key_data(key))
        floats = {name: jnp.asarray(getattr(inner, name), float) for name in ("reward", "done")}
        return trees.strongly_typed(inner.replace(**floats))

    def _inner_step(
        self, key: jax.Array, state: AdaptedState, action: jax.Array
    ) -> tuple[AdaptedState, TimeStep]:
        # Tasks change their `info` in place, and return Python numbers in place of arrays.
        with stepping(self._patches):
            inner = self._env.step(jax.tree.map(lambda x: x, state.inner), action)
        reward, done = jnp.asarray(inner.reward, float), jnp.asarray(inner.done, bool)
        # The state keeps the entries that `reset` gave it, whichever a step reports.
        metrics, before = inner.metrics, state.inner.metrics
        inner = inner.replace(metrics={name: metrics.get(name, x) for name, x in before.items()})
        inner = cast_like(inner, state.inner, self.name)
        steps = state.steps + 1
        if self._patches:  # One that ran out of room must fail, whatever its reward reads.
            failed = ~jnp.isfinite(self._data_of(inner).qvel).all()
            reward, done = jnp.where(failed, jnp.nan, reward), done | failed
        return AdaptedState(inner=inner, steps=steps), TimeStep(
            observation=(),
            reward=reward,
            terminated=done,
            truncated=steps >= self._limit,
            metrics=_scalars(metrics),
        )


def _scalars(metrics: Any) -> dict[str, jax.Array]:
    """Nested names are joined, and a small array gives a metric for each of its entries."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(metrics):
        name, values = (
            jax.tree_util.keystr(path, simple=True, separator="/"),
            jnp.asarray(leaf).ravel(),
        )
        if values.size == 1:
            found[name] = values[0]
        elif values.size <= _MOST_ENTRIES_OF_A_METRIC:
            found |= {f"{name}/{index}": x for index, x in enumerate(values)}
    return {logged: found[name] for name, logged in loggable_names(found).items()}


def unwrapped(env: Any, options: dict[str, Any]) -> tuple[Any, dict[str, int]]:
    """The task inside training wrappers, with its time limit and action repeat."""
    timing = {}
    while type(env).__name__ in _TRAINING_WRAPPERS:
        if type(env).__name__ == "EpisodeWrapper":
            timing = {"episode_length": env.episode_length, "action_repeat": env.action_repeat}
        env = env.env
    layer = env
    while layer is not None:
        if (name := type(layer).__name__) in _TRAINING_WRAPPERS | _BATCHED_WRAPPERS:
            raise ConfigError(f"Pass the task without its {name}: jaxrl batches and resets it.")
        layer = vars(layer).get("env")
    timing |= take_timing(options)
    if options:
        raise ConfigError(f"This task is already built, so {', '.join(options)} cannot be set.")
    return env, timing


def take_timing(options: dict[str, Any]) -> dict[str, int]:
    """Removes the two options that are ours, and returns them."""
    return {x: options.pop(x) for x in ("episode_length", "action_repeat") if x in options}
