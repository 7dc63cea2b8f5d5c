"""Processes that run the same Python on one model, whose arrays span their devices.

Each must launch the same programs in the same order. So whatever could differ between them, such
as a clock or a user's reward, is taken from the leader. Outside `joined`, a process is alone.
"""

import base64
import contextlib
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxrl.core.errors import JaxrlError

Exchange = Callable[[Any], list[Any]]
_joined: list[tuple[Exchange, threading.Thread]] = []


@contextlib.contextmanager
def joined(exchange: Exchange) -> Iterator[None]:
    """`exchange` takes this process's message, and waits for those of all."""
    _joined.append((exchange, threading.current_thread()))
    try:
        yield
    finally:
        _joined.pop()


def is_on() -> bool:
    """Whether other processes take every step with this one."""
    return bool(_joined)


def is_leader() -> bool:
    """Whether this process decides, and writes what is written once."""
    return not _joined or jax.process_index() == 0


def gather(message: Any = None) -> list[Any]:
    """The JSON data of each process, once all have come this far."""
    if not _joined:
        return [message]
    exchange, thread = _joined[-1]
    if thread is not threading.current_thread():
        raise JaxrlError("Only one thread may work on a model that spans several processes.")
    return exchange(message)


def from_leader(message: Any) -> Any:
    """The leader's JSON data."""
    return gather(message if is_leader() else None)[0]


def on_leader(function: Callable[[], Any], like: Any) -> Any:
    """Calls it in the leader alone. All get its arrays, which nest as those of `like` do."""
    if not _joined:
        return function()
    sent = [_encoded(np.asarray(x)) for x in jax.tree.leaves(function())] if is_leader() else None
    return jax.tree.unflatten(jax.tree.structure(like), [_decoded(*x) for x in from_leader(sent)])


def agreed(tree: Any) -> Any:
    """The leader's values of these arrays, on the host."""
    own = jax.tree.map(to_host, tree)
    return on_leader(lambda: own, own)


def is_spread(x: Any) -> bool:
    """Whether it is an array on the devices of several processes."""
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def to_host(x: Any) -> Any:
    """One array, whole. If it spans processes, all of them must ask for it together."""
    if is_spread(x) and not x.is_fully_replicated:
        x = jax.device_put(x, NamedSharding(x.sharding.mesh, PartitionSpec()))
    return jax.device_get(x)


def put(x: Any, sharding: Sharding | None) -> jax.Array:
    """`jax.device_put` of one array, which would first compare the copies of all processes."""
    if sharding is None or sharding.is_fully_addressable or is_spread(x):
        placed: jax.Array = jax.device_put(x, sharding)
        return placed
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index], x.dtype)


def _encoded(x: np.ndarray) -> list[Any]:
    return [x.dtype.name, x.shape, base64.b64encode(zlib.compress(x.tobytes(), 1)).decode()]


def _decoded(dtype: str, shape: list[int], text: str) -> np.ndarray:
    content = bytearray(zlib.decompress(base64.b64decode(text)))
    return np.frombuffer(content, jnp.dtype(dtype)).reshape(shape)
