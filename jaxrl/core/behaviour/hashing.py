"""Short digests that are the same in every process, and what must stay out of them."""

import dataclasses
import datetime
import hashlib
import numbers
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import psutil

_BEGAN = psutil.Process().create_time()
_SCALARS = (bytes, numbers.Number, range, slice, datetime.date, datetime.timedelta, np.dtype)
_HIDDEN = "not recorded"
_CREDENTIAL = re.compile(
    r"(?i)api.?key|passw(or)?d|authorization|(client|api|app).?secret|secret.?(access.?)?key"
    r"|(access|auth|api|bearer|hf|hub).?token"
)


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
    if isinstance(value, int):  # Python refuses to print a long one in decimal.
        return digest(hex(value))
    return digest(value) if value is None or isinstance(value, _SCALARS) else None


def digest_of_array(value: Any) -> str:
    """Fractions count in single precision, since processors round doubles' last bits apart."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.dtype == np.float64 and (array != np.rint(array)).any():
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    content = hashlib.blake2b(
        np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    ).hexdigest()
    return digest(array.dtype.name, array.shape, content)


def is_a_clock_reading(value: Any) -> bool:
    """Whether it is a time since this process began, such as a start that a log counts from."""
    if isinstance(value, datetime.datetime):
        value = value.timestamp()
    elif type(value) is not float or value == round(value, 3):
        return False
    age = time.time() - _BEGAN + 1
    return any(0 <= clock() - value <= age for clock in (time.time, time.perf_counter))


def is_a_credential(name: Any, value: Any) -> bool:
    """It decides no result, may be replaced at any time, and must not be stored."""
    return isinstance(value, str) and isinstance(name, str) and bool(_CREDENTIAL.search(name))


def without_credentials(data: Any) -> Any:
    """JSON data, with a placeholder for each."""
    if isinstance(data, list):
        return [without_credentials(item) for item in data]
    if not isinstance(data, dict):
        return data
    return {name: _hidden(name, item) for name, item in data.items()}


def _hidden(name: Any, item: Any) -> Any:
    """A sweep's values are numbered, so that its runs keep different labels."""
    if is_a_credential(name, item):
        return item if item.startswith(_HIDDEN) else _HIDDEN
    if isinstance(item, list) and all(is_a_credential(name, x) for x in item):
        return [f"{_HIDDEN} #{number}" for number in range(1, len(item) + 1)]
    return without_credentials(item)
