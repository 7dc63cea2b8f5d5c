"""MJX puts its arrays on the first device of all processes, which only one of them can reach."""

import functools
from typing import Any

import jax


@functools.cache
def default_to_a_local_device() -> None:
    """Also for the calls that Playground and brax make, which offer no way to name a device."""
    from mujoco.mjx._src import io

    resolve = io._resolve_impl_and_device

    def resolve_locally(impl: Any, device: Any = None) -> Any:
        impl, found = resolve(impl, device)
        return impl, device or jax.local_devices(backend=found.platform)[0]

    io._resolve_impl_and_device = resolve_locally
