"""Starts the worker processes, talks to them, and stops them."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.core.errors import JaxrlError
from jaxrl.envs.gymnasium_vector import worker

Call = tuple[Any, ...]
"""The name of a method of `Worker`, and its arguments."""

_SECONDS_TO_CLOSE = 2.0
# There is a worker for each core. Hashes decide the order of a set.
_DEFAULTS = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"}


class _Process:
    """A new interpreter: a fork of JAX can deadlock, and `spawn` runs the user's script again."""

    def __init__(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        script = f"from {worker.__name__} import serve; serve()"
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-c", script, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is for results.
                env={**_DEFAULTS, **os.environ, "PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which may still have to save.
            )

    def send(self, calls: Sequence[Call]) -> None:
        with contextlib.suppress(OSError):  # `receive` says why.
            self.pipe.send(calls)

    def receive(self, task: str) -> list[Any]:
        try:
            # A process that the environment has forked may keep a dead worker's pipe open.
            while not self.pipe.poll(1):
                if self.child.poll() is not None:
                    raise EOFError
            results: list[Any] | str = self.pipe.recv()
        except (EOFError, OSError):
            raise JaxrlError(f"A worker process of {task} died{self._cause()}.") from None
        if isinstance(results, str):
            raise JaxrlError(f"{task} failed in its worker process:\n{results.rstrip()}")
        return results

    def _cause(self) -> str:
        try:
            status = self.child.wait(_SECONDS_TO_CLOSE)
        except subprocess.TimeoutExpired:
            return ""
        return f": {signal.strsignal(-status)}" if status < 0 else f" with exit status {status}"


class Processes:
    """Numbered workers, each of which starts when it is first called."""

    def __init__(self) -> None:
        self._running: dict[int, _Process] = {}
        self._inherited, self._since = _inheritance(), time.time()

    def call(self, task: str, calls: Mapping[int, Sequence[Call]]) -> dict[int, list[Any]]:
        """The results of each worker's calls. After an error, only `stop` is safe."""
        for index in calls.keys() - self._running.keys():
            self._running[index] = _Process()
        chosen = {index: self._running[index] for index in calls}
        for index, process in chosen.items():
            process.send(calls[index])
        return {index: process.receive(task) for index, process in chosen.items()}

    def are_outdated(self) -> bool:
        """Whether new ones would see other files or settings, as after an edit in a notebook."""
        for module in list(sys.modules.values()):
            with contextlib.suppress(OSError, KeyError, TypeError):
                if self._since < os.stat(vars(module)["__file__"]).st_mtime <= time.time():
                    return True
        return self._inherited != _inheritance()

    def stop(self) -> None:
        """Gives them a moment to close their environments, and kills whatever is left of them."""
        stopping, self._running = list(self._running.values()), {}
        self._inherited, self._since = _inheritance(), time.time()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for process in stopping:
            process.pipe.close()
        for process in stopping:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.child.wait(max(deadline - time.monotonic(), 0))
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.child.pid, signal.SIGKILL)
            process.child.wait()


def _inheritance() -> tuple[Any, ...]:
    return list(sys.path), os.getcwd(), dict(os.environ)
