"""Calls NumPy code from a compiled program, in a form that JAX's disk cache accepts.

JAX stores no program with a Python callback, but does store one that calls a handler of XLA's
foreign function interface by name. The structures here are the leading fields of its C API.
"""

import ctypes
import functools
import hashlib
import math
import operator
import threading
from collections.abc import Callable, Generator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import jax
import numpy as np

from jaxrl import hardware

Fill = Callable[..., None]
"""`fill(output, *arguments)` writes the whole of `output`, and keeps none of the arrays."""

_API_VERSION = (0, 3)
_METADATA_QUERY, _UNKNOWN_ERROR = 1, 2


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_HEADER = {"struct_size": c_size_t, "extension": c_void_p}
_Version = _struct(**_HEADER, numbers=c_int * 2)
_Metadata = _struct(struct_size=c_size_t, version=_Version, traits=c_uint32)
_Extension = _struct(struct_size=c_size_t, kind=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Error = _struct(**_HEADER, message=c_char_p, code=c_int)
_CreateError = ctypes.CFUNCTYPE(c_void_p, POINTER(_Error))
_Api = _struct(**_HEADER, version=_Version, internal=c_void_p, create_error=_CreateError)
_Buffer = _struct(**_HEADER, dtype=c_int, data=c_void_p)
_Buffers = _struct(**_HEADER, size=c_int64, kinds=c_void_p, items=POINTER(POINTER(_Buffer)))
_Frame = _struct(
    **_HEADER, api=POINTER(_Api), context=c_void_p, stage=c_int, args=_Buffers, results=_Buffers
)
_Callback = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))

# XLA cannot forget a handler, so neither may we.
_callbacks: dict[str, Any] = {}
_registering = threading.Lock()


def call_on_host(
    identity: str, fill: Fill, result: jax.ShapeDtypeStruct, *arguments: jax.Array
) -> jax.Array:
    """The array that `fill` writes.

    `identity` must spell out all that decides what `fill` computes: the first function that is
    given with it serves every later call of the same shapes.
    """
    if hardware.platform() != "cpu":  # Only a CPU can lend its buffers.

        def compute(*arguments: Any) -> np.ndarray:
            fill(output := np.empty(result.shape, result.dtype), *map(np.asarray, arguments))
            return output

        copied: jax.Array = jax.pure_callback(compute, result, *arguments)
        return copied
    arrays: list[Any] = [result, *arguments]
    layouts = [(x.shape, np.dtype(x.dtype)) for x in arrays]
    name = f"jaxrl_{hashlib.sha256(f'{identity} {layouts}'.encode()).hexdigest()}"
    with _registering:
        if name not in _callbacks:
            _callbacks[name] = _Callback(_Uninterruptible(_Handler(fill, layouts)))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_callbacks[name]), platform="cpu")
    filled: jax.Array = jax.ffi.ffi_call(name, result)(*arguments)
    return filled


class _Handler:
    """Answers XLA's calls for one function."""

    def __init__(self, fill: Fill, layouts: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]):
        # A loop passes the same buffers at every step.
        self._fill, self._arrays_at = fill, functools.lru_cache(1024)(self._make_arrays)
        self._layouts: list[tuple[Any, ...]] = [
            (shape, dtype, ctypes.c_char * (math.prod(shape) * dtype.itemsize))
            for shape, dtype in layouts
        ]

    def answer(self, frame: Any) -> None:
        """Raises what `fill` does."""
        extension = frame.extension and _Extension.from_address(frame.extension)
        if extension and extension.kind == _METADATA_QUERY:  # It comes once, on registering.
            metadata = extension.metadata.contents
            metadata.version.numbers[:], metadata.traits = _API_VERSION, 0
            self._api = frame.api.contents
            return
        buffers = [frame.results.items[0], *frame.args.items[: len(self._layouts) - 1]]
        self._fill(*self._arrays_at(*[buffer[0].data for buffer in buffers]))

    def _make_arrays(self, *addresses: int) -> list[np.ndarray]:
        return [
            np.ndarray(shape, dtype, memory.from_address(address or 0))
            for address, (shape, dtype, memory) in zip(addresses, self._layouts, strict=True)
        ]

    def failure(self, error: BaseException) -> int:
        """An error that XLA raises from the program."""
        message = f"{type(error).__name__}: {error}".encode(errors="replace")
        described = _Error(ctypes.sizeof(_Error), None, message, _UNKNOWN_ERROR)
        return int(self._api.create_error(described))


class _Uninterruptible(threading.local):
    """A handler that turns every exception into XLA's error, since ctypes would return garbage.

    Python raises a pending Ctrl-C as a function begins, before any `try`. So each thread's calls
    resume a generator that waits inside one, and no other Python code runs on the way there.
    """

    def __init__(self, handler: _Handler) -> None:
        # Never released, or Python would rebuild its state for XLA's thread at every call.
        ctypes.pythonapi.PyGILState_Ensure()
        server = _serve(handler)
        next(server)
        self.resume = server.send

    __call__ = property(operator.attrgetter("resume"))


def _serve(handler: _Handler) -> Generator[int | None, Any, None]:
    reply = None
    while True:
        try:
            while True:
                handler.answer((yield reply)[0])
                reply = None
        except GeneratorExit:
            return
        except BaseException as error:
            reply = handler.failure(error)
