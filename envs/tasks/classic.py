"""Gymnasium's Pendulum-v1 and CartPole-v1, in plain JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Box, Discrete, Environment, Record, TimeStep
from jaxrl.envs.tasks.sketch import ACCENT, FAINT, INK, Sketch


class ClassicState(Record):
    """Generalised coordinates, and the episode's age."""

    position: jax.Array
    velocity: jax.Array
    steps: jax.Array | int = 0


class Pendulum(Environment):
    """Swing a uniform rod of unit mass and length upright. Angle 0 is up."""

    action_space = Box(low=(-2.0,), high=(2.0,))
    episode_length = 200
    name = "Pendulum-v1"
    score_range = (-3255.0, 0.0)  # Its length times the extremes of a reward, rounded outward.

    @property
    def step_seconds(self) -> float | None:
        return 0.05

    def reset(self, key: jax.Array) -> tuple[ClassicState, jax.Array]:
        angle, speed = jax.random.uniform(key, (2,), minval=-1)
        state = ClassicState(position=jnp.pi * angle, velocity=speed)
        return state, self._observe(state)

    def step(
        self, key: jax.Array, state: ClassicState, action: jax.Array
    ) -> tuple[ClassicState, TimeStep]:
        gravity, dt, max_speed = 10.0, 0.05, 8.0
        torque = jnp.clip(action[0], -2.0, 2.0)
        from_upright = (state.position + jnp.pi) % (2 * jnp.pi) - jnp.pi
        cost = from_upright**2 + 0.1 * state.velocity**2 + 0.001 * torque**2
        acceleration = 1.5 * gravity * jnp.sin(state.position) + 3 * torque
        velocity = jnp.clip(state.velocity + dt * acceleration, -max_speed, max_speed)
        state = ClassicState(
            position=state.position + dt * velocity, velocity=velocity, steps=state.steps + 1
        )
        truncated = state.steps >= self.episode_length
        return state, TimeStep(observation=self._observe(state), reward=-cost, truncated=truncated)

    def render(self, state: ClassicState, size: int, camera: str | None = None) -> np.ndarray:
        sketch, angle = Sketch(size, camera, reach=1.3), float(state.position)
        sketch.bar((0, 0), (-math.sin(angle), math.cos(angle)), 0.1, ACCENT)
        sketch.disc((0, 0), 0.08, INK)
        return sketch.pixels()

    def _observe(self, state: ClassicState) -> jax.Array:
        return jnp.array([jnp.cos(state.position), jnp.sin(state.position), state.velocity])


class CartPole(Environment):
    """Balance a pole by pushing its cart left (0) or right (1); Barto et al. (1983)."""

    action_space = Discrete(size=2)
    episode_length = 500
    name = "CartPole-v1"
    score_range = (0.0, 500.0)

    @property
    def step_seconds(self) -> float | None:
        return 0.02

    def reset(self, key: jax.Array) -> tuple[ClassicState, jax.Array]:
        position, velocity = jax.random.uniform(key, (2, 2), minval=-0.05, maxval=0.05)
        state = ClassicState(position=position, velocity=velocity)
        return state, self._observe(state)

    def step(
        self, key: jax.Array, state: ClassicState, action: jax.Array
    ) -> tuple[ClassicState, TimeStep]:
        gravity, total_mass, pole_mass, half_length, dt = 9.8, 1.1, 0.1, 0.5, 0.02
        sin, cos = jnp.sin(state.position[1]), jnp.cos(state.position[1])
        lever = pole_mass * half_length / total_mass
        push = jnp.where(action == 1, 10.0, -10.0) / total_mass
        push += lever * state.velocity[1] ** 2 * sin
        angular = (gravity * sin - cos * push) / (4 / 3 * half_length - lever * cos**2)
        state = ClassicState(
            position=state.position + dt * state.velocity,
            velocity=state.velocity + dt * jnp.array([push - lever * angular * cos, angular]),
            steps=state.steps + 1,
        )
        return state, TimeStep(
            observation=self._observe(state),
            reward=jnp.ones(()),
            terminated=(jnp.abs(state.position) > jnp.array([2.4, math.radians(12)])).any(),
            truncated=state.steps >= self.episode_length,
        )

    def render(self, state: ClassicState, size: int, camera: str | None = None) -> np.ndarray:
        sketch, (place, angle) = Sketch(size, camera, reach=2.7), np.asarray(state.position)
        sketch.bar((-2.4, 0), (2.4, 0), 0.02, FAINT)
        sketch.bar((place - 0.25, 0), (place + 0.25, 0), 0.25, INK)
        sketch.bar((place, 0), (place + math.sin(angle), math.cos(angle)), 0.08, ACCENT)
        return sketch.pixels()

    def _observe(self, state: ClassicState) -> jax.Array:
        return jnp.stack([state.position, state.velocity], axis=1).ravel()
