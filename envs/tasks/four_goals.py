"""A task with four equally good solutions, which shows whether a policy keeps them all."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.environment import Box, Environment, TimeStep

GOALS = np.array([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]])
_STRIDE = 0.2


class FourGoals(Environment):
    """A point starts at the origin, moves by a fifth of its action, and pays for its distance."""

    action_space = Box(low=(-1.0, -1.0), high=(1.0, 1.0))
    episode_length = 30
    name = "FourGoals"

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(2), jnp.zeros(2)

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        position = jnp.clip(state + _STRIDE * jnp.clip(action, -1, 1), -1.5, 1.5)
        distance = jnp.linalg.norm(position - GOALS, axis=1).min()
        return position, TimeStep(observation=position, reward=-distance)
