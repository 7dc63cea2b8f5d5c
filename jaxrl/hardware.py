"""Facts about the machine."""

import contextlib
import importlib.metadata
import os
from collections.abc import Iterator
from pathlib import Path
from platform import python_version
from typing import Any

import jax
import psutil

_PACKAGES = (
    *("jaxrl", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"),
    *("mujoco-core", "mujoco-mjx", "warp-lang", "playground", "gymnasium"),
)
_CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_USABLE_SHARE_OF_MEMORY = 0.8
_targets: list[str] = []


def platform() -> str:
    """What programs are traced for: `cpu`, `gpu` or `tpu`. Code that differs by device asks it."""
    return _targets[-1] if _targets else jax.default_backend()


@contextlib.contextmanager
def targeting(target: str) -> Iterator[None]:
    """Traces for a device that this machine may lack. JAX's caches would mix the two up."""
    jax.clear_caches()
    _targets.append(target)
    try:
        yield
    finally:
        _targets.pop()
        jax.clear_caches()


def cpu_count() -> int:
    """The cores that this process may use, which under a scheduler are not all of them."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def devices() -> list[Any]:
    """Those of this process, or only the one that `jax.default_device` names."""
    chosen = jax.config.values["jax_default_device"]
    return [chosen] if isinstance(chosen, jax.Device) else list(jax.local_devices(backend=chosen))


def device_memory() -> int:
    """The bytes that the default device can hold."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    total = int(psutil.virtual_memory().total)
    try:
        return min(total, int(_CONTAINER_MEMORY_LIMIT.read_text()))
    except (OSError, ValueError):
        return total


def usable_memory() -> int:
    """The share of `device_memory` that jaxrl plans to fill, unless it is given a limit."""
    return int(_USABLE_SHARE_OF_MEMORY * device_memory())


def describe_machine() -> dict[str, Any]:
    """What it takes, beyond its settings, to repeat a run."""
    versions = {"python": python_version()}
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    device = jax.local_devices()[0]
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "cpu_cores": cpu_count(),
        "matmul_precision": jax.config.values["jax_default_matmul_precision"] or "default",
        "x64": bool(jax.config.values["jax_enable_x64"]),
        "versions": versions,
    }
