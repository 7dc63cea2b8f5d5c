"""Estimates the time that is left."""

import heapq
import statistics
import threading
import time
from collections.abc import Callable, Sequence

from jaxrl.runner.compile.workload import Job

# An estimate visits every job, and a sweep may have thousands.
_SECONDS_BETWEEN_ESTIMATES = 0.5


class Forecast:
    """From each job's own pace in this command, which is timed from the end of its first chunk.

    Only the later half of a job's chunks count, since early ones may compile or only collect.
    """

    def __init__(self, jobs: Sequence[Job], clock: Callable[[], float] = time.perf_counter) -> None:
        self._jobs, self._clock, self._lock = jobs, clock, threading.Lock()
        self._marks: dict[int, list[tuple[float, int]]] = {}
        self._paces: dict[int, float] = {}
        self._paces_by_program: dict[object, float] = {}
        self._programs = {job.index: job.batch.specs[0].program_key for job in jobs}
        self._latest: tuple[float, float] | None = None

    def note(self, job: Job) -> None:
        """Call it after each chunk, and after the evaluation if one follows."""
        now, steps = self._clock(), job.total_steps(job.progress.iteration)
        with self._lock:
            marks = self._marks.setdefault(job.index, [])
            marks.append((now, steps))
            then, earlier = marks[len(marks) // 2 - 1]
            if steps > earlier:
                pace = self._paces[job.index] = (now - then) / (steps - earlier)
                self._paces_by_program[self._programs[job.index]] = pace

    def seconds_left(self, side_by_side: int) -> float | None:
        """If so many jobs train at once. None until a pace is known."""
        with self._lock:
            if not self._paces:
                return None
            now = self._clock()
            if self._latest is None or now - self._latest[0] >= _SECONDS_BETWEEN_ESTIMATES:
                self._latest = now, self._estimate(side_by_side)
            return self._latest[1]

    def _estimate(self, side_by_side: int) -> float:
        """Each job in turn goes to the worker that is free first."""
        usual = statistics.fmean(self._paces_by_program.values())
        ends = [0.0] * max(side_by_side, 1)
        for job in (x for x in self._jobs if not x.is_finished):
            similar = self._paces_by_program.get(self._programs[job.index], usual)
            steps = job.total_steps(job.schedule.iterations - job.progress.iteration)
            heapq.heapreplace(ends, ends[0] + steps * self._paces.get(job.index, similar))
        return max(ends)
