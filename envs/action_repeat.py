"""Several of a task's steps for one action."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import TimeStep, trees

Step = Callable[[jax.Array, Any, jax.Array], tuple[Any, TimeStep]]


def repeat_action(
    step: Step, key: jax.Array, state: Any, action: jax.Array, times: int
) -> tuple[Any, TimeStep]:
    """Sums the rewards, and stops at an ending. The caller observes the last state."""

    def act_again(before: Any, key: jax.Array) -> tuple[Any, None]:
        state, so_far = before
        state, outcome = step(key, state, action)
        outcome = outcome.replace(observation=(), reward=so_far.reward + outcome.reward)
        ended = so_far.terminated | so_far.truncated
        return trees.select(ended, before, (state, outcome)), None

    no = jnp.array(False)
    nothing = TimeStep(observation=(), reward=jnp.zeros(()), terminated=no, truncated=no)
    repeated: tuple[Any, TimeStep]
    repeated, _ = jax.lax.scan(act_again, (state, nothing), jax.random.split(key, times))
    return repeated
