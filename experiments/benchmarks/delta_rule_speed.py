"""`jaxrl bench delta_rule`: each rule beside its plain form and its peers, and against length."""

import contextlib
import dataclasses
import functools
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.experiments.benchmarks import Options, delta_peers, products
from jaxrl.experiments.benchmarks.delta_peers import Arrays, Peer
from jaxrl.experiments.benchmarks.delta_tables import PASSES, tables
from jaxrl.experiments.benchmarks.rounds import Job, seconds_of, time_counts_in_turns
from jaxrl.experiments.benchmarks.workers import Worker
from jaxrl.kernels import delta_rule, preconditioned_delta_rule
from jaxrl.kernels.delta.dispatch import kernels_here
from jaxrl.kernels.delta.layers import Rule

__all__ = ["ALLOWED_TASKS", "TASKS", "measure", "tables"]

TASKS = ("dn", "pdn", "gdn", "pgdn", "kda", "pkda")
ALLOWED_TASKS = get_args(Rule)

_ON_CPU = {"batch": 1, "heads": 4, "channels": 64, "dtype": "float32"}
_ON_ACCELERATOR = {"batch": 1, "heads": 8, "channels": 128, "dtype": "bfloat16"}
_LENGTHS = tuple(2048 << doublings for doublings in range(6))
_MOST_GENERAL = ("pgdn", "pkda")


@dataclasses.dataclass(frozen=True)
class _Entry:
    job: Job
    facts: dict[str, Any]


def measure(options: Options) -> dict[str, Any]:
    """The programs of each comparison take turns, the peers' included."""
    platform, quick = jax.default_backend(), options.quick
    settings: dict[str, Any] = {
        "sizes": _ON_CPU if platform == "cpu" else _ON_ACCELERATOR,
        "implementations": ["xla", *kernels_here()],
        "rules": options.tasks,
        "swept_rules": [x for x in options.tasks if x in _MOST_GENERAL] or options.tasks[-1:],
        "lengths": (128, 256) if quick else _LENGTHS,
        "rounds": {"compared": 1 if quick else 25, "swept": 1 if quick else 5},
        "round_seconds": 0.001 if quick else 0.15,
        "product_size": products.product_size(quick) if platform == "cpu" else None,
    }
    commands = delta_peers.commands(options.tasks, options.peer_python) if options.peers else {}
    with contextlib.ExitStack() as stack:
        folder, peers = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name, command in commands.items():
            worker = Worker(command, {"platform": platform, **settings["sizes"]})
            stack.callback(worker.close)
            peers.append(Peer(name=name, worker=worker, folder=folder))
        compared = _time("compared", list(_compared(peers, settings)), settings)
    return {**settings, "compared": compared, "swept": _time("swept", _swept(settings), settings)}


def _compared(peers: list[Peer], settings: dict[str, Any]) -> Iterator[_Entry]:
    """At the shortest length, because the token scan keeps a state for each token."""
    length = settings["lengths"][0]
    for pass_, rule in itertools.product(PASSES, settings["rules"]):
        print(f"Preparing {rule}, {PASSES[pass_].lower()}", file=sys.stderr)
        inputs = _draw(rule, length, settings["sizes"])
        with_scan = pass_ == "both" and rule in settings["swept_rules"]
        names = settings["implementations"] + ["recurrent"] * with_scan
        own = [_own(name, rule, pass_, inputs) for name in names]
        yield from own
        for peer in peers:
            if peer.chunk_sizes(rule):
                job, facts = peer.best_job(rule, pass_, inputs, ours=own[0].job(1))
                yield _Entry(job, {"program": peer.name, "rule": rule, "pass": pass_, **facts})
    if size := settings["product_size"]:
        for name, job in products.product_jobs(size).items():
            yield _Entry(job, {"program": name, "rule": None, "pass": None})


def _swept(settings: dict[str, Any]) -> list[_Entry]:
    entries = []
    for rule, length in itertools.product(settings["swept_rules"], settings["lengths"]):
        print(f"Preparing {rule}, {length:,} tokens", file=sys.stderr)
        inputs = _draw(rule, length, settings["sizes"])
        for name, pass_ in itertools.product(settings["implementations"], PASSES):
            entries.append(_own(name, rule, pass_, inputs))
    return entries


def _draw(rule: str, length: int, sizes: dict[str, Any]) -> Arrays:
    rng, gates = np.random.default_rng(0), (sizes["batch"], length, sizes["heads"])
    vectors, dtype = (*gates, sizes["channels"]), sizes["dtype"]
    inputs = {name: jnp.asarray(rng.standard_normal(vectors, np.float32), dtype) for name in "qkv"}
    inputs["beta"] = jnp.asarray(rng.random(gates), dtype)
    if rule.endswith(("gdn", "kda")):
        inputs["g"] = jnp.float32(-rng.uniform(0.001, 0.1, vectors if "kda" in rule else gates))
    if rule.startswith("p"):
        inputs["g_atk"] = jnp.float32(-rng.uniform(0.001, 0.1, gates))
        inputs["beta_atk"] = jnp.asarray(rng.random(gates), dtype)
    return inputs


def _own(implementation: str, rule: str, pass_: str, inputs: Arrays) -> _Entry:
    function: Any = preconditioned_delta_rule if rule.startswith("p") else delta_rule

    def forward(inputs: Arrays) -> Arrays:
        return {"o": function(**inputs, implementation=implementation)[0]}

    def both(inputs: Arrays) -> Any:
        outputs, pull_back = jax.vjp(forward, inputs)
        return outputs | pull_back({"o": inputs["v"]})[0]

    program: Any = jax.jit(both if pass_ == "both" else forward).lower(inputs).compile()
    memory = program.memory_analysis()
    facts = {
        "program": implementation,
        "rule": rule,
        "pass": pass_,
        "length": inputs["q"].shape[1],
        "bytes": memory.temp_size_in_bytes + memory.output_size_in_bytes,
    }
    if jax.default_backend() == "cpu":
        facts["flops"] = products.product_flops(program.as_text())
    return _Entry(functools.partial(_repeat, program, inputs), facts)


def _repeat(program: Callable[[Arrays], Arrays], inputs: Arrays, count: int) -> Any:
    for _ in range(count - 1):
        program(inputs)
    return jax.block_until_ready(program(inputs))


def _time(part: str, entries: list[_Entry], settings: dict[str, Any]) -> list[dict[str, Any]]:
    print(f"Timing {len(entries)} programs", file=sys.stderr)
    jobs = [entry.job for entry in entries]
    once = [min(seconds_of(job) for _ in range(2)) for job in jobs]
    counts = [max(1, round(settings["round_seconds"] / seconds)) for seconds in once]
    timed = time_counts_in_turns(jobs, counts, settings["rounds"][part])
    return [x.facts | {"seconds": seconds} for x, seconds in zip(entries, timed, strict=True)]
