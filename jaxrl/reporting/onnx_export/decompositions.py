"""The primitives that ONNX has no operator for, as JAX functions of simpler primitives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jaxrl.reporting.onnx_export.bits import BITS, ON_INTEGERS
from jaxrl.reporting.onnx_export.indexing import INDEXING

# The polynomials of Giles (2010), which XLA uses too.
_ERF_INV_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_ERF_INV_TAILS = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)
# ONNX or its runtimes have these for numbers only.
_NOT_FOR_BOOLEANS = (
    *("argmax", "argmin", "ge", "gt", "le", "lt", "max", "min"),
    *("reduce_max", "reduce_min", "select_n"),
)


def find(primitive: Primitive, dtype: Any) -> Callable[..., Any] | None:
    """The decomposition of a primitive whose last operand has this type, if it needs one."""
    name = primitive.name
    if dtype == np.bool_ and name in _NOT_FOR_BOOLEANS:
        return functools.partial(_as_integers, primitive)
    if dtype == np.bool_ and name in ("reduce_and", "reduce_or"):
        return lambda x, axes, **_: (jnp.min if name == "reduce_and" else jnp.max)(x, axes)
    if jnp.issubdtype(dtype, jnp.integer) and name in ON_INTEGERS:
        return ON_INTEGERS[name]
    return _DECOMPOSITIONS.get(name)


def _as_integers(primitive: Primitive, *operands: jax.Array, **settings: Any) -> Any:
    result = primitive.bind(*(x.astype(jnp.int32) for x in operands), **settings)
    return result.astype(settings.get("index_dtype", bool))


def _integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    if y <= 1:
        return jnp.ones_like(x) if y == 0 else x if y == 1 else 1 / _integer_pow(x, y=-y)
    root = _integer_pow(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def _log1p(x: jax.Array, **_: Any) -> jax.Array:
    """The quotient undoes the rounding of 1 + x (Goldberg, 1991)."""
    rounded = 1 + x
    return jnp.where((rounded == 1) | (x == np.inf), x, jnp.log(rounded) * (x / (rounded - 1)))


def _erf_inv(x: jax.Array, **_: Any) -> jax.Array:
    def polynomial(coefficients: Any, w: jax.Array) -> Any:
        return functools.reduce(lambda total, c: total * w + c, coefficients)

    w = -jnp.log1p(-x * x)
    centre, tails = polynomial(_ERF_INV_CENTRE, w - 2.5), polynomial(_ERF_INV_TAILS, w**0.5 - 3)
    return x * jnp.where(abs(x) == 1, np.inf, jnp.where(w < 5, centre, tails))


def _atan2(y: jax.Array, x: jax.Array, **_: Any) -> jax.Array:
    angle = jnp.where(y == 0, 0, jnp.arctan(abs(y / x)))
    angle = jnp.where((x < 0) | (1 / x < 0), np.pi - angle, angle)
    return jnp.where((y < 0) | (1 / y < 0), -angle, angle)


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "erf_inv": _erf_inv,
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "exp2": lambda x, **_: 2.0**x,
    "expm1": lambda x, **_: jnp.tanh(x / 2) * (jnp.exp(x) + 1),  # Accurate near 0 too.
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": _log1p,
    "ne": lambda x, y: ~(x == y),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "square": lambda x, **_: x * x,
    **INDEXING,
    **BITS,
}
