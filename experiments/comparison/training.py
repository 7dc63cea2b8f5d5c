"""Trains conditions, one after another or each in a process of its own."""

import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

import jaxrl
from jaxrl import envs
from jaxrl.core import JaxrlError, Record, archive, hardware
from jaxrl.core.errors import DivergedError
from jaxrl.experiments.comparison.conditions import Condition, Options
from jaxrl.runner.interrupts import deferred_interrupts

_BYTES_PER_PROCESS = 4 * 10**9


def train(
    conditions: Sequence[Condition], options: Options, side_by_side: bool = True
) -> list[tuple[Condition, jaxrl.Result]]:
    """Trains or continues those on the chosen tasks. Divergence is a result, not an error.

    On a CPU, they run side by side in processes of their own, so that their tracing and their
    Python steps overlap too. They should be listed longest first.
    """
    chosen = [one for one in conditions if one.task in options.tasks]
    room = hardware.device_memory() // _BYTES_PER_PROCESS
    processes = min(len(chosen), hardware.cpu_count(), room)
    if side_by_side and options.scale != "smoke" and processes > 1 and hardware.platform() == "cpu":
        _train_side_by_side(chosen, options, processes)
    else:
        for job in _announced(chosen, options):
            job.train(progress=True)
    return [(one, jaxrl.load_result(one.directory(options.workdir))) for one in chosen]


class _Job(Record):
    condition: Condition
    workdir: str
    physics: str
    cores: list[int] | None = None
    max_memory_gb: float | None = None

    def train(self, *, progress: bool) -> None:
        condition = self.condition
        try:
            jaxrl.train(
                condition.algorithm,
                envs.make(condition.task, physics=self.physics, **condition.task_options),
                steps=condition.steps,
                seeds=range(condition.num_seeds),
                eval_every=-(-condition.steps // condition.evaluations),
                workdir=condition.directory(Path(self.workdir)),
                progress=progress,
                max_memory_gb=self.max_memory_gb,
                allow_no_signal=True,  # Every condition has the same budget.
            )
        except DivergedError as error:
            print(error, file=sys.stderr)


class _Child:
    """The process of a job, which it gets through the file `path`."""

    def __init__(self, job: _Job, path: Path) -> None:
        archive.save(path, job)
        settings = jax.config.values
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "JAX_ENABLE_COMPILATION_CACHE": str(settings["jax_enable_compilation_cache"]),
            "JAX_COMPILATION_CACHE_DIR": settings["jax_compilation_cache_dir"] or "",
        }
        script = f"import sys, {__name__} as training; training.serve(*sys.argv[1:])"
        papers = sorted(x for x in sys.modules if x.startswith("jaxrl.experiments.papers."))
        self.name, self.errors = job.condition.name, path.with_suffix(".log")
        with self.errors.open("wb") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", script, path, *papers],
                stdin=subprocess.PIPE,
                stderr=errors,
                env=environment,
                process_group=0,  # So that Ctrl-C reaches it once, through this process.
            )

    def finish(self) -> None:
        """Passes on its warnings, or raises its error."""
        self.process.communicate()
        text = self.errors.read_text("utf-8", errors="replace").strip()
        if self.process.returncode:
            raise JaxrlError(f"{self.name}: {text or f'exit status {self.process.returncode}'}")
        if text:
            print(f"{self.name}: {text}", file=sys.stderr)


def _announced(conditions: Sequence[Condition], options: Options) -> Iterator[_Job]:
    for place, one in enumerate(conditions, start=1):
        print(f"[{place}/{len(conditions)}] {one.name}", file=sys.stderr)
        yield _Job(condition=one, workdir=str(options.workdir), physics=options.physics)


def _train_side_by_side(conditions: Sequence[Condition], options: Options, processes: int) -> None:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    waiting, running = _announced(conditions, options), dict[int, _Child]()
    memory = hardware.usable_memory() / processes / 1e9
    with tempfile.TemporaryDirectory() as scratch, deferred_interrupts() as interrupted:
        try:
            while not interrupted.is_set():
                for place in range(processes):
                    if place in running and running[place].process.poll() is not None:
                        running.pop(place).finish()
                    if place not in running and (job := next(waiting, None)):
                        own = cores and cores[place::processes]
                        job = job.replace(cores=own, max_memory_gb=memory)
                        running[place] = _Child(job, Path(scratch) / f"{place}.npz")
                if not running:
                    break
                time.sleep(0.1)
        finally:
            for child in running.values():
                child.process.terminate()  # It saves first.
            for child in running.values():
                child.process.wait()  # Before closing its input, which would signal it again.
                child.process.communicate()


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever sent, so this returns when the parent is gone.
    os.kill(os.getpid(), signal.SIGTERM)


def serve(path: str, *modules: str) -> None:
    """The main function of a process that trains one condition. `modules` define parts of it."""
    for name in modules:
        importlib.import_module(name)
    job = archive.load(Path(path))
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    if job.cores:
        os.sched_setaffinity(0, job.cores)  # Before XLA starts its threads.
    try:
        job.train(progress=False)
    except JaxrlError as error:
        sys.exit(str(error))
