"""Keys depend on seed, purpose and iteration alone, so pausing or evaluating changes nothing."""

import enum
from typing import Any

import jax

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
