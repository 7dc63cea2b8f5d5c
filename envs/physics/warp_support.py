"""Whether Warp can run here."""

import importlib.util
from typing import Any

import jax

from jaxrl.core import ConfigError


def obstacle(device: Any) -> str | None:
    """Why Warp cannot run on one of JAX's devices, if it cannot. This starts Warp."""
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    if device.platform != "cpu" and not is_nvidia:
        return "needs an NVIDIA GPU or a CPU"
    if importlib.util.find_spec("warp") is None:
        return "needs the warp-lang package"
    import warp as wp  # Late, because it takes a second.

    # By default it prints a line for every kernel that it loads, through the progress bar.
    if wp.config.log_level == wp.LOG_INFO:
        wp.config.log_level = wp.LOG_WARNING
    wp.init()
    return _gpu_obstacle(wp, device.local_hardware_id) if is_nvidia else None


def require(what: str, remedy: str) -> None:
    """Refuses before training, since Warp itself would fail only inside the first step."""
    if reason := obstacle(jax.local_devices()[0]):
        raise ConfigError(f"{what} {reason}. {remedy}")


def _gpu_obstacle(wp: Any, ordinal: int) -> str | None:
    toolkit, driver = wp.get_cuda_toolkit_version(), wp.get_cuda_driver_version()
    if toolkit is None:
        return "needs a build of warp-lang with CUDA"
    # The solver's loop is a conditional node of a graph, which came with CUDA 12.4.
    if driver is not None and driver < (oldest := max((toolkit[0], 0), (12, 4))):
        versions = [f"{major}.{minor}" for major, minor in (oldest, driver)]
        return f"needs an NVIDIA driver for CUDA {versions[0]}, and this one is for {versions[1]}"
    if not wp.is_cuda_available():
        return "cannot reach the GPU"
    gpu = wp.get_cuda_device(ordinal)
    if gpu.arch < (lowest := min(wp.get_cuda_supported_archs())):
        return f"needs a GPU of compute capability {lowest / 10}, and this one has {gpu.arch / 10}"
    if not gpu.is_mempool_supported:  # Kernels allocate their temporaries inside a graph.
        return "needs a GPU with memory pools"
    return None
