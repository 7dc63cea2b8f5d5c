"""Keys depend on seed, purpose and iteration alone, so pausing or evaluating changes nothing."""

import enum
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from jaxrl.core.hardware import computed_once

MAX_SEED = 2**32 - 1


class Stream(enum.IntEnum):
    """The purposes of random numbers. Stored runs depend on these values."""

    INIT = 0
    TRAIN = 1
    EVALUATE = 2
    TEST = 3


def stream_key(seed: Any, stream: Stream, iteration: Any = 0) -> jax.Array:
    """The key of one seed for one purpose at one iteration."""
    key = jax.random.fold_in(jax.random.key(seed), int(stream))
    return jax.random.fold_in(key, iteration)


def fast_keys(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Keys for use inside a loop, all drawn at once.

    On a CPU, a draw from Philox is one kernel and one from JAX's default is a loop of dozens.
    """
    return fast_key(jax.random.bits(key, (*shape, 2), jnp.uint32))


def fast_key(words: jax.Array) -> jax.Array:
    """Keys of that kind, each from two 32-bit words."""
    return jax.random.wrap_key_data(words, impl=_PHILOX_DRAWN_ONCE)


def normal(key: jax.Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> jax.Array:
    """The numbers of `jax.random.normal`, in kernels that a CPU vectorises: three times as fast."""
    above_minus_one = np.nextafter(np.array(-1, dtype), np.array(0, dtype))
    uniform = computed_once(jax.random.uniform(key, shape, dtype, above_minus_one, 1))
    return computed_once(math.sqrt(2) * jax.lax.erf_inv(uniform))


def _philox(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="philox4x32")


def _words(key: jax.Array) -> jax.Array:
    return computed_once(jax.random.key_data(key))


# Philox's own numbers. XLA would copy the generator into every reader, and vectorise none of them.
_PHILOX_DRAWN_ONCE = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _words(jax.random.key(seed, impl="philox4x32")),
    split=lambda words, shape: _words(jax.random.split(_philox(words), shape)),
    fold_in=lambda words, data: _words(jax.random.fold_in(_philox(words), data)),
    random_bits=lambda words, width, shape: computed_once(
        jax.random.bits(_philox(words), shape, f"uint{width}")
    ),
    name="jaxrl_philox",
    tag="phx",
)
