"""Starts the worker processes, talks to them, and stops them."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import msgpack
import psutil

from jaxrl.core.errors import JaxrlError
from jaxrl.envs.gymnasium_vector import worker

Call = tuple[Any, ...]
"""The name of a method of `Worker`, and its arguments."""

_SECONDS_TO_CLOSE = 2.0


class _Process:
    """A fork, which has the user's code and data as they are, so that none need be sent to it."""

    def __init__(self, recipes: Mapping[str, worker.Recipe], other_pipes: list[Connection]) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        for stream in (sys.stdout, sys.stderr):  # Or both processes would write what is waiting.
            stream.flush()
        with theirs, warnings.catch_warnings():
            # A fork has none of JAX's threads, and `serve` keeps it from waiting for them.
            warnings.filterwarnings("ignore", r".*fork\(\)")
            if not (pid := os.fork()):
                try:
                    for pipe in (self.pipe, *other_pipes):
                        pipe.close()
                    worker.serve(theirs, recipes)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
        self.child = psutil.Process(pid)

    def send(self, calls: Sequence[Call]) -> None:
        with contextlib.suppress(OSError):  # `receive` says why.
            self.pipe.send_bytes(msgpack.packb(calls))

    def receive(self, task: str) -> list[Any]:
        try:
            # A process that the environment has forked may keep a dead worker's pipe open.
            while not self.pipe.poll(1):
                if self.status(0) is not None:
                    raise EOFError
            results: list[Any] | str = msgpack.unpackb(self.pipe.recv_bytes())
        except (EOFError, OSError):
            raise JaxrlError(f"A worker process of {task} died{self._cause()}.") from None
        if isinstance(results, str):
            raise JaxrlError(f"{task} failed in its worker process:\n{results.rstrip()}")
        return results

    def status(self, seconds: float | None) -> int | None:
        """Its exit status, or minus the signal that ended it, if it ends within this time."""
        with contextlib.suppress(psutil.TimeoutExpired):
            return int(self.child.wait(seconds) or 0)
        return None

    def _cause(self) -> str:
        if (status := self.status(_SECONDS_TO_CLOSE)) is None:
            return ""
        return f": {signal.strsignal(-status)}" if status < 0 else f" with exit status {status}"


class Processes:
    """Numbered workers, each of which starts when it is first called."""

    def __init__(self) -> None:
        self._running: dict[int, _Process] = {}
        self.recipes: dict[str, worker.Recipe] = {}
        """Those that the workers have. It may change only while none is running."""

    def start(self, indices: Iterable[int]) -> None:
        """Those that are not running."""
        for index in sorted(set(indices) - self._running.keys()):
            self._running[index] = _Process(self.recipes, [x.pipe for x in self._running.values()])

    def call(self, task: str, calls: Mapping[int, Sequence[Call]]) -> dict[int, list[Any]]:
        """The results of each worker's calls. After an error, only `stop` is safe."""
        self.start(calls)
        chosen = {index: self._running[index] for index in calls}
        for index, process in chosen.items():
            process.send(calls[index])
        return {index: process.receive(task) for index, process in chosen.items()}

    def stop(self) -> None:
        """Gives them a moment to close their environments, and kills whatever is left of them."""
        stopping, self._running = list(self._running.values()), {}
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for process in stopping:
            process.pipe.close()
        for process in stopping:
            process.status(max(deadline - time.monotonic(), 0))
            with contextlib.suppress(psutil.NoSuchProcess):
                process.child.kill()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.child.pid, signal.SIGKILL)  # And whatever it has started.
            process.status(None)
