"""Primitives on bits, as exact arithmetic. MFPO seeds its noise with an observation's bits."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl.reporting.onnx_export.graph import Untranslatable
from jaxrl.reporting.onnx_export.indexing import take

_POWERS = 2 ** np.arange(32, dtype=np.uint32)
# Of a float32: the value of each exponent of normal numbers, and the place of the exponent's bits.
_SCALES = np.ldexp(np.float32(1), np.arange(-126, 128))
_EXPONENT, _SIGN, _NAN = np.uint32(2**23), np.uint32(2**31), np.uint32(0x7FC00000)
# Philox-4x32-10 (Salmon et al., 2011).
_PHILOX_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint32)
_PHILOX_INCREMENTS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
_PHILOX_KEYS = ("key<phx>", "key<phx4>")


def _unsigned(x: jax.Array) -> jax.Array:
    if x.dtype.itemsize > 4:
        raise Untranslatable("the bits of 64-bit integers")
    return x.astype(f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)


def _bitwise(operation: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    bits = [lax.rem(_unsigned(x)[..., None] // _POWERS, np.uint32(2)) > 0 for x in operands]
    return jnp.where(operation(*bits), _POWERS, 0).sum(-1, jnp.uint32).astype(operands[0].dtype)


def _shift(operation: Callable[..., jax.Array], x: jax.Array, places: jax.Array) -> jax.Array:
    places = _unsigned(places)
    shifted = operation(_unsigned(x), take(_POWERS, jnp.minimum(places, 31)))
    return jnp.where(places < 32, shifted, 0).astype(x.dtype)


def _shift_with_sign(x: jax.Array, places: jax.Array) -> jax.Array:
    signed = x.astype(f"int{8 * x.dtype.itemsize}")
    shifted = _shift(jnp.floor_divide, jnp.where(signed < 0, -1 - signed, signed), places)
    return jnp.where(signed < 0, -1 - shifted, shifted).astype(x.dtype)


def _bits_of_float(x: jax.Array) -> jax.Array:
    exponent = (abs(x)[..., None] >= _SCALES[1:]).sum(-1)
    # Its leading 1, which subnormal numbers lack, adds to the exponent.
    significand = jnp.minimum(abs(x) / take(_SCALES, exponent), 2) * 2.0**23
    bits = (exponent * 2**23 + significand.astype(jnp.int32)).astype(jnp.uint32)
    return jnp.where(x != x, _NAN, jnp.where((x < 0) | (1 / x < 0), bits + _SIGN, bits))


def _float_of_bits(bits: jax.Array) -> jax.Array:
    exponent = lax.rem(bits, _SIGN) // _EXPONENT
    fraction = lax.rem(bits, _EXPONENT).astype(jnp.float32) / 2.0**23
    scale = take(np.array([_SCALES[0], *_SCALES, np.inf], np.float32), exponent)
    size = jnp.where(exponent > 0, fraction + 1, fraction) * scale
    size = jnp.where((exponent == 255) & (fraction > 0), np.nan, size)
    return size * jnp.where(bits < _SIGN, 1, -1)


def _bitcast(x: jax.Array, *, new_dtype: Any) -> jax.Array:
    if x.dtype.itemsize != 4 or new_dtype.itemsize != 4:
        raise Untranslatable(f"`bitcast_convert_type` from {x.dtype} to {new_dtype}")
    bits = _bits_of_float(x) if x.dtype.kind == "f" else x.astype(jnp.uint32)
    return _float_of_bits(bits) if new_dtype.kind == "f" else bits.astype(new_dtype)


def _random_bits(key: jax.Array, *, bit_width: int, shape: Any, **settings: Any) -> jax.Array:
    is_plain = not key.shape and bit_width <= 32 and settings.get("num_streams", 1) == 1
    if str(key.dtype) not in _PHILOX_KEYS or not is_plain:
        raise Untranslatable("`random_bits` with a key that depends on its inputs")
    counters = np.arange(math.prod(shape), dtype=np.uint32)
    # A round multiplies the even words, and mixes each product into the other pair.
    even: Any = np.zeros((len(counters), 2), np.uint32)
    odd: Any = np.stack([counters, 0 * counters], -1)
    for step in np.arange(10, dtype=np.uint32):
        round_key = jax.random.key_data(key) + step * _PHILOX_INCREMENTS
        high = lax.mulhi(_PHILOX_MULTIPLIERS[None], even)[:, ::-1]
        even, odd = high ^ odd ^ round_key, (_PHILOX_MULTIPLIERS * jnp.asarray(even))[:, ::-1]
    words = even ^ odd
    return jnp.asarray(words[:, 0] ^ words[:, 1]).reshape(shape).astype(f"uint{bit_width}")


BITS: dict[str, Callable[..., Any]] = {
    "bitcast_convert_type": _bitcast,
    "random_bits": _random_bits,
    "shift_left": functools.partial(_shift, jnp.multiply),
    "shift_right_arithmetic": _shift_with_sign,
    "shift_right_logical": functools.partial(_shift, jnp.floor_divide),
}
ON_INTEGERS: dict[str, Callable[..., Any]] = {
    name: functools.partial(_bitwise, getattr(jnp, f"logical_{name}"))
    for name in ("and", "not", "or", "xor")
}
