"""Replaces parts of MJX, which offers no other way in."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import jax

from jaxrl.core import hardware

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


@contextlib.contextmanager
def stepping(patches: Patches) -> Iterator[None]:
    """What MJX is traced under: a task's patches, and no hang on a CPU.

    Accelerators multiply in reduced precision by default, which contacts do not tolerate.
    """
    from mujoco.mjx._src import forward

    # JAX remembers the precision in which it first saw an array, even after x64 is switched.
    tableau = {(forward, name): getattr(forward, name).copy() for name in ("_RK4_A", "_RK4_B")}
    with (
        patched({**patches, **tableau}),
        patched(_factorizing_in_turn(forward)),
        jax.default_matmul_precision("highest"),
    ):
        yield


def _factorizing_in_turn(forward: ModuleType) -> Patches:
    """Makes the integrator's factorisation wait for the solver's.

    On a CPU, each stack of factorisations holds a thread of XLA's pool while it waits for the
    others. With two cores, two at once would wait for ever.
    """
    solve = forward.forward

    def solve_first(model: Any, data: Any) -> Any:
        data = solve(model, data)
        # XLA keeps a product with 0, which is how the one comes to depend on the other.
        nothing = 0 * jax.lax.stop_gradient(data.qacc).sum()
        return data.tree_replace({"_impl.M": data._impl.M + nothing})

    return {(forward, "forward"): solve_first} if hardware.platform() == "cpu" else {}


@functools.cache
def default_to_a_local_device() -> None:
    """MJX takes the first device of all processes, and Playground and brax can name no other."""
    from mujoco.mjx._src import io

    resolve = io._resolve_impl_and_device

    def resolve_locally(impl: Any, device: Any = None) -> Any:
        impl, found = resolve(impl, device)
        return impl, device or jax.local_devices(backend=found.platform)[0]

    io._resolve_impl_and_device = resolve_locally
