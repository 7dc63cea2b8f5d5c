"""Several of a task's steps for one action."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import TimeStep, task_metrics, trees

Step = Callable[[jax.Array, Any, jax.Array], tuple[Any, TimeStep]]


def repeat_action(
    step: Step, key: jax.Array, state: Any, action: jax.Array, times: int
) -> tuple[Any, TimeStep]:
    """Sums the rewards and metrics, and stops at an ending. The caller observes the last state."""

    def act(key: jax.Array, state: Any) -> tuple[Any, TimeStep]:
        state, outcome = step(key, state, action)
        return state, outcome.replace(
            observation=(),
            reward=jnp.asarray(outcome.reward, float),
            reward_terms={name: jnp.asarray(x, float) for name, x in outcome.reward_terms.items()},
            metrics=task_metrics.as_means(outcome.metrics),
        )

    def act_again(before: Any, key: jax.Array) -> tuple[Any, None]:
        state, so_far = before
        state, outcome = act(key, state)
        sums = {
            name: jax.tree.map(jnp.add, getattr(so_far, name), getattr(outcome, name))
            for name in ("reward", "reward_terms", "metrics")
        }
        ended = so_far.terminated | so_far.truncated
        return trees.select(ended, before, (state, outcome.replace(**sums))), None

    nothing = trees.zeros_like(jax.eval_shape(act, key, state)[1])
    repeated: tuple[Any, TimeStep]
    repeated, _ = jax.lax.scan(act_again, (state, nothing), jax.random.split(key, times))
    return repeated
