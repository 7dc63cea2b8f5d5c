"""Keys depend on seed, purpose and iteration alone, so pausing or evaluating changes nothing."""

import enum
from typing import Any

import jax
import jax.numpy as jnp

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
    return jax.random.wrap_key_data(
        jax.random.bits(key, (*shape, 2), jnp.uint32), impl="philox4x32"
    )
