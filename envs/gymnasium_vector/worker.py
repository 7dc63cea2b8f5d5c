"""A process that holds environments and steps them for its parent."""

import contextlib
import dataclasses
import gc
import hashlib
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import jax
import msgpack
import numpy as np

from jaxrl.envs.gymnasium_vector import spaces

DIGEST_BYTES = 8
FLAGS = slice(DIGEST_BYTES, DIGEST_BYTES + 3)
"""A reply is the digest; these bytes for answered, terminated and truncated; the reward; the parts
of the observation; and the metrics."""

_FEWEST_PROBED_STEPS, _MOST_PROBED_STEPS, _COMPARED_STEPS = 200, 1000, 8
_WITHOUT_JAX = "A worker cannot compute with JAX. Use NumPy, or write a jaxrl.Environment."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that a worker needs to make an environment and to encode its steps."""

    make: Callable[[], Any]
    observation_space: Any
    action_space: Any
    episode_length: int
    info_keys: tuple[str, ...] = ()


class Simulator:
    """One environment, and the episode that it is in."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._parts = recipe, list[tuple[spaces.Path, Any]]()
        spaces.map_parts(lambda *part: self._parts.append(part), recipe.observation_space)
        # Many environments draw from the global generators, which all of a worker's would share.
        self._bits = np.random.MT19937(0)
        self._seed_globals(0)
        self.env = recipe.make()
        self.info: dict[str, Any] = {}
        self.digest, self._seed, self._steps, self.has_ended = b"", 0, 0, True

    def reset(self, seed: int) -> bytes:
        """The reply that starts an episode."""
        self._seed_globals(seed)
        observation, self.info = _unpacked(self.env.reset(seed=seed), "reset", "observation, info")
        self.digest, self._seed, self._steps = b"", seed, 0
        return self._reply(seed.to_bytes(4), observation, 0.0, False, False)

    def step(self, action: bytes) -> bytes:
        """The reply to an action."""
        self._use_own_generator()
        self._steps += 1
        random.seed(self._steps << 32 | self._seed)  # Far cheaper than keeping its state.
        outcome = self.env.step(spaces.decode(self._recipe.action_space, action))
        names = "observation, reward, terminated, truncated, info"
        observation, reward, terminated, truncated, self.info = _unpacked(outcome, "step", names)
        truncated = bool(truncated) or self._steps >= self._recipe.episode_length
        return self._reply(action, observation, reward, bool(terminated), truncated)

    def play(self, seed: int, actions: Sequence[bytes]) -> bytes:
        """The last reply of an episode that takes these actions, or ends before it has."""
        reply = self.reset(seed)
        for action in actions:
            if self.has_ended:
                break
            reply = self.step(action)
        return reply

    def render(self) -> Any:
        """Its picture, or None. Training has no `render_mode`, which some pay for at each step."""
        inner = self.env.unwrapped
        mode, inner.render_mode = inner.render_mode, "rgb_array"
        try:
            return self.env.render()
        except NotImplementedError:
            return None
        finally:
            inner.render_mode = mode

    def _use_own_generator(self) -> None:
        np.random.mtrand.set_bit_generator(self._bits)

    def _seed_globals(self, seed: int) -> None:
        self._use_own_generator()
        np.random.seed(seed)
        random.seed(seed)

    def _reply(
        self, cause: bytes, observation: Any, reward: Any, terminated: bool, truncated: bool
    ) -> bytes:
        arrays = [np.asarray(reward, np.float32).reshape(())]
        arrays += [spaces.encode(path, space, observation) for path, space in self._parts]
        terminated |= not all(np.isfinite(x).all() for x in arrays)  # As it is for the collector.
        shown = b"".join([bytes((True, terminated, truncated)), *(x.tobytes() for x in arrays)])
        self.digest = hashlib.blake2b(
            self.digest + cause + shown, digest_size=DIGEST_BYTES
        ).digest()
        self.has_ended = terminated or truncated
        # Outside the digest, since they may be timings.
        values = map(self.info.get, self._recipe.info_keys)
        metrics = np.array([x if _is_number(x) else np.nan for x in values], np.float32)
        return self.digest + shown + metrics.tobytes()


class Worker:
    """Its methods are what the parent may ask. The parent numbers the simulators."""

    def __init__(self, recipes: Mapping[str, Recipe]) -> None:
        self._recipes, self._simulators = recipes, dict[int, Simulator]()

    def play(self, number: int, recipe: str | None, seed: int, actions: Sequence[bytes]) -> bytes:
        """Starts an episode. With a recipe's name, a new simulator first takes this number."""
        if recipe:
            if old := self._simulators.pop(number, None):
                old.env.close()
            self._simulators[number] = Simulator(self._recipes[recipe])
        return self._simulators[number].play(seed, actions)

    def step(self, number: int, action: bytes) -> bytes:
        """Continues one."""
        return self._simulators[number].step(action)

    def render(self, number: int) -> tuple[tuple[int, ...], bytes] | None:
        """The shape and the bytes of its picture, if it has one."""
        frame = np.asarray(self._simulators[number].render())
        return (frame.shape, frame.tobytes()) if frame.dtype == np.uint8 else None

    def probe(self, recipe: str, actions: Sequence[bytes]) -> tuple[list[str], bytes | None]:
        """The numeric keys of `info` in some episodes, and a digest of one if it repeats."""
        first, second = (Simulator(self._recipes[recipe]) for _ in range(2))
        with contextlib.closing(first.env), contextlib.closing(second.env):
            if first.env.unwrapped is second.env.unwrapped:
                raise ValueError("the function must make a new environment at each call")
            keys = set[str]()
            for step in range(_MOST_PROBED_STEPS):
                if first.has_ended and step >= _FEWEST_PROBED_STEPS:
                    break
                if first.has_ended:
                    first.reset(step)
                first.step(actions[step % len(actions)])
                keys |= {k for k, x in first.info.items() if isinstance(k, str) and _is_number(x)}
            # One has played before and one has not, which shows state that outlasts an episode.
            starts = {x.play(0, actions[:_COMPARED_STEPS])[:DIGEST_BYTES] for x in (first, second)}
        return sorted(keys), starts.pop() if len(starts) == 1 else None

    def close(self) -> None:
        """Lets the environments release what they hold."""
        for simulator in self._simulators.values():
            simulator.env.close()


def _unpacked(result: Any, method: str, names: str) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == len(names.split())):
        raise TypeError(f"{method} must return ({names}), as it does in Gymnasium")
    return result


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.shape == () and value.dtype.kind in "biuf"
    return isinstance(value, int | float)


def _exit_with(parent: int) -> None:
    """Even if the parent is killed while an environment hangs."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)


def serve(connection: Connection, recipes: Mapping[str, Recipe]) -> None:
    """In a fork: answers each list of calls with results or a traceback, until the pipe closes."""
    gc.freeze()  # Collecting the parent's objects would copy their pages, and call into XLA.
    os.setsid()  # Ctrl-C is for the parent, which may still have to save.
    os.dup2(2, 1)  # Standard output is for results.
    sys.stdout = sys.stderr
    # A scheduler signals every process of a job, and the parent needs this one in order to save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    # Within a trace JAX runs nothing, so an environment that uses it fails, and does not hang.
    jax.eval_shape(lambda: _answer(connection, Worker(recipes)))


def _answer(connection: Connection, worker: Worker) -> None:
    with contextlib.closing(worker), contextlib.suppress(EOFError, ConnectionError):
        while True:
            calls = msgpack.unpackb(connection.recv_bytes())
            try:
                results: Any = [getattr(worker, name)(*arguments) for name, *arguments in calls]
            except BaseException as error:
                uses_jax = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
                results = traceback.format_exc() + _WITHOUT_JAX * uses_jax
            connection.send_bytes(msgpack.packb(results, unicode_errors="replace"))
