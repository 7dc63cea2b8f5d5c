"""Ways to control how `vmap` batches code that is written for one example."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxrl.core import hardware

_EXAMPLES_IN_CACHE = 2048


@custom_vmap
def any_in_batch(flags: jax.Array) -> jax.Array:
    """Whether any flag is set, across every enclosing `vmap` too.

    The answer is unbatched, so a `cond` on it really skips the branch that it does not take.
    """
    return flags.any()


@any_in_batch.def_vmap
def _any_in_batch_rule(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flags), False


def map_in_pieces(
    function: Callable[..., Any],
    *rows: Any,
    examples_per_row: int,
    examples_on_accelerator: int = 2**62,
) -> Any:
    """`vmap`, but on a CPU a few rows at a time, so that a network's activations stay in cache."""
    examples = _EXAMPLES_IN_CACHE if hardware.platform() == "cpu" else examples_on_accelerator
    rows_at_once = 2 ** max((examples // int(examples_per_row)).bit_length() - 1, 0)
    if rows_at_once >= len(jax.tree.leaves(rows)[0]):
        return jax.vmap(function)(*rows)
    return jax.lax.map(lambda row: function(*row), rows, batch_size=rows_at_once)


def one_by_one_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, makes every enclosing `vmap` a loop, so that one example's arrays stay in cache."""
    if hardware.platform() != "cpu":
        return function
    return unbatched(lambda *rows: jax.lax.map(lambda row: function(*row), rows))


def unbatched(batch_function: Callable[..., Any]) -> Callable[..., Any]:
    """Turns a function of arrays with one leading axis into a function of one example.

    However many `vmap`s enclose the result, `batch_function` is called once, on all examples.
    """
    on_batch = custom_vmap(batch_function)

    @on_batch.def_vmap
    def merge_axes(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        def merge(is_batched: bool, x: jax.Array) -> jax.Array:
            x = x if is_batched else jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(size * x.shape[1], *x.shape[2:])

        merged = on_batch(*jax.tree.map(merge, tuple(batched), arguments))
        result = jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), merged)
        return result, jax.tree.map(lambda _: True, result)

    def on_example(*arguments: Any) -> Any:
        result = on_batch(*jax.tree.map(lambda x: jnp.asarray(x)[None], arguments))
        return jax.tree.map(lambda x: x[0], result)

    return on_example
