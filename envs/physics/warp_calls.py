"""Runs Warp's kernels from inside a JAX program, on memory that Warp keeps between calls.

Warp's own bridge takes one lock for all devices, and would pass every array of a simulation through
XLA. Here a call copies its few inputs, replays graphs that were recorded once, and copies its
outputs, under the lock of its device alone.
"""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import warp as wp
from warp._src.jax import xla_ffi

from jaxrl.envs.physics import xla_handlers

_TARGET = "jaxrl_warp"
_CALL_IN_A_PROGRAM = re.compile(r"jaxrl_warp_call = (\d+)")
_CPU = -1
_WORKSPACES_KEPT = 8
# Enough worlds for a large GPU to choose the kernels that it does for any more.
_MEASURED_WORLDS = 1024
# For the CUDA context, the kernels' code and the graphs.
_RESERVED_BYTES = 10**9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workspace:
    """The Warp arrays of a batch of worlds, and named stages that launch kernels on them."""

    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    stages: Mapping[str, Callable[[], None]]
    """In an order in which they can run."""


def call(
    allocate: Callable[[int], Workspace],
    stages: Sequence[str],
    inputs: Mapping[str, jax.Array],
    outputs: Mapping[str, jax.ShapeDtypeStruct],
) -> dict[str, jax.Array]:
    """Fills the inputs of `allocate(number of worlds)`, runs some stages, and reads its outputs.

    Calls with the same `allocate` and as many worlds share a workspace on each device.
    """
    for platform in ("cpu", "CUDA"):
        xla_handlers.register(_TARGET, platform, functools.partial(_run, platform == "CUDA"))
    sizes = [
        tuple((name, math.prod(x.shape) * x.dtype.itemsize) for name, x in arrays.items())
        for arrays in (inputs, outputs)
    ]
    count = len(next(iter(inputs.values())))
    described = _Call(allocate, count, tuple(stages), *sizes)
    if described not in _calls:
        _calls.append(described)
    run = jax.ffi.ffi_call(_TARGET, list(outputs.values()))
    results = run(*inputs.values(), jaxrl_warp_call=np.int64(_calls.index(described)))
    return dict(zip(outputs, results, strict=True))


class WarpMemory:
    """The `ExternalMemory` of a problem that runs on Warp."""

    def needed(self, programs: Iterable[str], device: Any) -> int:
        """Measured on a batch of limited size, so that asking cannot exhaust the device."""
        total = 0
        for (allocate, count), stages in _stages_in(programs).items():
            worlds = min(count, _MEASURED_WORLDS)
            total += math.ceil(_peak(allocate, worlds, stages, _ordinal(device)) * count / worlds)
        return total

    def available(self, device: Any) -> int | None:
        """What XLA's share leaves of a GPU."""
        if (ordinal := _ordinal(device)) == _CPU:
            return None
        share = (device.memory_stats() or {}).get("bytes_limit", 0)
        return max(0, int(_device(ordinal).total_memory) - int(share) - _RESERVED_BYTES)

    def prepare(self, programs: Iterable[str], device: Any) -> None:
        """Frees what other programs left on the device, and builds what these need."""
        wanted, lane = _stages_in(programs), _lane(_ordinal(device))
        with _alone():
            lane.free(lane.recordings.keys() - wanted.keys())
            for key, stages in wanted.items():
                lane.record(key, stages)


_Key = tuple[Callable[[int], Workspace], int]


@dataclasses.dataclass(frozen=True)
class _Call:
    allocate: Callable[[int], Workspace]
    count: int
    stages: tuple[str, ...]
    input_bytes: tuple[tuple[str, int], ...]
    output_bytes: tuple[tuple[str, int], ...]


class _Recording:
    """A workspace with the graphs of the stages that have been asked for."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.graphs = workspace, dict[str, Any]()

    def add(self, stages: Iterable[str]) -> None:
        """Recording compiles the kernels, and the first launch loads the graph."""
        for name in filter(set(stages).__contains__, self.workspace.stages):
            if name not in self.graphs:
                with wp.ScopedCapture() as capture:
                    self.workspace.stages[name]()
                self.graphs[name] = capture.graph
            wp.capture_launch(self.graphs[name])
        if wp.get_device().is_cuda:  # XLA's stream does not wait for this one.
            wp.synchronize_stream()


class _Lane:
    """What Warp holds on one device."""

    def __init__(self, ordinal: int) -> None:
        self.device, self.lock = _device(ordinal), threading.Lock()
        self.recordings = collections.OrderedDict[_Key, _Recording]()
        self._stream: Any = None

    def run(self, call: _Call, stream: int | None, buffers: Sequence[int]) -> None:
        key = call.allocate, call.count
        while True:
            with self.lock:
                recording = self.recordings.get(key)
                if recording and recording.graphs.keys() >= set(call.stages):
                    self.recordings.move_to_end(key)
                    self._follow(stream)
                    self._replay(recording, call, iter(buffers))
                    return
            with _alone():
                others = [other for other in self.recordings if other != key]
                self.free(others[: 1 - _WORKSPACES_KEPT])
                self.record(key, call.stages)

    def record(self, key: _Key, stages: Iterable[str]) -> None:
        self._finish()
        with wp.ScopedDevice(self.device):
            if key not in self.recordings:
                allocate, count = key
                self.recordings[key] = _Recording(allocate(count))
            self.recordings[key].add(stages)

    def free(self, keys: Iterable[_Key]) -> None:
        self._finish()
        for key in keys:
            del self.recordings[key]

    def _finish(self) -> None:
        if self._stream is not None:
            wp.synchronize_stream(self._stream)

    def _follow(self, stream: int | None) -> None:
        """Calls share a workspace, so one on another stream must come after the last."""
        if stream is not None and (self._stream is None or self._stream.cuda_stream != stream):
            self._finish()
            self._stream = wp.Stream(self.device, cuda_stream=stream)

    def _replay(self, recording: _Recording, call: _Call, buffers: Iterator[int]) -> None:
        def beside(array: Any, size: int) -> Any:
            """XLA's next buffer, in the form of a workspace's array."""
            if array.size * wp.types.type_size_in_bytes(array.dtype) != size:
                raise ValueError(f"{size} bytes do not fit a Warp array of shape {array.shape}.")
            pointer = next(buffers)
            return wp.array(ptr=pointer, dtype=array.dtype, shape=array.shape, device=self.device)

        inputs, outputs = recording.workspace.inputs, recording.workspace.outputs
        for name, size in call.input_bytes:
            wp.copy(inputs[name], beside(inputs[name], size), stream=self._stream)
        for stage in call.stages:
            wp.capture_launch(recording.graphs[stage], stream=self._stream)
        for name, size in call.output_bytes:
            wp.copy(beside(outputs[name], size), outputs[name], stream=self._stream)


# A program names its calls by their places in this list. Tracing fills it, also when the compiled
# program then comes from the disk.
_calls: list[_Call] = []
_lanes: dict[int, _Lane] = {}
_setting_up = threading.Lock()


def _lane(ordinal: int) -> _Lane:
    if ordinal not in _lanes:
        with _setting_up:
            _lanes.setdefault(ordinal, _Lane(ordinal))
    return _lanes[ordinal]


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Allocating and recording use Warp's global state, so every device pauses for them."""
    with _setting_up, contextlib.ExitStack() as locks:
        for lane in _lanes.values():
            locks.enter_context(lane.lock)
        yield


@contextlib.contextmanager
def on_the_host() -> Iterator[None]:
    """For any other use of Warp, which must not disturb a recording in another thread."""
    with _alone(), wp.ScopedDevice("cpu"):
        yield


def _device(ordinal: int) -> Any:
    return wp.get_device("cpu") if ordinal == _CPU else wp.get_cuda_device(ordinal)


def _ordinal(device: Any) -> int:
    """A GPU that is only compiled for is stood in for by the CPU."""
    is_present = device.platform == "gpu" and wp.is_cuda_available()
    return int(device.local_hardware_id) if is_present else _CPU


def _stages_in(programs: Iterable[str]) -> dict[_Key, frozenset[str]]:
    """Only a compiled program knows how many worlds its `vmap`s have put together."""
    stages: dict[_Key, frozenset[str]] = collections.defaultdict(frozenset)
    for text in programs:
        for index in _CALL_IN_A_PROGRAM.findall(text):
            found = _calls[int(index)]
            stages[found.allocate, found.count] |= set(found.stages)
    return stages


@functools.cache
def _peak(
    allocate: Callable[[int], Workspace], count: int, stages: frozenset[str], ordinal: int
) -> int:
    """The most bytes that a workspace and its kernels' temporaries take at once."""
    device = _device(ordinal)
    with _alone(), wp.ScopedDevice(device), wp.ScopedMemoryTracker(print=False) as tracker:
        tracker.clear()
        _Recording(allocate(count)).add(stages)
        return int(device.runtime.core.wp_alloc_tracker_get_peak_bytes())


def _run(on_gpu: bool, leading_fields: Any, buffers: list[int]) -> None:
    frame = xla_ffi.XLA_FFI_CallFrame.from_address(ctypes.addressof(leading_fields))
    index = xla_ffi.decode_attrs(frame.attrs)["jaxrl_warp_call"]
    ordinal = xla_ffi.get_device_ordinal_from_callframe(frame) if on_gpu else _CPU
    stream = xla_ffi.get_stream_from_callframe(frame) if on_gpu else None
    _lane(ordinal).run(_calls[index], stream, buffers)
