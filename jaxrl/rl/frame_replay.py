"""Replay for observations that are stacks of frames. Each frame is stored once."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Environment, Record, checked, static, trees
from jaxrl.core.problem import StaticProblem
from jaxrl.rl.replay import Replay


def frame_stack(env: Environment) -> int:
    """How many frames the environment says that an observation stacks."""
    return int(checked(f"{env.name}.frame_stack", getattr(env, "frame_stack", 1), int, minimum=1))


def check_stacks(env: Environment, shape: tuple[int, ...]) -> None:
    """Refuses stacks that replay would rebuild wrongly."""
    if (stack := frame_stack(env)) == 1:
        return
    if shape[:-3] != (stack,):
        raise ConfigError(
            f"{env.name}.frame_stack is {stack}, but its observations have the shape {shape}."
        )
    # jaxrl's own cameras need no trial, which would compile their engine.
    if "pixels" not in env.describe() and not _stacks_shift(StaticProblem(env)):
        raise ConfigError(
            f"{env.name} has a frame_stack, so its frames must be oldest first, and an episode "
            "must start with one frame repeated. Otherwise remove that attribute."
        )


@functools.lru_cache(maxsize=16)
def _stacks_shift(static_env: StaticProblem) -> bool:
    env = static_env.problem

    def try_episode(key: jax.Array) -> jax.Array:
        reset_key, step_key = jax.random.split(key)
        state, first = trees.strongly_typed(env.reset(reset_key))
        action = env.action_space.from_unit(jnp.ones(env.action_space.size))
        second = env.step(step_key, state, action)[1].observation
        return jnp.array([(first == first[0]).all(), (second[:-1] == first[1:]).all()])

    return bool(jax.jit(jax.vmap(try_episode))(jax.random.split(jax.random.key(0), 8)).all())


def spare_frames(num_envs: int, stack: int) -> int:
    """How many frames can be written between a step's oldest frame and its newest.

    Each slot writes at most two a step: its successor, and before it an episode's first.
    """
    return 2 * num_envs * (stack + 1)


class FrameReplay(Record):
    """A ring of frames, and a ring of steps that point into it.

    Rows are records with an `observation` and a `next_observation`. Each is `stack` frames, oldest
    first, and at an episode's start they are all the same. A `stack` of 1 may be any array.
    """

    frames: Replay
    """Each with the place that the next step to be stored had when it was written."""
    steps: Replay
    """Rows whose observations are places in `frames`."""
    shown: jax.Array
    """For each slot, the places of the frames that it now observes."""
    is_starting: jax.Array
    """For each slot, whether those are an episode's first, and so not yet stored."""
    observation_shape: tuple[int, ...] = static()

    @classmethod
    def create(cls, example: Any, capacity: int, num_envs: int, stack: int) -> Self:
        """An empty buffer with room for `capacity` frames, besides the spare ones."""
        observation, places = example.observation, jnp.zeros(stack, jnp.int32)
        capacity += spare_frames(num_envs, stack)
        # Flat, because accelerators pad an array's last two axes.
        frame = {"pixels": observation.reshape(stack, -1)[0], "step": places[0]}
        step = example.replace(observation=places, next_observation=places)
        return cls(
            frames=Replay.create(frame, capacity),
            steps=Replay.create(step, capacity),
            shown=jnp.zeros((num_envs, stack), jnp.int32),
            is_starting=jnp.ones(num_envs, bool),
            observation_shape=observation.shape,
        )

    @property
    def size(self) -> jax.Array:
        """How many of the newest steps can be sampled: those whose frames cannot have gone."""
        frames = self.frames
        kept = jnp.minimum(frames.size, frames.capacity - spare_frames(*self.shown.shape))
        oldest = frames.rows["step"][(frames.cursor - kept) % frames.capacity]
        return (self.steps.cursor - oldest) % self.steps.capacity

    def add(self, rows: Any, valid: jax.Array, ended: jax.Array) -> Self:
        """Stores the valid rows of a rollout with the axes [time, slot]."""
        return jax.lax.scan(lambda old, x: (old._add_step(*x), None), self, (rows, valid, ended))[0]

    def sample(self, key: jax.Array, count: int) -> Any:
        """Draws rows uniformly, with replacement."""
        ages = jax.random.randint(key, (count,), 0, jnp.maximum(self.size, 1))
        rows = self.steps.take((self.steps.cursor - 1 - ages) % self.steps.capacity)

        def stacks(places: jax.Array) -> jax.Array:
            pixels: jax.Array = self.frames.take(places)["pixels"]
            return pixels.reshape(count, *self.observation_shape)

        return rows.replace(
            observation=stacks(rows.observation), next_observation=stacks(rows.next_observation)
        )

    def _add_step(self, rows: Any, valid: jax.Array, ended: jax.Array) -> Self:
        def newest(stacks: jax.Array) -> jax.Array:
            return stacks.reshape(*self.shown.shape, -1)[:, -1]

        # Slot by slot: an episode's first frame if this is its first step, then the successor.
        pixels = jnp.stack([newest(rows.observation), newest(rows.next_observation)], axis=1)
        wanted = jnp.stack([valid & self.is_starting, valid], axis=1).ravel()
        frames = {
            "pixels": trees.merge_leading_axes(pixels),
            "step": self.steps.places_for(valid).repeat(2),
        }
        first, successor = self.frames.places_for(wanted).reshape(-1, 2, 1).swapaxes(0, 1)
        before = jnp.where(self.is_starting[:, None], first, self.shown)
        after = jnp.concatenate([before[:, 1:], successor], axis=1)
        return self.replace(
            frames=self.frames.add(frames, wanted),
            steps=self.steps.add(rows.replace(observation=before, next_observation=after), valid),
            shown=after,
            is_starting=ended,
        )
