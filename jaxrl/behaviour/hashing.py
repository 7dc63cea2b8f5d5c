"""Short digests that are the same in every process."""

import dataclasses
import datetime
import functools
import hashlib
import numbers
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl import files

_SCALARS = (bytes, numbers.Number, range, slice, datetime.date, datetime.timedelta, np.dtype)


@dataclasses.dataclass(frozen=True)
class Table:
    """Bulky data of a problem, such as a model or a file, with a digest for each of its columns.

    Attributes:
      digests: Called only when a run is recorded, since it may take a while.
      tool: A package whose version decides the layout, so that only its own tables compare.
    """

    digests: Callable[[], Mapping[str, str]]
    tool: str | None = None


def digest(*parts: Any) -> str:
    """Of values whose `repr` has no address and no order that a hash decides."""
    return hashlib.blake2b(repr(parts).encode(errors="backslashreplace"), digest_size=8).hexdigest()


def digest_of_scalar(value: Any) -> str | None:
    """None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, re.Pattern):
        return digest(value.pattern, value.flags)
    return digest(value) if value is None or isinstance(value, _SCALARS) else None


def may_be_a_path(value: str | os.PathLike[str]) -> bool:
    """Whether it has a folder or a suffix."""
    return bool(re.fullmatch(r"[^\n]{0,1000}[/\\.][^\n/\\ ]{1,255}", str(value)))


def digest_of_text(value: str | os.PathLike[str], *, is_read: bool) -> str:
    """A path counts by the file that is read there, if one is, and never by where that is."""
    if may_be_a_path(text := str(value)):
        if is_read and os.path.isfile(text):
            status = os.stat(text)
            return _digest_of_file(os.path.abspath(text), status.st_mtime_ns, status.st_size)
        folder = os.path.dirname(text)
        if os.path.isabs(text) and folder != os.path.dirname(folder) and os.path.isdir(folder):
            return digest("a path")
    return digest(text)


@functools.lru_cache(maxsize=256)
def _digest_of_file(path: str, modified: int, size: int) -> str:
    return digest(files.checksum(Path(path)), size)


def digest_of_array(value: Any) -> str:
    """Floats count in single precision, since processors round the last bits of doubles apart."""
    if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.dtype == object:
        return digest(array.shape)
    if array.dtype == np.float64:
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    content = hashlib.blake2b(np.ascontiguousarray(array).reshape(-1).view(np.uint8)).hexdigest()
    return digest(array.dtype.name, array.shape, content)
