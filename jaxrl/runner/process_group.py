"""The processes that share a sweep. These are their messages: arrays pass only through XLA."""

import contextlib
import itertools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxrl.core import ConfigError, JaxrlError, StorageError, hardware, lockstep
from jaxrl.runner.interrupts import exiting_on_sigterm

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
_SECONDS_TO_NOTICE_A_FAILURE = 30
_ERRORS = {kind.__name__: kind for kind in (ConfigError, StorageError)}
# Every process trains the same sweeps in the same order, so this count names each.
_sweeps = itertools.count()


class ProcessGroup:
    """This process alone, or all those of `jax.distributed`. The first is the leader."""

    def __init__(self, distributed: bool) -> None:
        if distributed and not jax.distributed.is_initialized():
            raise ConfigError("distributed=True needs jax.distributed.initialize() to come first.")
        self.index = jax.process_index() if distributed else 0
        self.size: int = jax.process_count() if distributed else 1
        self.is_leader = self.index == 0
        self._prefix = f"jaxrl/{next(_sweeps)}" if self.size > 1 else ""
        self._exchanges = 0

    def post(self, topic: str, message: Any) -> None:
        """Replaces this process's message on a topic with some JSON data."""
        if self.size > 1:
            key = f"{self._prefix}/{topic}/{self.index}"
            _store().key_value_set(key, json.dumps(message), allow_overwrite=True)

    def read(self, topic: str) -> dict[int, Any]:
        """What the processes have posted so far."""
        pairs = _store().key_value_dir_get(f"{self._prefix}/{topic}/") if self.size > 1 else []
        return {int(key.rpartition("/")[2]): json.loads(text) for key, text in pairs}

    def gather(
        self, topic: str, message: Any = None, meanwhile: Callable[[], Any] = lambda: None
    ) -> list[Any]:
        """Posts a message, and waits for those of all the others."""
        if self.size == 1:
            return [message]

        posted: dict[int, Any] = {}

        def all_have_posted() -> bool:
            meanwhile()
            posted.update(self.read(topic))
            return len(posted) == self.size

        self.post(topic, message)
        self.wait_until(all_have_posted)
        return [one for _, one in sorted(posted.items())]

    def broadcast(self, topic: str, message: Any) -> Any:
        """The leader's message, once every process has come this far."""
        return self.gather(topic, message if self.is_leader else None)[0]

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Polls, unless another process fails. One that dies makes JAX end the others."""
        began = time.perf_counter()
        while not is_done():
            self.raise_any_failure()
            waited = time.perf_counter() - began
            time.sleep(min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE))

    def has_failed(self) -> bool:
        """Whether any process has stopped with an error or a signal."""
        return bool(self.read("failure"))

    def raise_any_failure(self) -> None:
        """Repeats the error of another process here."""
        for index, (kind, text) in self.read("failure").items():
            raise _ERRORS.get(kind, JaxrlError)(f"Process {index} stopped: {text}")

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Tells the others of an error or a signal, so that they do not wait for this process."""
        try:
            with exiting_on_sigterm() if self.size > 1 else contextlib.nullcontext():
                yield
        except BaseException as error:
            if not self.has_failed():
                text = str(error) if isinstance(error, JaxrlError) else repr(error)
                self.post("failure", [type(error).__name__, text])
            raise

    @contextlib.contextmanager
    def planning_alike(self) -> Iterator[None]:
        """All size their programs for the smallest device, since they may come to share one."""
        with hardware.limiting_memory(min(self.gather("memory", hardware.device_memory()))):
            yield

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """For a model that spans the processes."""
        has_left = threading.Event()
        watcher = threading.Thread(target=self._end_if_stranded, args=(has_left,), daemon=True)
        watcher.start()
        try:
            with lockstep.joined(self._exchange):
                yield
        finally:
            has_left.set()
            watcher.join()

    def _exchange(self, message: Any) -> list[Any]:
        self._exchanges += 1
        messages = self.gather(f"step/{self._exchanges}", message)
        # All have posted this one, so all have read the one before.
        _store().key_value_delete(f"{self._prefix}/step/{self._exchanges - 1}/{self.index}")
        return messages

    def _end_if_stranded(self, has_left: threading.Event) -> None:
        """Nothing interrupts a program that waits for the arrays of a process that has failed."""
        while not has_left.wait(1):
            try:
                self.raise_any_failure()
            except JaxrlError as error:
                if not has_left.wait(_SECONDS_TO_NOTICE_A_FAILURE):
                    print(f"jaxrl: {error}", file=sys.stderr, flush=True)
                    os._exit(1)
            except jax.errors.JaxRuntimeError:  # The leader has died, and JAX ends this process.
                return


def _store() -> Any:
    """The coordinator's key-value store. JAX's public collectives would time out on long waits."""
    from jax._src.distributed import global_state

    return global_state.client
