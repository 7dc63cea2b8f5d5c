"""Devices that can be compiled for, from the descriptions inside XLA's CUDA plug-in."""

import importlib.util
import mmap
import sys
from pathlib import Path

from jax.experimental import topologies

from jaxrl.core.hardware import H100


def absent_cards(count, name=H100.name):
    if name == "NVIDIA L4":  # The plug-in lacks it. A block has the same limits as on an A6000.
        text = _description("NVIDIA RTX A6000").replace("minor: 6", "minor: 9")
    else:
        text = _description(name)
    return topologies.get_topology_desc(
        "gpu", "cuda", target_config=text, topology=f"1x1x{count}"
    ).devices


def _description(name):
    folder = Path(importlib.util.find_spec("jax_plugins.xla_cuda13").origin).parent
    last_line = f'device_description_str: "{name}"'.encode()
    with (folder / "xla_cuda_plugin.so").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    if (end := library.find(last_line)) < 0:
        sys.exit(f"This version of JAX's CUDA plug-in does not describe the {name}.")
    return library[library.rfind(b"gpu_device_info {", 0, end) : end + len(last_line)].decode()
