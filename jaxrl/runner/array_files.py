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

# Orbax numbers its operations in a global counter.
_lock = threading.Lock()


def save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Raises `OSError` if the disk refuses."""
    try:
        with _lock, _checkpointer() as checkpointer:
            checkpointer.save(path, arrays)
    except ValueError as error:
        # TensorStore reports the operating system's errors as text.
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO):
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from error
        raise


def load(path: Path) -> dict[str, np.ndarray]:
    """What `save` wrote."""
    with _lock, _checkpointer() as checkpointer:
        return dict(checkpointer.restore(path))


class _OwnArrays(ocp.type_handlers.NumpyHandler):
    """Orbax takes NumPy arrays to be equal on all processes, and has only the first write them."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        await asyncio.gather(*map(_write, values, infos))
        return []


async def _write(value: np.ndarray, info: Any) -> None:
    await info.await_path_creation()
    spec = {
        "driver": "zarr",
        "kvstore": {"driver": "file", "path": str(info.parent_dir / info.name)},
        "metadata": {"compressor": {"id": "zstd"}},
    }
    store = await tensorstore.open(spec, create=True, dtype=value.dtype, shape=value.shape)
    await store.write(value)


def _checkpointer() -> Any:
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _OwnArrays() if own else ocp.type_handlers.NumpyHandler()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without one.
    )
    # Orbax's default layout, OCDBT, silently saves nothing under a path with brackets in it.
    logging.getLogger("absl").addFilter(_is_not_about_ocdbt)
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, multiprocessing_options=alone, type_handler_registry=handlers
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _is_not_about_ocdbt(record: logging.LogRecord) -> bool:
    """Orbax warns at every save that there is no OCDBT data to merge."""
    return "Skipping merge of OCDBT" not in str(record.msg)
