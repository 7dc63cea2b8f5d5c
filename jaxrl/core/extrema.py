"""Minima and maxima that do not rely on a number being equal to itself.

XLA may compute a value again in each kernel that reads it, with a fused multiply-add in one and not
in the next. JAX's own derivatives look for the operand that equals the result, and then find none.
"""

from typing import Any

import jax
import jax.numpy as jnp


def lower(a: Any, b: Any) -> jax.Array:
    """`jnp.minimum`. As there, a NaN spreads, and equal operands share the derivative."""
    return jnp.where(a < b, a, jnp.where(b < a, b, a / 2 + b / 2))


def higher(a: Any, b: Any) -> jax.Array:
    """`jnp.maximum`, in the same way."""
    return -lower(-a, -b)


def is_largest(x: jax.Array) -> jax.Array:
    """Where `x` has its maximum along the first axis. That is always somewhere."""
    return (x == x.max(axis=0)) | jax.nn.one_hot(x.argmax(axis=0), len(x), dtype=bool, axis=0)
