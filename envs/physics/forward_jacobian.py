"""Reverse-mode derivatives of a JAX function that has only forward-mode ones."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jaxrl import trees
from jaxrl.envs.physics.state import Fields


def through_jacobian(function: Callable[[Fields], Fields]) -> Callable[[Fields], Fields]:
    """The same function, differentiated by a product with its whole Jacobian.

    JAX cannot reverse a loop of unknown length, such as MJX's solver, but it can reverse that
    product. The Jacobian is also all that a step keeps for the backward pass.
    """

    def push_forward(primals: tuple[Fields], tangents: tuple[Any]) -> tuple[Fields, Fields]:
        (inputs,), (moves,) = primals, tangents
        moves = {name: x for name, x in moves.items() if not isinstance(x, SymbolicZero)}
        varied, unravel = ravel_pytree({name: inputs[name] for name in moves})

        def twice(varied: jax.Array) -> tuple[Fields, Fields]:
            outputs = function(inputs | unravel(varied))
            return outputs, outputs

        jacobians, outputs = jax.jacfwd(twice, has_aux=True)(varied)
        # A diverged step is dropped, and must not turn its zero cotangent into NaN.
        jacobians = trees.select(trees.all_finite(outputs), jacobians, trees.zeros_like(jacobians))
        move = ravel_pytree(moves)[0]
        return outputs, {
            name: jnp.dot(x, move, precision="highest") for name, x in jacobians.items()
        }

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(push_forward, symbolic_zeros=True)
    return wrapped
