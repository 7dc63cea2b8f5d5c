"""Which axis of a device mesh splits which axis of an array."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrl.core import ConfigError
from jaxrl.llm.models.architecture import Architecture, describe_weights

# `data` splits the batch and, as in FSDP, the weights. `model` splits heads and wide layers.
_MESH_AXES = {
    **dict.fromkeys(("batch", "hidden"), "data"),
    **dict.fromkeys(("heads", "kv_heads", "mlp", "vocab"), "model"),
}


def checked_mesh(mesh: Mesh) -> Mesh:
    """The same devices, with axes whose communication the compiler chooses."""
    if not isinstance(mesh, Mesh) or not set(mesh.axis_names) <= set(_MESH_AXES.values()):
        raise ConfigError(f"mesh={mesh} must be a Mesh whose axes are 'data', 'model' or both.")
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def sharding(mesh: Mesh, shape: tuple[int, ...], axes: tuple[str, ...] = ()) -> NamedSharding:
    """An axis that is not named, or that the mesh does not divide, stays whole."""
    pairs = zip(shape, (_MESH_AXES.get(axis, "") for axis in axes), strict=False)
    split = (x if x in mesh.shape and size % mesh.shape[x] == 0 else None for size, x in pairs)
    return NamedSharding(mesh, PartitionSpec(*split))


def of_weights(mesh: Mesh, architecture: Architecture, tree: Any) -> Any:
    """A sharding for each array, in records that hold copies of a model's weights anywhere."""
    axes = {path: x.axes for path, x in jax.tree.leaves_with_path(describe_weights(architecture))}

    def place(path: Any, x: Any) -> NamedSharding:
        keys = tuple(key for key in path if not isinstance(key, jax.tree_util.GetAttrKey))
        ends = (keys[start:] for start in range(len(keys)))
        return sharding(mesh, x.shape, next((axes[end] for end in ends if end in axes), ()))

    return jax.tree.map_with_path(place, tree)


def split_rows(mesh: Mesh | None, tree: Any) -> Any:
    """Spreads the first axis of each array over the mesh, if there is one."""
    if mesh is None:
        return tree
    shardings = jax.tree.map(lambda x: sharding(mesh, x.shape, ("batch",)), tree)
    return jax.lax.with_sharding_constraint(tree, shardings)


def replicated(mesh: Mesh | None, tree: Any) -> Any:
    """Within `jit`, puts each array whole on every device, so that every host can read it."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def data_size(mesh: Mesh | None) -> int:
    """Into how many parts `split_rows` cuts a batch whose size it divides."""
    return 1 if mesh is None else mesh.shape.get("data", 1)


def created(mesh: Mesh | None, architecture: Architecture, make: Callable[[], Any]) -> Any:
    """What `make` computes from small arrays, with no weight ever whole on one device."""
    if mesh is None:
        return make()
    return jax.jit(make, out_shardings=of_weights(mesh, architecture, jax.eval_shape(make)))()


def spans_processes(shape: tuple[int, ...] | None) -> bool:
    """Whether a mesh needs more devices than any one of several processes has."""
    if shape is None or jax.process_count() == 1:
        return False
    return math.prod(shape) > max(
        collections.Counter(x.process_index for x in jax.devices()).values()
    )


def make_mesh(shape: tuple[int, ...] | None) -> Mesh | None:
    """Of the first local devices, or if those are too few, of those of all processes."""
    if shape is None:
        return None
    devices, needed = jax.local_devices(), math.prod(shape)
    if spans_processes(shape):
        devices = _of_all_processes(shape, jax.devices())
    if needed > len(devices):
        raise ConfigError(
            f"mesh={shape} needs {needed} devices, and there are {len(devices)}. To use those of "
            "several hosts, start the same command on each with --distributed."
        )
    return checked_mesh(Mesh(np.array(devices[:needed]).reshape(shape), ("data", "model")))


def _of_all_processes(shape: tuple[int, ...], devices: Sequence[Any]) -> list[Any]:
    """Process by process, so that `model`, which communicates most, has the fastest links."""
    counts, width = collections.Counter(x.process_index for x in devices), shape[-1]
    if math.prod(shape) != len(devices):
        raise ConfigError(
            f"mesh={shape} has {math.prod(shape)} devices. A mesh that is too large for one "
            f"process must have exactly the {len(devices)} of all {len(counts)} processes."
        )
    if odd := [count for count in counts.values() if count % width and width % count]:
        raise ConfigError(
            f"In mesh={shape}, the size {width} of `model` must divide the {odd[0]} devices of a "
            "process, or be a multiple of them."
        )
    return sorted(devices, key=lambda x: (x.process_index, x.id))
