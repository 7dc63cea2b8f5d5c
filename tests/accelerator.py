"""Runs the checks and benchmarks of a GPU or TPU against the clock. See .ci/check-accelerator.

This process never imports JAX, since a TPU admits only one process.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_SHARE_OF_TIME_FOR_CHECKS = 0.4
_KEPT_CHARACTERS = 20_000
_CHECKS_OF_KERNELS = {
    f"pallas_{name}": {
        "kernels": f"tests/kernels/test_pallas.py -k '{name} and (are_flas or segments)'",
        "kernels_bfloat16": f"tests/kernels/test_pallas.py -k '{name} and (bfloat16_is or vmap)'",
    }
    for name in ("gpu", "tpu")
} | {
    "pallas_mosaic_gpu": {
        "kernels_mosaic": "tests/kernels/test_mosaic.py -k 'flas or segments or vmap'"
    }
}
_PROBE = """
import jax, json
from jaxrl.kernels.delta.dispatch import kernels_here
print(json.dumps([jax.default_backend(), kernels_here()]))
"""


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    arguments: list[str]
    """Python's."""
    is_benchmark: bool = False


def jobs_for(platform, peers, kernels):
    """The most telling come first. `kernels` are the delta rules' that run on the device."""
    engines = ["mjx"] + ["warp"] * (platform == "gpu" and bool(importlib.util.find_spec("warp")))
    checks = {
        **{name: line for x in kernels for name, line in _CHECKS_OF_KERNELS[x].items()},
        "delta_xla": "tests/kernels/test_rules.py -k 'are_flas or segments or bfloat16'",
        "attention": "tests/kernels/test_attention.py -k this_device_chooses",
        **{
            f"engine_{x}": f"tests/envs/physics/test_engines.py "
            f"-k '{x} and (HopperStand or resets_agree)'"
            for x in engines
        },
        **{
            f"learning_{x}": f"tests/experiments/test_learning.py -k 'engines_learn and {x}'"
            for x in engines
        },
        "gradients": "tests/experiments/test_learning.py -k 'gradients_through and mjx'",
        "dynamics": "tests/envs/physics/test_dynamics.py -k 'mjx or warp'",
        "runner": "tests/test_conformance.py::Test_ppo",
        "games": "tests/mean_field/test_reference.py",
        "risk": "tests/risk/test_value_iteration.py",
        "pixels": "tests/envs/pixels/test_pixel_env.py",
        "language": "tests/llm/generation/test_sampling.py tests/llm/models/test_checkpoints.py",
    }
    benchmarks = ["steps", "delta_rule", "cvar", "gorl", "pamd", "seeds"]
    benchmarks += ["ppo", "sac", "mean_field", "llm"] * (platform != "tpu")
    bench = ["-m", "jaxrl", "bench", "--peers" if peers else "--nopeers"]
    has_fla = peers and importlib.util.find_spec("fla")
    more = {"delta_rule": [f"--peer_python=fla={sys.executable}"]} if has_fla else {}
    pytest = ["-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider"]
    return [
        *(Job(name, pytest + shlex.split(line)) for name, line in checks.items()),
        *(Job(f"bench_{x}", [*bench, x, *more.get(x, [])], is_benchmark=True) for x in benchmarks),
    ]


def run(job, seconds):
    """Its status, what it printed and, of a benchmark, what it measured."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        measured, log = Path(scratch, "measured.json"), Path(scratch, "log")
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *job.arguments, *[f"--out={measured}"] * job.is_benchmark],
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
                process_group=0,
            )
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return {
            "status": status,
            "seconds": round(time.monotonic() - began, 1),
            "output": log.read_text(errors="replace")[-_KEPT_CHARACTERS:],
            **({"measured": json.loads(measured.read_text())} if measured.exists() else {}),
        }


def run_all(jobs, path, seconds, checks_at_once):
    """Checks run together, and then benchmarks alone. What `path` shows as passed is kept."""
    began, lock = time.monotonic(), threading.Lock()
    results = json.loads(path.read_text()) if path.exists() else {}
    waiting = [job for job in jobs if results.get(job.name, {}).get("status") != "passed"]

    def attempt(job, limit):
        left = began + limit - time.monotonic()
        outcome = run(job, left) if left > 0 else {"status": "out of time"}
        with lock:
            results[job.name] = outcome
            path.write_text(json.dumps(results, indent=1))
            print(f"{job.name}: {outcome['status']}")

    benchmarks = [job for job in waiting if job.is_benchmark]
    limit = seconds * (_SHARE_OF_TIME_FOR_CHECKS if benchmarks else 1)
    with ThreadPoolExecutor(checks_at_once) as pool:
        list(pool.map(lambda job: attempt(job, limit), [x for x in waiting if not x.is_benchmark]))
    for job in benchmarks:
        attempt(job, seconds)
    return {job.name: results[job.name]["status"] for job in jobs}


def main():
    parser = argparse.ArgumentParser("check-accelerator")
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--only", help="Some jobs' names, with commas between.")
    parser.add_argument("--nopeers", action="store_true")
    parser.add_argument("--cpu", action="store_true", help="Rehearse without an accelerator.")
    options = parser.parse_args()
    probed = subprocess.check_output([sys.executable, "-c", _PROBE], text=True)
    platform, kernels = json.loads(probed.splitlines()[-1])
    if platform == "cpu" and not options.cpu:
        sys.exit("jax sees no GPU or TPU.")
    jobs = {job.name: job for job in jobs_for(platform, not options.nopeers, kernels)}
    if unknown := set(names := options.only.split(",") if options.only else jobs) - set(jobs):
        sys.exit(f"Unknown: {', '.join(unknown)}. The jobs are {', '.join(jobs)}.")
    path = options.out / f"results_{platform}.json"
    at_once = 1 if platform == "tpu" else os.cpu_count()
    statuses = run_all([jobs[name] for name in names], path, 60 * options.minutes, at_once)
    print(f"Wrote {path}")
    if left := [name for name, status in statuses.items() if status != "passed"]:
        sys.exit(f"Not passed: {', '.join(left)}. The same command tries those again.")


if __name__ == "__main__":
    main()
