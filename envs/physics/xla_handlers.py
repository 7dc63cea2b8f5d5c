"""Python functions as handlers of XLA's foreign function interface, which programs call by name.

JAX's disk cache stores such a program, and none that has one of JAX's own callbacks. The structures
here are the leading fields of those in XLA's C API.
"""

import ctypes
import operator
import threading
from collections.abc import Callable, Generator
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import jax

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

Run = Callable[[Any, list[int]], None]
"""Takes XLA's call frame, and the addresses of the arguments and then of the results."""

# XLA cannot forget a handler, so neither may we.
_callbacks: dict[tuple[str, str], Any] = {}
_registering = threading.Lock()


def register(name: str, platform: str, run: Run) -> None:
    """Unless the name is taken. An exception in `run` becomes an error of the program."""
    with _registering:
        if (name, platform) not in _callbacks:
            callback = _callbacks[name, platform] = _Callback(_Uninterruptible(_Handler(run)))
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(callback), platform=platform)


class _Handler:
    def __init__(self, run: Run) -> None:
        self._run = run

    def answer(self, frame: Any) -> None:
        extension = frame.extension and _Extension.from_address(frame.extension)
        if extension and extension.kind == _METADATA_QUERY:  # It comes before any other call.
            metadata = extension.metadata.contents
            metadata.version.numbers[:], metadata.traits = _API_VERSION, 0
            self._api = frame.api.contents
            return
        args, results = frame.args, frame.results
        buffers = args.items[: args.size] + results.items[: results.size]
        self._run(frame, [buffer[0].data or 0 for buffer in buffers])

    def failure(self, error: BaseException) -> int:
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
