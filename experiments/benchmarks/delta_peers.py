"""The delta rules of other libraries, as jobs that take turns with ours.

A peer's worker reads one request a line: the `rule`, the file of its `inputs`, the `pass`, a
`chunk_size`, a `count` of repetitions, and a file for the `results` or None.
"""

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core import JaxrlError
from jaxrl.experiments.benchmarks import peers
from jaxrl.experiments.benchmarks.rounds import Job, seconds_of
from jaxrl.experiments.benchmarks.workers import Worker

# The chunk sizes that each peer has for each rule. With None, it goes token by token on a CPU.
_CHUNK_SIZES: dict[tuple[str, str], dict[str, tuple[int | None, ...]]] = {
    ("fla", "cpu"): dict.fromkeys(("dn", "gdn", "kda"), (16, 32, 64, 128)),
    ("fla", "gpu"): dict.fromkeys(("dn", "pdn", "gdn", "pgdn", "kda", "pkda"), (64,)),
    ("tokamax", "cpu"): {"gdn": (None,), "kda": (None, 64)},
}
_LARGEST_DIFFERENCE = {"float32": 1e-3, "bfloat16": 0.1}

Arrays = dict[str, Any]


def commands(rules: tuple[str, ...], python: str | None) -> dict[str, tuple[str, ...]]:
    """How to start each peer that has one of the rules on this device."""
    found = {}
    for (name, platform), sizes in _CHUNK_SIZES.items():
        if platform != jax.default_backend() or sizes.keys().isdisjoint(rules):
            continue
        if name == "tokamax" and sys.version_info < (3, 12) and not peers.given(name, python):
            print(
                "Leaving tokamax out, since it needs Python 3.12. To time it, name a Python that "
                "has it: --peer_python=tokamax=PATH.",
                file=sys.stderr,
            )
            continue
        found[name] = peers.peer_command(name, f"{name}_worker.py", python)
    return found


@dataclasses.dataclass(frozen=True, kw_only=True)
class Peer:
    """A running worker, and a folder for the arrays that pass between it and us."""

    name: str
    worker: Worker
    folder: Path

    def chunk_sizes(self, rule: str) -> tuple[int | None, ...]:
        """Empty if it lacks the rule."""
        return _CHUNK_SIZES[self.name, jax.default_backend()].get(rule, ())

    def best_job(self, rule: str, pass_: str, inputs: Arrays, ours: Arrays) -> tuple[Job, Arrays]:
        """Its fastest form, and the facts about it. It must give the results that are `ours`."""
        given, results = self.folder / f"{rule}.npz", self.folder / "results.npz"
        arrays: Arrays = {name: np.asarray(x, np.float32) for name, x in inputs.items()}
        np.savez(given, **arrays)

        def run(size: int | None, count: int, results: str | None = None) -> Arrays:
            request = {"rule": rule, "inputs": str(given), "pass": pass_, "chunk_size": size}
            return self.worker.request(request | {"count": count, "results": results})

        jobs = {size: functools.partial(run, size) for size in self.chunk_sizes(rule)}
        best = min(jobs, key=lambda size: min(seconds_of(jobs[size]) for _ in range(2)))
        versions = run(best, 1, str(results))
        with np.load(results) as theirs:
            worst = agreement(f"{self.name}'s {rule}", dict(theirs), ours)
        return jobs[best], {"chunk_size": best, "difference": worst, "versions": versions}


def agreement(label: str, theirs: Arrays, ours: Arrays) -> float:
    """The largest |theirs - ours| / |ours| of any array. A speed is worth nothing without it."""
    differences = []
    for name, x in ours.items():
        own = np.asarray(x, float)
        difference = float(np.linalg.norm(theirs[name] - own) / np.linalg.norm(own))
        if not difference <= _LARGEST_DIFFERENCE[ours["o"].dtype.name]:
            what = "output" if name == "o" else f"gradient by {name}"
            raise JaxrlError(
                f"The {what} of {label} differs from ours by {difference:.2g} of its norm. "
                "Use --nopeers to time jaxrl alone."
            )
        differences.append(difference)
    return max(differences)
