"""Named arrays in an Orbax checkpoint, which any process writes and reads by itself."""

import asyncio
import errno
import logging
import os
import threading
from collections.abc import Sequence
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


def save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Raises `OSError` if the disk refuses."""
    try:
        # Orbax's default layout, OCDBT, silently saves nothing under a path with brackets in it.
        with _lock, _checkpointer(use_ocdbt=False) as checkpointer:
            checkpointer.save(path, arrays)
    except ValueError as error:
        if code := _disk_error(str(error)):
            raise OSError(code, os.strerror(code)) from None
        raise


def load(path: Path) -> dict[str, np.ndarray]:
    """What `save` wrote."""
    # Orbax finds the layout by itself. Told that it is not OCDBT, it would first build a tree from
    # the dots in the names, and fail if it met both `foot` and `foot.left`.
    with _lock, _checkpointer(use_ocdbt=True) as checkpointer:
        return dict(checkpointer.restore(path))


class _OwnArrays(ocp.type_handlers.NumpyHandler):
    """With Orbax's own handlers only the first process can save a batch.

    That for NumPy writes nothing in the others, and that for JAX refuses a process's own arrays.
    And when one write fails, as on a full disk, they print tracebacks from their threads.
    """

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        for error in await asyncio.gather(*map(_write, values, infos), return_exceptions=True):
            if error:
                raise error
        return []


async def _write(value: np.ndarray, info: Any) -> None:
    await info.await_path_creation()
    spec = {
        "driver": "zarr",
        "kvstore": {"driver": "file", "path": str(info.parent_dir / info.name)},
        "metadata": {"compressor": {"id": "zstd"}, "chunks": list(value.shape)},
    }
    store = await tensorstore.open(spec, create=True, dtype=value.dtype, shape=value.shape)
    await store.write(value, can_reference_source_data_indefinitely=True)


def _checkpointer(*, use_ocdbt: bool) -> Any:
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _OwnArrays()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without one.
    )
    logging.getLogger("absl").addFilter(_is_news)
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=use_ocdbt, multiprocessing_options=alone, type_handler_registry=handlers
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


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
