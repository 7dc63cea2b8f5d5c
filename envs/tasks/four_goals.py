"""A task with four equally good solutions, which shows whether a policy keeps them all."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.environment import Box, Environment, TimeStep
from jaxrl.record import Record

GOALS = np.array([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]])
_STRIDE = 0.2


class PointState(Record):
    """Where the point is, and the episode's age."""

    position: jax.Array
    steps: jax.Array | int = 0


class FourGoals(Environment):
    """A point starts at the origin, moves by a fifth of its action, and pays for its distance."""

    action_space = Box(low=(-1.0, -1.0), high=(1.0, 1.0))
    episode_length = 30
    name = "FourGoals"

    def reset(self, key: jax.Array) -> tuple[PointState, jax.Array]:
        return PointState(position=jnp.zeros(2)), jnp.zeros(2)

    def step(
        self, key: jax.Array, state: PointState, action: jax.Array
    ) -> tuple[PointState, TimeStep]:
        position = jnp.clip(state.position + _STRIDE * jnp.clip(action, -1, 1), -1.5, 1.5)
        distance = jnp.linalg.norm(position - GOALS, axis=1).min()
        state = PointState(position=position, steps=state.steps + 1)
        truncated = state.steps >= self.episode_length
        return state, TimeStep(observation=position, reward=-distance, truncated=truncated)
