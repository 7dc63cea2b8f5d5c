"""The `Environment` whose steps the pool takes."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from jaxrl.core import Box, ConfigError, Discrete, Environment, Record, TimeStep, trees
from jaxrl.core.batching import unbatched
from jaxrl.core.behaviour import edits, fingerprints
from jaxrl.core.behaviour.hashing import Table
from jaxrl.core.errors import NoPictureError
from jaxrl.envs.gymnasium_vector import spaces
from jaxrl.envs.gymnasium_vector.pool import POOL, Episodes, Task
from jaxrl.envs.gymnasium_vector.worker import DIGEST_BYTES, Recipe
from jaxrl.envs.metric_names import loggable_names
from jaxrl.envs.physics.host_calls import Fill, call_on_host

# The collector copies a state at every step, so the longest episodes keep only their start.
MAX_KEPT_NUMBERS = 2**15
_PROBED_ACTIONS = 64
_logger = logging.getLogger("jaxrl")


class GymnasiumState(Record):
    """What it takes to find an episode among the workers, or to play it again."""

    seed: jax.Array
    digest: jax.Array
    steps: jax.Array
    actions: jax.Array
    observation: Any
    terminated: jax.Array
    truncated: jax.Array


class GymnasiumEnv(Environment):
    """After an episode's end, a step changes nothing and earns 0.

    Args:
      name: For reports and errors.
      recipe: Its `info_keys` are added to those that a few episodes show.
      code: The user's objects that define it, for a run's fingerprint.
      frames_a_second: How many steps a second of video shows.
    """

    def __init__(
        self, name: str, recipe: Recipe, code: Mapping[str, Any], frames_a_second: float | None
    ) -> None:
        self.name, self.episode_length = name, recipe.episode_length
        self.action_space = _action_space(recipe.action_space)
        self._code, self._frames_a_second = dict(code), frames_a_second
        self._observation = spaces.map_parts(
            lambda *part: jax.ShapeDtypeStruct(*spaces.layout_of(*part)), recipe.observation_space
        )
        if not trees.size_in_bytes(self._observation):
            raise ConfigError(f"The observation space of {name} is empty.")
        found, self._start = POOL.probe(POOL.add(name, recipe), _some_actions(self.action_space))
        self._metrics = loggable_names([*recipe.info_keys, *found])
        self._recipe = dataclasses.replace(recipe, info_keys=tuple(self._metrics))
        fingerprints.look_at(self)  # From here on, an edit in a notebook is noticed.
        self._tasks = {edits.count(): POOL.add(name, self._recipe)}
        if not self._start:
            _logger.warning(
                f"{name} gave two different episodes for one seed and the same actions, so its "
                "runs may not repeat. Draw from self.np_random, after super().reset(seed=seed)."
            )

    def _behaviour_parts(self) -> dict[str, Any]:
        # Nothing else shows what was set in an instance of a library's class.
        is_shown = self._start and "instance" in self._code
        steps = Table(lambda: {"first steps": (self._start or b"").hex()}, tool="gymnasium")
        return self._code | ({"environment": steps} if is_shown else {})

    def reset(self, key: jax.Array) -> tuple[GymnasiumState, Any]:
        return self.reset_if(key, jnp.array(True))

    def reset_if(self, key: jax.Array, needed: jax.Array) -> tuple[GymnasiumState, Any]:
        seed = (jax.random.bits(key, dtype=jnp.uint32) >> 1).astype(jnp.int32)
        digest, (_, terminated, truncated), _, observation, _ = self._ask(_reset, needed, seed)
        action = self._as_sent(jnp.zeros(self._action_size))
        kept = min(self.episode_length, max(MAX_KEPT_NUMBERS // action.size, 1))
        state = GymnasiumState(
            seed=seed,
            digest=digest,
            steps=jnp.zeros((), jnp.int32),
            actions=jnp.zeros((kept, action.size), action.dtype),
            observation=observation,
            terminated=terminated,
            truncated=truncated,
        )
        return state, observation

    def step(
        self, key: jax.Array, state: GymnasiumState, action: jax.Array
    ) -> tuple[GymnasiumState, TimeStep]:
        action, has_ended = self._as_sent(action), state.terminated | state.truncated
        needed = ~has_ended & jnp.isfinite(action).all()
        digest, (answered, terminated, truncated), reward, observation, metrics = self._ask(
            _step, needed, action, state.seed, state.digest, state.steps, state.actions
        )
        after = state.replace(
            digest=digest,
            steps=state.steps + 1,
            observation=observation,
            terminated=terminated,
            truncated=truncated,
        )
        is_lost = ~answered & ~has_ended
        state = trees.select(answered, after, state.replace(terminated=state.terminated | is_lost))
        state = state.replace(actions=state.actions.at[after.steps - 1].set(action, mode="drop"))
        metrics = jnp.where(answered, metrics, jnp.nan)
        return state, TimeStep(
            observation=state.observation,
            reward=jnp.where(is_lost, jnp.nan, reward),  # So that no learner sees the step.
            terminated=state.terminated,
            truncated=state.truncated,
            metrics=dict(zip(self._metrics.values(), metrics, strict=True)),
        )

    def for_gradients(self) -> Environment:
        raise ConfigError(
            f"{self.name} is a Gymnasium environment in plain Python, which SHAC, RFO and other "
            "methods that differentiate the simulator cannot use. Train with PPO or SAC."
        )

    @property
    def step_seconds(self) -> float | None:
        return 1 / self._frames_a_second if self._frames_a_second else None

    def render(self, state: GymnasiumState, size: int, camera: str | None = None) -> np.ndarray:
        if camera:
            raise ConfigError(f"{self.name} draws itself, so its own options choose its camera.")
        fields = state.seed, state.digest, state.steps, state.actions
        frame = POOL.render(self._task, Episodes(*(np.asarray(x)[None] for x in fields)))
        if frame is None or frame.shape[2:] not in ((3,), (4,)) or not frame.size:
            raise NoPictureError(
                f"{self.name} has no picture. With render_mode='rgb_array', its render() must "
                "return uint8[height, width, 3]."
            )
        width, height = (max(round(size * x / max(frame.shape[:2])), 1) for x in frame.shape[1::-1])
        resample = Image.Resampling.BOX  # It keeps the cells of a small grid sharp.
        return np.asarray(Image.fromarray(frame[..., :3]).resize((width, height), resample))

    @property
    def _action_size(self) -> int:
        return self.action_space.size if isinstance(self.action_space, Box) else 1

    def _as_sent(self, action: jax.Array) -> jax.Array:
        dtype = jnp.float32 if isinstance(self.action_space, Box) else jnp.int32
        return jnp.asarray(action, dtype).reshape(self._action_size)

    @property
    def _task(self) -> Task:
        """The workers have the user's code as it was when they began, so an edit needs new ones."""
        if edits.count() not in self._tasks:
            self._tasks = {edits.count(): POOL.add(self.name, self._recipe)}
        return self._tasks[edits.count()]

    def _ask(self, fill: Callable[..., None], *arguments: jax.Array) -> Any:
        """One row's reply, which is zero where there is none."""
        array = jax.ShapeDtypeStruct
        layout = (
            array((DIGEST_BYTES,), np.uint8),
            array((3,), bool),
            array((), np.float32),
            self._observation,
            array((len(self._metrics),), np.float32),
        )
        POOL.prepare(self._task)
        identity = f"{self._task.identity} {fill.__name__}"
        call = _host_call(identity, fill, self._task, trees.size_in_bytes(layout))
        return _unpack(call(*arguments), layout)


@functools.lru_cache(maxsize=64)
def _host_call(identity: str, fill: Fill, task: Task, width: int) -> Callable[..., jax.Array]:
    """One call for all enclosing `vmap`s, which is compiled once for calls from Python."""

    def on_batch(*rows: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct((len(rows[0]), width), np.uint8)
        return call_on_host(identity, functools.partial(fill, task), result, *rows)

    def _run_python(*row: jax.Array) -> jax.Array:  # Fingerprints know it by this name.
        reply: jax.Array = unbatched(on_batch)(*row)
        return reply

    return jax.jit(_run_python)


def _reset(task: Task, output: np.ndarray, needed: np.ndarray, seeds: np.ndarray) -> None:
    _write(output, POOL.reset(task, {row: int(seeds[row]) for row in _rows(needed)}))


def _step(task: Task, output: np.ndarray, needed: np.ndarray, *arguments: np.ndarray) -> None:
    actions = {row: arguments[0][row].tobytes() for row in _rows(needed)}
    _write(output, POOL.step(task, Episodes(*arguments[1:]), actions))


def _rows(needed: np.ndarray) -> list[int]:
    return list(np.flatnonzero(needed).tolist())


def _write(output: np.ndarray, replies: Mapping[int, bytes]) -> None:
    output[...] = 0
    rows = np.frombuffer(b"".join(replies.values()), np.uint8)
    output[list(replies)] = rows.reshape(len(replies), output.shape[1])


def _unpack(reply: jax.Array, layout: Any) -> Any:
    leaves, structure = jax.tree.flatten(layout)
    sizes = [math.prod(x.shape) * x.dtype.itemsize for x in leaves]
    parts = jnp.split(reply, np.cumsum(sizes)[:-1].tolist())
    arrays = [part.view(x.dtype).reshape(x.shape) for part, x in zip(parts, leaves, strict=True)]
    return jax.tree.unflatten(structure, arrays)


def _action_space(space: Any) -> Box | Discrete:
    if not isinstance(space, gymnasium.spaces.Box):
        return Discrete(size=spaces.count_actions(space))
    low, high = spaces.action_bounds(space)
    return Box(low=tuple(low.tolist()), high=tuple(high.tolist()))


def _some_actions(space: Box | Discrete) -> list[bytes]:
    generator = np.random.RandomState(0)  # Its stream is the same in every version of NumPy.
    if isinstance(space, Discrete):
        return [
            x.tobytes() for x in generator.randint(space.size, size=_PROBED_ACTIONS, dtype="i4")
        ]
    actions = generator.uniform(space.low, space.high, (_PROBED_ACTIONS, space.size))
    return [x.tobytes() for x in actions.astype(np.float32)]
