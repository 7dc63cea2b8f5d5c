"""Named arrays in an Orbax checkpoint, which any process writes and reads by itself.

An array that is split over devices has a chunk for each shard, which the shard's process writes.
"""

import asyncio
import contextlib
import errno
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from jaxrl.core import files

# Orbax numbers its operations in a global counter.
_lock = threading.Lock()
_ORBAX_FOLDER = f"{Path(ocp.__file__).parent}{os.sep}"
_DISK_ERRORS = (*files.DISK_IS_FULL, errno.EACCES, errno.EROFS, errno.EIO)


def save(path: Path, arrays: Mapping[str, Any]) -> None:
    """All but the shards, which `save_shards` adds. Raises `OSError` if the disk refuses."""
    split = {name: x for name, x in arrays.items() if _is_split(x)}
    # As NumPy arrays, so that no device layout is stored. The blank ones take no memory.
    tree = {
        name: np.broadcast_to(np.zeros((), x.dtype), x.shape) if name in split else np.asarray(x)
        for name, x in arrays.items()
    }
    # Orbax's default layout, OCDBT, silently saves nothing under a path with brackets in it.
    with _disk_errors(), _lock, _checkpointer(split, use_ocdbt=False) as checkpointer:
        checkpointer.save(path, tree)


def save_shards(path: Path, arrays: Mapping[str, Any]) -> list[Path]:
    """Those that this process holds, an array at a time. Returns their files."""
    written = []
    for name, x in ((name, x) for name, x in arrays.items() if _is_split(x)):
        own, chunk = [one for one in x.addressable_shards if not one.replica_id], _chunk(x)
        with _disk_errors():
            # A network disk may not show yet what `save` wrote in another process.
            store = _open(path / name, x, open=True, assume_metadata=True).result()
            for write in [store[one.index].write(np.asarray(one.data)) for one in own]:
                write.result()
        for one in own:
            place = ((part.start or 0) // size for part, size in zip(one.index, chunk, strict=True))
            written.append(path / name / ".".join(map(str, place)))
    return written


def find(path: Path, name: str) -> Any:
    """One array, or None. It is a TensorStore, which reads only the parts that are asked for."""
    if not (path / name).is_dir():
        return None
    # Or a chunk that this host cannot see would be read as zeros.
    spec = _spec(path / name) | {"fill_missing_data_reads": False}
    return tensorstore.open(spec, read=True).result()


def load(path: Path) -> dict[str, np.ndarray]:
    """What `save` wrote."""
    # Orbax finds the layout by itself. Told that it is not OCDBT, it would first build a tree from
    # the dots in the names, and fail if it met both `foot` and `foot.left`.
    with _lock, _checkpointer({}, use_ocdbt=True) as checkpointer:
        return dict(checkpointer.restore(path))


class _OwnArrays(ocp.type_handlers.NumpyHandler):
    """With Orbax's own handlers only the first process can save a batch.

    That for NumPy writes nothing in the others, and that for JAX refuses a process's own arrays.
    And when one write fails, as on a full disk, they print tracebacks from their threads.
    """

    def __init__(self, split: Mapping[str, jax.Array]) -> None:
        super().__init__()
        self._split = split

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        arrays = [self._split.get(info.name, x) for x, info in zip(values, infos, strict=True)]
        for error in await asyncio.gather(*map(_write, arrays, infos), return_exceptions=True):
            if error:
                raise error
        return []


async def _write(value: Any, info: Any) -> None:
    await info.await_path_creation()
    store = await _open(info.parent_dir / info.name, value, create=True)
    if not _is_split(value):
        await store.write(value, can_reference_source_data_indefinitely=True)


def _is_split(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_replicated


def _chunk(x: Any) -> list[int]:
    return list(x.sharding.shard_shape(x.shape) if _is_split(x) else x.shape)


def _spec(folder: Path) -> dict[str, Any]:
    return {"driver": "zarr", "kvstore": {"driver": "file", "path": str(folder)}}


def _open(folder: Path, like: Any, **mode: Any) -> Any:
    spec = _spec(folder) | {"metadata": {"compressor": {"id": "zstd"}, "chunks": _chunk(like)}}
    return tensorstore.open(spec, dtype=like.dtype, shape=like.shape, **mode)


def _checkpointer(split: Mapping[str, jax.Array], *, use_ocdbt: bool) -> Any:
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _OwnArrays(split)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without one.
    )
    logging.getLogger("absl").addFilter(_is_news)
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=use_ocdbt, multiprocessing_options=alone, type_handler_registry=handlers
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if code := _disk_error(str(error)):
            raise OSError(code, os.strerror(code)) from None
        raise


def _disk_error(text: str) -> int | None:
    """TensorStore reports the operating system's errors as text."""
    return next((code for code in _DISK_ERRORS if os.strerror(code) in text), None)


def _is_news(record: logging.LogRecord) -> bool:
    """Whether to keep a line of absl's logger, which Orbax shares with the user's script.

    Orbax narrates every save, warns that there is no OCDBT data, and logs errors that it raises.
    """
    if not (_lock.locked() and record.pathname.startswith(_ORBAX_FOLDER)):
        return True
    if record.levelno < logging.WARNING:
        return logging.getLogger("absl").isEnabledFor(logging.DEBUG)
    text = record.getMessage()
    return "Skipping merge of OCDBT" not in text and not _disk_error(text)
