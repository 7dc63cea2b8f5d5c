"""Facts about the machine."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from platform import machine, python_version
from typing import Any

import jax
import psutil

import jaxrl

_PACKAGES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"),
    *("mujoco-core", "mujoco-mjx", "warp-lang", "playground", "gymnasium"),
)
_CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
_CONTAINER_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")
_CPU_FACTS = Path("/proc/cpuinfo")
_USABLE_SHARE_OF_MEMORY = 0.8
_memory_limits: list[int] = []
_jobs: list[None] = []  # A list, since threads can change one without a lock.


@dataclasses.dataclass(frozen=True)
class Card:
    """An NVIDIA GPU."""

    name: str
    capability: tuple[int, int]


H100 = Card("NVIDIA H100 80GB HBM3", (9, 0))
_targets: list[tuple[str, Card | None]] = []


def platform() -> str:
    """What programs are traced for: `cpu`, `gpu` or `tpu`. Code that differs by device asks it."""
    return _targets[-1][0] if _targets else jax.default_backend()


def card() -> Card | None:
    """The NVIDIA GPU that programs are traced for, if it is one."""
    if _targets:
        return _targets[-1][1]
    device = devices()[0]
    found = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return Card(device.device_kind, (int(found[1]), int(found[2]))) if found else None


@contextlib.contextmanager
def targeting(target: str, card: Card = H100) -> Iterator[None]:
    """Traces for a device that this machine may lack. JAX's caches would mix the two up."""
    jax.clear_caches()
    _targets.append((target, card if target == "gpu" else None))
    try:
        yield
    finally:
        _targets.pop()
        jax.clear_caches()


def has_bfloat16() -> bool:
    """Whether the default device can multiply in it. NVIDIA's cards before Ampere cannot."""
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return not re.fullmatch(r"[1-7]\.\d", capability)


def computed_once(x: jax.Array) -> jax.Array:
    """Keeps XLA from repeating the work for `x` in each kernel that reads it, on a CPU."""
    result: jax.Array = jax.lax.optimization_barrier(x) if platform() == "cpu" else x
    return result


def cpu_count() -> int:
    """The cores that this process may use: under a scheduler or in a container, not all."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _container_cores())


@functools.cache
def _container_cores() -> int:
    try:
        quota, period = map(int, _CONTAINER_CPU_LIMIT.read_text().split())
    except (OSError, ValueError):
        return sys.maxsize
    return math.ceil(quota / period)


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    """Counts one more job among those that divide the cores."""
    _jobs.append(None)
    try:
        yield
    finally:
        _jobs.pop()


def job_count() -> int:
    """The jobs that divide the cores now, or 1."""
    return max(1, len(_jobs))


def cores_for_a_job() -> int:
    """The threads that one job should use now."""
    return max(1, cpu_count() // job_count())


def devices() -> list[Any]:
    """Those of this process, or only the one that `jax.default_device` names."""
    chosen = jax.config.values["jax_default_device"]
    return [chosen] if isinstance(chosen, jax.Device) else list(jax.local_devices(backend=chosen))


def workers() -> list[Any]:
    """The device of each batch that can train at the same time as the others.

    A CPU comes once for each core, since XLA gets little from several on small networks. Calls from
    different threads run side by side, and share one compiled program.
    """
    found = devices()
    return found * cpu_count() if platform() == "cpu" and len(found) == 1 else found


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
    return int(_USABLE_SHARE_OF_MEMORY * min([device_memory(), *_memory_limits]))


@contextlib.contextmanager
def limiting_memory(limit: int) -> Iterator[None]:
    """Plans as if a device held no more, so that unlike hosts choose the same sizes."""
    _memory_limits.append(limit)
    try:
        yield
    finally:
        _memory_limits.pop()


def processor() -> str:
    """Its name and clock rate, where Linux tells them."""
    try:
        facts = dict(re.findall(r"(?m)^(model name|cpu MHz)\s*: (.*)$", _CPU_FACTS.read_text()))
        return f"{facts['model name']} at {float(facts['cpu MHz']) / 1000:.2f} GHz"
    except (OSError, KeyError):
        return machine()


@functools.cache
def _versions() -> dict[str, str]:
    # The metadata of an editable install keeps the version that it was installed with.
    versions = {"python": python_version(), "jaxrl": jaxrl.__version__}
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return versions


def describe_machine() -> dict[str, Any]:
    """What it takes, beyond its settings, to repeat a run."""
    device = jax.local_devices()[0]
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "cpu_cores": cpu_count(),
        "matmul_precision": jax.config.values["jax_default_matmul_precision"] or "default",
        "x64": bool(jax.config.values["jax_enable_x64"]),
        "versions": dict(_versions()),
    }
