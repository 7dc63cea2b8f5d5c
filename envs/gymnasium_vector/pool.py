"""Finds the simulator that is in a given episode, or brings one there by replaying it."""

import atexit
import collections
import contextlib
import dataclasses
import logging
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core import hardware
from jaxrl.envs.gymnasium_vector.processes import Call, Processes
from jaxrl.envs.gymnasium_vector.worker import DIGEST_BYTES, FLAGS, Recipe

# For each row of the widest call: an episode of training, its next start, an episode of evaluation,
# and room for one that was abandoned.
_SIMULATORS_FOR_A_ROW, _FEWEST_SIMULATORS = 4, 128
_IDLE = b"idle"
_logger = logging.getLogger("jaxrl")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """A `Recipe`, and what the workers and the compiled programs know it by."""

    name: str
    identity: str
    recipe: Recipe


class Episodes(NamedTuple):
    """A batch of episodes under way. `actions` has room for only so many steps of each."""

    seeds: np.ndarray
    digests: np.ndarray
    lengths: np.ndarray
    actions: np.ndarray


@dataclasses.dataclass(eq=False)
class _Simulator:
    """What the parent knows of one. It is found by each of its labels."""

    number: int
    identity: str = ""
    reply: bytes = b""
    labels: tuple[bytes, ...] = ()


class Pool:
    """The simulators of all tasks and threads.

    Nobody says when an episode is abandoned. So their number is bounded, and beyond the bound a
    new episode takes the simulator that has waited longest.
    """

    def __init__(self) -> None:
        self._processes, self._lock = Processes(), threading.Lock()
        self._workers, self._size, self._capacity = hardware.cpu_count(), 0, _FEWEST_SIMULATORS
        self._by_age = collections.OrderedDict[_Simulator, None]()
        self._by_label: dict[tuple[str, bytes], dict[_Simulator, None]] = {}
        self._warned: set[str] = set()
        self._tasks = weakref.WeakValueDictionary[str, Task]()
        self._namesakes = collections.Counter[str]()
        atexit.register(self._processes.stop)  # Without the lock, which a hung step may hold.

    def add(self, name: str, recipe: Recipe) -> Task:
        """A new task. A repeated command gives the same identity, and so finds its programs."""
        with self._lock:
            self._namesakes[name] += 1
            task = Task(name=name, identity=f"{name} {self._namesakes[name]}", recipe=recipe)
            self._tasks[task.identity] = task
        return task

    def prepare(self, task: Task) -> None:
        """Starts the workers now, and not from one of XLA's threads."""
        with self._session(task, 1):
            self._processes.start(range(self._workers))

    def reset(self, task: Task, seeds: Mapping[int, int]) -> dict[int, bytes]:
        """The first reply of a new episode, for each row."""
        with self._session(task, len(seeds)):
            started = self._play(task, {row: (seed, []) for row, seed in seeds.items()})
            for simulator in started.values():
                self._put_back(simulator)
            return {row: simulator.reply for row, simulator in started.items()}

    def step(
        self, task: Task, episodes: Episodes, actions: Mapping[int, bytes]
    ) -> dict[int, bytes]:
        """The reply to each row's action. An episode that cannot be replayed has none."""
        digests = {row: episodes.digests[row].tobytes() for row in actions}
        causes = {row: digests[row] + action for row, action in actions.items()}
        with self._session(task, len(episodes.seeds)):
            found = {row: x for row in actions if (x := self._take(task, digests[row]))}
            # A step that has just been taken, here or in the last call, need not be taken again.
            answers = dict.fromkeys((causes[row] for row in found), b"")
            missing = []
            for row in (row for row in actions if causes[row] not in answers):
                earlier = self._find(task, causes[row])
                answers[causes[row]] = earlier.reply if earlier else b""
                missing += [] if earlier else [row]
            found |= self._replay(task, episodes, missing)
            calls = {x: ("step", x.number, actions[row]) for row, x in found.items()}
            replies = self._call(task, calls)
            for row, simulator in found.items():
                answers[causes[row]] = simulator.reply = replies[simulator]
                self._put_back(simulator, causes[row])
            own = {row: simulator.reply for row, simulator in found.items()}
        return {row: answers[causes[row]] for row in actions if answers[causes[row]]} | own

    def render(self, task: Task, episode: Episodes) -> np.ndarray | None:
        """The picture of a batch of one, if it has one in bytes."""
        with self._session(task, 1):
            simulator = self._take(task, episode.digests[0].tobytes())
            if not (simulator := simulator or self._replay(task, episode, [0]).get(0)):
                return None
            self._put_back(simulator)
            frame = self._call(task, {simulator: ("render", simulator.number)})[simulator]
        return np.frombuffer(frame[1], np.uint8).reshape(frame[0]) if frame else None

    def probe(self, task: Task, actions: Sequence[bytes]) -> tuple[list[str], bytes | None]:
        """`Worker.probe`."""
        with self._session(task, 1):
            found: tuple[list[str], bytes | None]
            [found] = self._processes.call(task.name, {0: [("probe", task.identity, actions)]})[0]
            return found

    def close(self) -> None:
        """Stops the workers. A later call starts new ones."""
        with self._lock:
            self._clear()

    @contextlib.contextmanager
    def _session(self, task: Task, rows: int) -> Iterator[None]:
        with self._lock:
            if task.identity not in self._processes.recipes:  # It is newer than the workers.
                self._clear()
                self._processes.recipes = {name: x.recipe for name, x in self._tasks.items()}
            wanted = _SIMULATORS_FOR_A_ROW * rows * hardware.job_count()
            self._capacity = max(self._capacity, wanted)
            try:
                yield
            except BaseException:  # Replies may be under way, and environments half stepped.
                self._clear()
                raise

    def _clear(self) -> None:
        self._by_age.clear()
        self._by_label.clear()
        self._size, self._capacity = 0, _FEWEST_SIMULATORS
        self._processes.stop()

    def _call(self, task: Task, calls: Mapping[_Simulator, Call]) -> dict[_Simulator, Any]:
        shares = collections.defaultdict(list)
        for simulator in calls:
            shares[simulator.number % self._workers].append(simulator)
        sent = {index: [calls[x] for x in share] for index, share in shares.items()}
        results = self._processes.call(task.name, sent)
        return {x: y for i, share in shares.items() for x, y in zip(share, results[i], strict=True)}

    def _play(
        self, task: Task, scripts: Mapping[int, tuple[int, list[bytes]]]
    ) -> dict[int, _Simulator]:
        """For each row, a simulator that has been given a seed and some actions."""
        chosen = {row: self._take(task, _IDLE) or self._spare() for row in scripts}
        calls = {
            x: ("play", x.number, x.identity != task.identity and task.identity, *scripts[row])
            for row, x in chosen.items()
        }
        for simulator, reply in self._call(task, calls).items():
            simulator.identity, simulator.reply = task.identity, reply
        return chosen

    def _replay(self, task: Task, episodes: Episodes, rows: list[int]) -> dict[int, _Simulator]:
        """A simulator for each of these rows whose episode shows again all that it showed."""
        seeds, digests, lengths, actions = episodes
        scripts = {
            row: (int(seeds[row]), [x.tobytes() for x in actions[row, : lengths[row]]])
            for row in rows
            if lengths[row] <= actions.shape[1]
        }
        restored = {}
        for row, simulator in self._play(task, scripts).items():
            if simulator.reply[:DIGEST_BYTES] == digests[row].tobytes():
                restored[row] = simulator
            else:
                self._put_back(simulator, _IDLE)
        if len(restored) < len(rows) and task.identity not in self._warned:
            self._warned.add(task.identity)
            _logger.warning(
                f"Episodes of {task.name} that were under way could not be restored, because they "
                f"do not repeat from their seeds or had passed {actions.shape[1]:,} steps. New "
                "ones take their place, and the step that each loses counts as non-finite."
            )
        return restored

    def _spare(self) -> _Simulator:
        if self._size >= self._capacity and self._by_age:
            return self._remove(next(iter(self._by_age)))
        self._size += 1
        return _Simulator(self._size - 1)

    def _find(self, task: Task, label: bytes) -> _Simulator | None:
        return next(iter(self._by_label.get((task.identity, label), ())), None)

    def _take(self, task: Task, label: bytes) -> _Simulator | None:
        """No other row can have it until it is put back."""
        simulator = self._find(task, label)
        return simulator and self._remove(simulator)

    def _remove(self, simulator: _Simulator) -> _Simulator:
        del self._by_age[simulator]
        for key in ((simulator.identity, label) for label in simulator.labels):
            del self._by_label[key][simulator]
            if not self._by_label[key]:
                del self._by_label[key]
        return simulator

    def _put_back(self, simulator: _Simulator, *labels: bytes) -> None:
        is_idle = _IDLE not in labels and any(simulator.reply[FLAGS][1:])
        simulator.labels = (simulator.reply[:DIGEST_BYTES], *labels, *[_IDLE] * is_idle)
        self._by_age[simulator] = None
        for label in simulator.labels:
            self._by_label.setdefault((simulator.identity, label), {})[simulator] = None


POOL = Pool()
