"""Stores a record as an `.npz` file: its arrays, and a JSON description of how they nest."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import files
from jaxrl.core.errors import StorageError
from jaxrl.core.record import EARLIER, Record, find_type, type_name

_HEADER = "header"
# A flipped bit may also claim an unknown compression, or a password.
_SIGNS_OF_DAMAGE = (ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile)


def save(path: Path, record: Record) -> None:
    """Writes a record whose fields hold arrays, plain values, containers and other records."""
    arrays: dict[str, Any] = {}
    header = {"format_version": files.FORMAT_VERSION, "root": _encode(record, "root", arrays)}
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays, **{_HEADER: np.array(json.dumps(header))})
    files.write_atomically(path, buffer.getvalue())


def load(path: Path, *, on_host: bool = False) -> Any:
    """Reads what `save` wrote. It builds only records whose classes are already defined."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            header = files.parse_document(str(arrays[_HEADER]), path, "root")
            return _decode(header["root"], arrays, np.asarray if on_host else jnp.asarray)
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error.strerror or error}.") from error
    except _SIGNS_OF_DAMAGE as error:
        raise StorageError(f"{path} is damaged or was not written by jaxrl ({error}).") from error


def earlier_values(cls: Any) -> dict[str, Any]:
    """What each field is in a file that lacks it: its `earlier`, or else its default."""
    values = {}
    for field in dataclasses.fields(cls):
        # A subclass that gives an option another default does not change what old runs did.
        versions = (vars(x).get("__dataclass_fields__", {}).get(field.name) for x in cls.__mro__)
        if declared := [x.metadata[EARLIER] for x in versions if x and EARLIER in x.metadata]:
            values[field.name] = declared[0]
        elif field.default is not dataclasses.MISSING:
            values[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            values[field.name] = field.default_factory()
    return values


def _encode(value: Any, path: str, arrays: dict[str, Any]) -> Any:
    def child(name: Any, item: Any) -> Any:
        return _encode(item, f"{path}/{name}", arrays)

    if isinstance(value, jax.Array | np.ndarray | np.generic):
        arrays[path] = np.asarray(value)
        return {"array": path, "dtype": value.dtype.name}
    if isinstance(value, Record):
        names = sorted(getattr(value, "__dataclass_fields__", ()))  # Not its cached properties.
        fields = {name: child(name, vars(value)[name]) for name in names if name in vars(value)}
        return {"record": type_name(type(value)), "fields": fields}
    if isinstance(value, Mapping):
        return {"dict": [[name, child(name, item)] for name, item in value.items()]}
    if type(value) in (list, tuple):
        return {type(value).__name__: [child(i, item) for i, item in enumerate(value)]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise StorageError(
        f"Cannot store the {type(value).__name__} at {path}: use arrays, numbers, strings, "
        "dicts, lists and tuples."
    )


def _decode(node: Any, arrays: Mapping[str, np.ndarray], place: Callable[[Any], Any]) -> Any:
    match node:
        case {"array": name, "dtype": dtype}:
            # NumPy stores bfloat16 as raw bytes.
            return place(arrays[name].view(jnp.dtype(dtype)))
        case {"record": name, "fields": fields}:
            if (kind := find_type(name)) is None:
                raise StorageError(f"This file needs the class {name}. Define or import it first.")
            stored = {field: _decode(item, arrays, place) for field, item in fields.items()}
            return kind(**earlier_values(kind) | stored)
        case {"dict": pairs}:
            return {name: _decode(item, arrays, place) for name, item in pairs}
        case {"list": items}:
            return [_decode(item, arrays, place) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, arrays, place) for item in items)
    return node
