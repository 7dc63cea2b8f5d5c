"""Lets one piece of code serve a step that is compiled whole, and one that Python drives."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.core import lockstep
from jaxrl.llm.models.decoder import is_concrete

State = TypeVar("State")


def on_host(function: Callable[..., Any], shapes: Any, *arguments: Any) -> Any:
    """A function of NumPy arrays, whose result has these shapes.

    Of the processes that share a model only the first calls it, so it need not be deterministic.
    """
    if is_concrete(*jax.tree.leaves(arguments)):
        arrays = jax.tree.map(lockstep.to_host, arguments)
        return jax.tree.map(jnp.asarray, lockstep.on_leader(lambda: function(*arrays), shapes))
    return jax.pure_callback(
        lambda *arrays: function(*jax.device_get(arrays)),
        shapes,
        *arguments,
        vmap_method="sequential",
    )


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    """A shape for `on_host`."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def repeat_while(
    condition: Callable[[State], Any], body: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop`, or Python's loop if the state's values are known now."""
    if not is_concrete(*jax.tree.leaves(state)):
        return jax.lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def when(condition: Any, change: Callable[[State], State], state: State) -> State:
    """`lax.cond`, or Python's `if` if the condition is known now. It should be unbatched."""
    if is_concrete(condition):
        return change(state) if condition else state
    return jax.lax.cond(condition, change, lambda same: same, state)


def map_keys(function: Callable[..., Any], keys: jax.Array, *arrays: Any) -> Any:
    """`lax.map`, or Python's loop if the keys are known now."""
    if not is_concrete(keys):
        return jax.lax.map(lambda row: function(*row), (keys, *arrays))
    results = [function(*row) for row in zip(keys, *arrays, strict=True)]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *results)
