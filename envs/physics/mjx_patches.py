"""Replaces parts of MJX, which offers no other way in."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import jax

Patches = Mapping[tuple[ModuleType, str], Any]

# Another thread's trace must not see them.
_tracing = threading.RLock()


@contextlib.contextmanager
def patched(patches: Patches) -> Iterator[None]:
    """Gives each `(module, name)` another value, while one of our programs is traced."""
    with _tracing, contextlib.ExitStack() as undo:
        for (module, name), value in patches.items():
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


@functools.cache
def default_to_a_local_device() -> None:
    """MJX takes the first device of all processes, and Playground and brax can name no other."""
    from mujoco.mjx._src import io

    resolve = io._resolve_impl_and_device

    def resolve_locally(impl: Any, device: Any = None) -> Any:
        impl, found = resolve(impl, device)
        return impl, device or jax.local_devices(backend=found.platform)[0]

    io._resolve_impl_and_device = resolve_locally
