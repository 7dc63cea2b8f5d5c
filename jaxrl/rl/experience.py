"""Steps as replay stores them, and as an update gets them."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Box, Discrete, Record, static
from jaxrl.rl.collector import Transition


class Experience(Record):
    """A row of the replay buffer. Observations are raw."""

    observation: Any
    action: jax.Array
    """Scaled to [-1, 1], or the number of a discrete action."""
    reward: jax.Array
    next_observation: Any
    terminated: jax.Array

    @classmethod
    def blank(cls, observation: Any, space: Box | Discrete) -> Self:
        """A row with the shapes and dtypes of a task's."""
        action = jnp.zeros(space.size, jnp.float32) if isinstance(space, Box) else jnp.int32(0)
        return cls(
            observation=observation,
            action=action,
            reward=jnp.zeros((), jnp.float32),
            next_observation=observation,
            terminated=jnp.array(False),
        )

    @classmethod
    def of(cls, steps: Transition) -> Self:
        """The rows of steps whose `extras` are their actions in that form."""
        return cls(
            observation=steps.observation,
            action=steps.extras,
            reward=steps.reward,
            next_observation=steps.next_observation,
            terminated=steps.terminated,
        )


class Minibatch(Record):
    """Replayed rows, as the networks take them. In Q-learning the actor's inputs are Q's."""

    actor_inputs: Any
    next_actor_inputs: Any
    critic_inputs: Any
    next_critic_inputs: Any
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    """γ, or 0 at a termination. A time limit is no termination."""
    ends_period: bool | None = static(default=None)
    """Whether its update is the last of an `update_period`, if that is known while tracing."""
