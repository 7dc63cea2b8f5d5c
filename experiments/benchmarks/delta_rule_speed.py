"""`jaxrl bench delta_rule`: time and memory against length, beside the token scan and fla."""

import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.peers import peer_command
from jaxrl.experiments.benchmarks.rates import ratio_cell
from jaxrl.experiments.benchmarks.rounds import Job, time_in_turns
from jaxrl.experiments.benchmarks.workers import ask
from jaxrl.experiments.comparison.tables import markdown_table, table_by_columns
from jaxrl.kernels import delta_rule, preconditioned_delta_rule
from jaxrl.kernels.delta.layers import Rule
from jaxrl.reporting.tables import format_number

TASKS = ("gdn", "pgdn", "kda", "pkda")
ALLOWED_TASKS = get_args(Rule)

_ON_CPU = {"batch": 1, "heads": 4, "channels": 64, "dtype": "float32"}
_ON_ACCELERATOR = {"batch": 1, "heads": 8, "channels": 128, "dtype": "bfloat16"}
_LENGTHS = tuple(1024 << doublings for doublings in range(6))
# The token scan keeps a state for each token, so it is timed at one length.
_COMPARED_LENGTH = 2048
_PASSES = ("forward", "both")

Timing = dict[str, Any]


def measure(options: Options) -> dict[str, Any]:
    """All programs of one length take turns."""
    platform = jax.default_backend()
    settings: dict[str, Any] = {
        "sizes": _ON_CPU if platform == "cpu" else _ON_ACCELERATOR,
        "rules": options.tasks,
        "lengths": (64, 128) if options.quick else _LENGTHS,
        "compared_length": 64 if options.quick else _COMPARED_LENGTH,
        "rounds": 1 if options.quick else 5,
        "round_seconds": 0.001 if options.quick else 0.2,
    }
    chunkwise = ["xla"] if platform == "cpu" else ["xla", f"pallas_{platform}"]
    results: dict[str, Any] = {**settings, "timings": []}
    for length in settings["lengths"]:
        print(f"Timing {length:,} tokens", file=sys.stderr)
        implementations = chunkwise + ["recurrent"] * (length == settings["compared_length"])
        results["timings"] += _time_length(length, implementations, settings)
    if options.peers and platform == "gpu":
        reply = ask(peer_command("fla", "fla_worker.py", options.peer_python), settings)
        results["timings"] += reply["timings"]
        results["peer_versions"] = reply["versions"]
    return results


def _draw(rule: str, length: int, sizes: dict[str, Any]) -> dict[str, jax.Array]:
    rng, gates = np.random.default_rng(0), (sizes["batch"], length, sizes["heads"])
    vectors, dtype = (*gates, sizes["channels"]), sizes["dtype"]
    inputs = {name: jnp.asarray(rng.standard_normal(vectors, np.float32), dtype) for name in "qkv"}
    inputs["beta"] = jnp.asarray(rng.random(gates), dtype)
    if rule.endswith(("gdn", "kda")):
        inputs["g"] = jnp.float32(-0.1 * rng.random(vectors if "kda" in rule else gates))
    if rule.startswith("p"):
        inputs["g_atk"] = jnp.float32(-0.1 * rng.random(gates))
        inputs["beta_atk"] = jnp.asarray(rng.random(gates), dtype)
    return inputs


def _compile(implementation: str, inputs: dict[str, jax.Array]) -> dict[str, Any]:
    rule: Any = preconditioned_delta_rule if "g_atk" in inputs else delta_rule

    def forward(inputs: dict[str, jax.Array]) -> Any:
        return rule(**inputs, implementation=implementation)[0]

    def both(inputs: dict[str, jax.Array]) -> Any:
        o, pull_back = jax.vjp(forward, inputs)
        return o, pull_back(inputs["v"])

    return {x.__name__: jax.jit(x).lower(inputs).compile() for x in (forward, both)}


def _repeat(program: Callable[[Any], Any], inputs: Any, count: int) -> None:
    for _ in range(count - 1):
        program(inputs)
    jax.block_until_ready(program(inputs))


def _time_length(length: int, implementations: list[str], settings: dict[str, Any]) -> list[Timing]:
    timings, jobs = {}, dict[Any, Job]()
    for rule in settings["rules"]:
        inputs = _draw(rule, length, settings["sizes"])
        for implementation in implementations:
            timing = {"implementation": implementation, "rule": rule, "length": length}
            for name, program in _compile(implementation, inputs).items():
                memory = program.memory_analysis()
                timing[name] = {"bytes": memory.temp_size_in_bytes + memory.output_size_in_bytes}
                jobs[rule, implementation, name] = functools.partial(_repeat, program, inputs)
            timings[rule, implementation] = timing
    seconds: Any = time_in_turns(jobs, settings["rounds"], settings["round_seconds"])
    for rule, implementation, name in jobs:
        timings[rule, implementation][name]["seconds"] = seconds[rule, implementation, name]
    return list(timings.values())


def tables(results: dict[str, Any]) -> str:
    """Times are medians over rounds."""
    found = {(x["implementation"], x["rule"], x["length"]): x for x in results["timings"]}
    chunkwise = [x for x in dict.fromkeys(key[0] for key in found) if x != "recurrent"]
    shape = "B = {batch}, H = {heads}, K = V = {channels}, {dtype}".format(**results["sizes"])
    parts = []
    for implementation in chunkwise:
        columns = [
            [found[implementation, x, n] for n in results["lengths"]] for x in results["rules"]
        ]
        title = f"**`{implementation}`**, {shape}: ms forward / ms with backward / MB with backward"
        parts += [title, table_by_columns([*map(_length_column, columns)])]
    ours = [x for x in chunkwise if x != "fla"]
    compared = [results["compared_length"], *results["lengths"][-1:] * ("fla" in chunkwise)]
    for length in compared:
        rows = [
            _comparison(found, x, rule, length)
            for x, rule in itertools.product(ours, results["rules"])
        ]
        parts += [f"**Forward and backward**, {length:,} tokens", _without_empty_columns(rows)]
    return "\n\n".join(parts)


def _milliseconds(timed: dict[str, Any]) -> float:
    return float(1e3 * statistics.median(timed["seconds"]))


def _length_column(timings: Sequence[Timing]) -> dict[str, str]:
    lengths = [timing["length"] for timing in timings]
    costs = [
        [*(_milliseconds(x[name]) for name in _PASSES), x["both"]["bytes"] / 1e6] for x in timings
    ]
    column = {"Tokens": timings[0]["rule"].upper()}
    for length, cost in zip(lengths, costs, strict=True):
        column[f"{length:,}"] = " / ".join(map(format_number, cost))
    powers = np.polyfit(np.log(lengths), np.log(costs), 1)[0]
    return column | {"Fitted power of the length": " / ".join(f"{x:.2f}" for x in powers)}


def _comparison(
    found: dict[Any, Timing], implementation: str, rule: str, length: int
) -> dict[str, str]:
    own, scan, fla = (found.get((x, rule, length)) for x in (implementation, "recurrent", "fla"))
    plain = found.get((implementation, rule[1:], length)) if rule.startswith("p") else None

    def ratios(top: Timing | None, bottom: Timing | None, digits: int) -> str:
        if not (top and bottom):
            return ""
        return ratio_cell(top["both"]["seconds"], bottom["both"]["seconds"], digits)

    return {
        "Rule": rule.upper(),
        "Implementation": f"`{implementation}`",
        "Token scan, ms": format_number(_milliseconds(scan["both"])) if scan else "",
        "Speed against it (range over rounds)": ratios(scan, own, 1),
        "Speed against fla": ratios(fla, own, 2),
        "Time against the plain rule": ratios(own, plain, 2),
    }


def _without_empty_columns(rows: list[dict[str, str]]) -> str:
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return markdown_table([header, *([row[name] for name in header] for row in rows)])
