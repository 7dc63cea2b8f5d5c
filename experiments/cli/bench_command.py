"""`jaxrl bench`."""

import functools
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from jaxrl import envs
from jaxrl.core import ConfigError, files, hardware, unknown_name
from jaxrl.experiments.benchmarks import BENCHMARKS, Options
from jaxrl.experiments.comparison.results import write
from jaxrl.storage.paths import check_output

USAGE = f"{{{','.join(BENCHMARKS)}}} [flags]"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=values)
    flags.DEFINE_list("env", None, "Tasks, with commas between. [its own]", flag_values=values)
    string("physics", "auto", "The engine: auto, c, mjx or warp.")
    string("data", None, "A folder with the files of BANKING77 and GSM8K, for those that use them.")
    string("out", None, "A JSON file for the measurements.")
    boolean("merge", False, "For llm: keep those tasks in --out that --env leaves out.")
    boolean("peers", True, "Also time the peers, which are installed from PyPI on first use.")
    string("peer_python", None, "A Python that already has the peers, or brax=PATH,sbx=PATH,...")
    boolean(
        "quick", False, "Tiny sizes, to check that the benchmark runs. Measures nothing useful."
    )


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Measures, prints tables, and stores the measurements if asked to."""
    if len(arguments) != 1:
        raise ConfigError(f"Name one benchmark. Usage: jaxrl bench {USAGE}")
    if arguments[0] not in BENCHMARKS:
        raise unknown_name("benchmark", arguments[0], BENCHMARKS)
    # Several processes share the accelerator.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    benchmark = importlib.import_module(BENCHMARKS[arguments[0]])
    known = getattr(benchmark, "ALLOWED_TASKS", envs.names())
    for task in set(values.env or ()).difference(known):
        raise unknown_name("task", task, known)
    options = Options(
        tasks=tuple(values.env or benchmark.TASKS),
        physics=values.physics,
        peers=values.peers,
        peer_python=values.peer_python,
        quick=values.quick,
        data=values.data,
    )
    if out := values.out and Path(values.out).expanduser():
        check_output(out)
        files.check_writable(out)
    machine = hardware.describe_machine() | {"processor": hardware.processor()}
    if values.merge and not (out and hasattr(benchmark, "merge")):
        raise ConfigError("--merge needs --out, and only the benchmark llm has it.")
    stored = _stored_on(machine, out) if values.merge and out.exists() else None
    results = {"machine": machine, **benchmark.measure(options)}
    results = benchmark.merge(stored, results) if stored else results
    try:
        print(f"On {machine['cpu_cores']} cores of {machine['processor']}:\n")
        print(benchmark.tables(results))
    finally:  # Neither a failure to show the measurements nor one to store them loses both.
        if out:
            write(out, results)


def _stored_on(machine: dict[str, Any], path: Path) -> dict[str, Any]:
    """A file names one machine for all its figures. A processor's clock rate may drift."""
    stored = files.read_document(path, "machine", "workloads")
    for name in machine.keys() - {"processor"}:
        if stored["machine"].get(name) != machine[name]:
            raise ConfigError(f"{path} is of a machine with other {name}. Leave --merge out.")
    return stored
