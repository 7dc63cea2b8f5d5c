"""The arms of a comparison: sweeps of seeds, each in a run directory of its own."""

import dataclasses
import importlib
import os
import re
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
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.errors import DivergedError, JaxrlError
from jaxrl.core.record import Record
from jaxrl.runner.interrupts import deferred_interrupts

_BYTES_PER_PROCESS = 4 * 10**9


class Arm(Record):
    """One configuration on one task."""

    task: str
    label: str
    algorithm: Algorithm
    steps: int
    num_seeds: int
    evaluations: int = 10
    task_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def directory(self, workdir: Path) -> Path:
        """Its run directory."""
        return workdir / self.task / re.sub(r"[^a-z0-9]+", "_", self.label.lower()).strip("_")


def train_arms(
    arms: Sequence[Arm], workdir: Path, *, physics: str, side_by_side: bool = True
) -> list[jaxrl.Result]:
    """Trains or continues every arm. One whose seeds all diverge is a result, not an error.

    On a CPU, arms run side by side in processes of their own, so that their tracing and their
    Python steps overlap too. They should be listed longest first.
    """
    processes = min(len(arms), hardware.cpu_count(), hardware.device_memory() // _BYTES_PER_PROCESS)
    if side_by_side and processes > 1 and jax.default_backend() == "cpu":
        _train_side_by_side(arms, workdir, physics, processes)
    else:
        for arm in arms:
            _announce(arms, arm)
            _train(arm, workdir, physics, progress=True)
    return [jaxrl.load_result(arm.directory(workdir)) for arm in arms]


def describe_arm(arm: Arm, result: jaxrl.Result, metric: str = "eval/return") -> dict[str, Any]:
    """What is stored of an arm: its settings, and each seed's curve and final metrics."""
    seeds = []
    for run in result.runs:
        rows = [row for row in result.metrics if row["run"] == run.run and metric in row]
        seeds.append(
            {
                "seed": run.seed,
                "status": run.status,
                "steps": [row["step"] for row in rows],
                "returns": [row[metric] for row in rows],
                "final": run.final,
            }
        )
    return {
        "task": arm.task,
        "label": arm.label,
        **{name: result.config[name] for name in ("env", "algorithm", "steps")},
        **{name: result.config[name] for name in result.config.keys() & {"score_range"}},
        "metric": metric,
        "cpu_cores": result.config["machines"][-1]["cpu_cores"],
        "seconds": sum(result.timing[name] or 0 for name in ("compile_seconds", "run_seconds")),
        "seeds": seeds,
    }


def _announce(arms: Sequence[Arm], arm: Arm) -> None:
    print(f"[{arms.index(arm) + 1}/{len(arms)}] {arm.task}: {arm.label}", file=sys.stderr)


def _train(arm: Arm, workdir: Path, physics: str, **options: Any) -> None:
    try:
        jaxrl.train(
            arm.algorithm,
            envs.make(arm.task, physics=physics, **arm.task_options),
            steps=arm.steps,
            seeds=range(arm.num_seeds),
            eval_every=-(-arm.steps // arm.evaluations),
            workdir=arm.directory(workdir),
            **options,
        )
    except DivergedError as error:
        print(error, file=sys.stderr)


class _Assignment(Record):
    arm: Arm
    workdir: str
    physics: str
    cores: list[int] | None
    max_memory_gb: float


@dataclasses.dataclass(frozen=True)
class _Child:
    arm: Arm
    process: subprocess.Popen[bytes]
    errors: IO[bytes]

    def finish(self) -> None:
        """Passes on its warnings, or raises its error."""
        self.process.communicate()
        with self.errors:
            self.errors.seek(0)
            text = self.errors.read().decode(errors="replace").strip()
        name = f"{self.arm.task}: {self.arm.label}"
        if self.process.returncode:
            raise JaxrlError(f"{name}: {text or f'exit status {self.process.returncode}'}")
        if text:
            print(f"{name}: {text}", file=sys.stderr)


def _train_side_by_side(arms: Sequence[Arm], workdir: Path, physics: str, processes: int) -> None:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    waiting, running = list(arms), dict[int, _Child]()
    with tempfile.TemporaryDirectory() as scratch, deferred_interrupts() as interrupted:
        try:
            while (waiting or running) and not interrupted.is_set():
                for place in range(processes):
                    if place in running and running[place].process.poll() is not None:
                        running.pop(place).finish()
                    if place not in running and waiting:
                        _announce(arms, waiting[0])
                        assignment = _Assignment(
                            arm=waiting.pop(0),
                            workdir=str(workdir.resolve()),
                            physics=physics,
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
    script = f"import sys, {__name__} as arms; arms.serve(*sys.argv[1:])"
    studies = sorted(x for x in sys.modules if x.startswith(f"{__package__}.reproductions."))
    # In its own group, so that Ctrl-C reaches it once, through this process.
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", script, path, *studies],
        stdin=subprocess.PIPE,
        stderr=errors,
        env=environment,
        process_group=0,
    )
    return _Child(assignment.arm, process, errors)


def _stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is ever sent, so this returns when the parent is gone.
    os.kill(os.getpid(), signal.SIGTERM)


def serve(path: str, *modules: str) -> None:
    """The main function of a process that trains one arm. `modules` define parts of it."""
    for name in modules:
        importlib.import_module(name)
    job = archive.load(Path(path))
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    if job.cores:
        os.sched_setaffinity(0, job.cores)  # Before XLA starts its threads.
    try:
        _train(
            job.arm, Path(job.workdir), job.physics, progress=False, max_memory_gb=job.max_memory_gb
        )
    except JaxrlError as error:
        sys.exit(str(error))
