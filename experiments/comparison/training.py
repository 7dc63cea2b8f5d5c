"""Trains conditions, one after another or each in a process of its own."""

import dataclasses
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import jax

import jaxrl
from jaxrl import envs
from jaxrl.core import archive, hardware
from jaxrl.core.errors import DivergedError, JaxrlError
from jaxrl.core.record import Record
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
        for one in chosen:
            _announce(chosen, one)
            _train(one, options.workdir, options.physics, progress=True)
    return [(one, jaxrl.load_result(one.directory(options.workdir))) for one in chosen]


def _announce(conditions: Sequence[Condition], one: Condition) -> None:
    place = f"{conditions.index(one) + 1}/{len(conditions)}"
    print(f"[{place}] {one.task}: {one.label}", file=sys.stderr)


def _train(condition: Condition, workdir: Path, physics: str, **options: Any) -> None:
    try:
        jaxrl.train(
            condition.algorithm,
            envs.make(condition.task, physics=physics, **condition.task_options),
            steps=condition.steps,
            seeds=range(condition.num_seeds),
            eval_every=-(-condition.steps // condition.evaluations),
            workdir=condition.directory(workdir),
            **options,
        )
    except DivergedError as error:
        print(error, file=sys.stderr)


class _Assignment(Record):
    condition: Condition
    workdir: str
    physics: str
    cores: list[int] | None
    max_memory_gb: float


@dataclasses.dataclass(frozen=True)
class _Child:
    condition: Condition
    process: subprocess.Popen[bytes]
    errors: IO[bytes]

    def finish(self) -> None:
        """Passes on its warnings, or raises its error."""
        self.process.communicate()
        with self.errors:
            self.errors.seek(0)
            text = self.errors.read().decode(errors="replace").strip()
        name = f"{self.condition.task}: {self.condition.label}"
        if self.process.returncode:
            raise JaxrlError(f"{name}: {text or f'exit status {self.process.returncode}'}")
        if text:
            print(f"{name}: {text}", file=sys.stderr)


def _train_side_by_side(conditions: Sequence[Condition], options: Options, processes: int) -> None:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    waiting, running = list(conditions), dict[int, _Child]()
    with tempfile.TemporaryDirectory() as scratch, deferred_interrupts() as interrupted:
        try:
            while (waiting or running) and not interrupted.is_set():
                for place in range(processes):
                    if place in running and running[place].process.poll() is not None:
                        running.pop(place).finish()
                    if place not in running and waiting:
                        _announce(conditions, waiting[0])
                        assignment = _Assignment(
                            condition=waiting.pop(0),
                            workdir=str(options.workdir.resolve()),
                            physics=options.physics,
                            cores=cores and cores[place::processes],
                            max_memory_gb=hardware.usable_memory() / processes / 1e9,
                        )
                        running[place] = _start(assignment, Path(scratch) / f"{place}.npz")
                time.sleep(0.1)
        finally:
            for child in running.values():
                child.process.terminate()  # It saves first.
            for child in running.values():
                child.process.wait()  # Before closing its input, which would signal it again.
                child.process.communicate()
                child.errors.close()


def _start(assignment: _Assignment, path: Path) -> _Child:
    archive.save(path, assignment)
    settings = jax.config.values
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "JAX_ENABLE_COMPILATION_CACHE": str(settings["jax_enable_compilation_cache"]),
        "JAX_COMPILATION_CACHE_DIR": settings["jax_compilation_cache_dir"] or "",
    }
    errors = tempfile.TemporaryFile()  # noqa: SIM115
    script = f"import sys, {__name__} as training; training.serve(*sys.argv[1:])"
    papers = sorted(x for x in sys.modules if x.startswith("jaxrl.experiments.papers."))
    # In its own group, so that Ctrl-C reaches it once, through this process.
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", script, path, *papers],
        stdin=subprocess.PIPE,
        stderr=errors,
        env=environment,
        process_group=0,
    )
    return _Child(assignment.condition, process, errors)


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
        options = {"progress": False, "max_memory_gb": job.max_memory_gb}
        _train(job.condition, Path(job.workdir), job.physics, **options)
    except JaxrlError as error:
        sys.exit(str(error))
