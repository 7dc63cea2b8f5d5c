"""Calls NumPy code from a compiled program, in a form that JAX's disk cache accepts."""

import ctypes
import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrl.core import hardware
from jaxrl.envs.physics import xla_handlers

Fill = Callable[..., None]
"""`fill(output, *arguments)` writes the whole of `output`, and keeps none of the arrays."""


def call_on_host(
    identity: str, fill: Fill, result: jax.ShapeDtypeStruct, *arguments: jax.Array
) -> jax.Array:
    """The array that `fill` writes.

    `identity` must spell out all that decides what `fill` computes: the first function that is
    given with it serves every later call of the same shapes.
    """
    if hardware.platform() != "cpu":  # Only a CPU can lend its buffers.

        def compute(*arguments: Any) -> np.ndarray:
            fill(output := np.empty(result.shape, result.dtype), *map(np.asarray, arguments))
            return output

        copied: jax.Array = jax.pure_callback(compute, result, *arguments)
        return copied
    arrays: list[Any] = [result, *arguments]
    layouts = [(x.shape, np.dtype(x.dtype)) for x in arrays]

    @functools.lru_cache(1024)  # A loop passes the same buffers at every step.
    def arrays_at(*addresses: int) -> list[np.ndarray]:
        return [_array_at(x, *layout) for x, layout in zip(addresses, layouts, strict=True)]

    name = f"jaxrl_{hashlib.sha256(f'{identity} {layouts}'.encode()).hexdigest()}"
    xla_handlers.register(name, "cpu", lambda _, at: fill(*arrays_at(at[-1], *at[:-1])))
    filled: jax.Array = jax.ffi.ffi_call(name, result)(*arguments)
    return filled


def _array_at(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory)
