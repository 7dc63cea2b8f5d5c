"""`jaxrl reproduce`."""

import functools
import importlib
import io
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from jaxrl.core import ConfigError, StorageError, files, hardware, unknown_name
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.experiments.cli import compilation_cache
from jaxrl.experiments.comparison.conditions import OWN_TEXT, SCALES, Options, tasks_of
from jaxrl.experiments.comparison.results import read, write
from jaxrl.experiments.papers import REPRODUCTIONS
from jaxrl.storage.directory import RunDirectory

USAGE = f"{{{','.join(REPRODUCTIONS)}}} --scale={'|'.join(SCALES)} --workdir=DIR [flags]"

_CLAIM, _RESULTS, _TABLE, _FIGURE = "reproduction.json", "results.json", "table.md", "figure.png"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    string("scale", "cpu", "smoke only checks that it runs, and paper needs an accelerator.")
    string("workdir", None, "For the runs, the table and the figure. What is there is continued.")
    flags.DEFINE_list("env", None, "Only these of the scale's tasks. [all]", flag_values=values)
    string("physics", "auto", "The engine of MuJoCo tasks: auto, c, mjx or warp.")
    string("data", None, "The text of the task Corpus, if the scale has it: a file or a folder.")
    string("tokenizer", None, "That task's tokenizer: a folder or a hub name.")
    compilation_cache.define_flag(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Trains or continues every condition, then writes the results, the table and the figure."""
    if len(arguments) != 1:
        raise ConfigError(f"Name one method. Usage: jaxrl reproduce {USAGE}")
    if (method := arguments[0]) not in REPRODUCTIONS:
        raise unknown_name("method", method, REPRODUCTIONS)
    if values.scale not in SCALES:
        raise unknown_name("scale", values.scale, SCALES)
    if not values.workdir:
        raise ConfigError(f"--workdir is required. Usage: jaxrl reproduce {USAGE}")
    reproduction = importlib.import_module(REPRODUCTIONS[method])
    tasks = tasks_of(reproduction, values.scale)
    for task in set(values.env or ()).difference(tasks):
        raise unknown_name(f"task of the {values.scale} scale", task, tasks)
    chosen = _with_data(values, tuple(values.env or tasks))
    gradients = getattr(reproduction, "DIFFERENTIATES", False)
    physics = resolve_engine(values.physics, gradients=gradients)

    identity = {"method": method, "scale": values.scale}
    with RunDirectory.locked(values.workdir) as directory:
        workdir = directory.path
        began = time.perf_counter() - _claim(workdir, identity)
        options = Options(
            scale=values.scale,
            workdir=workdir,
            tasks=chosen,
            physics=physics,
            data=values.data,
            tokenizer=values.tokenizer,
        )
        try:
            measured = reproduction.measure(options)
        finally:
            spent = {"seconds": time.perf_counter() - began}
            files.write_document(workdir / _CLAIM, {**identity, **spent})
        machine = hardware.describe_machine()
        write(workdir / _RESULTS, {**identity, "machine": machine, **spent, **measured})
        # The results rebuild these, which must not stay beside results that they do not show.
        for name in (_TABLE, _FIGURE):
            with files.writing(workdir / name):
                (workdir / name).unlink(missing_ok=True)
        results = read(workdir / _RESULTS)
        tables = reproduction.tables(results)
        files.write_atomically(workdir / _TABLE, f"{tables}\n".encode())
        picture = io.BytesIO()
        reproduction.figure(results).savefig(picture, format="png", dpi=110)
        files.write_atomically(workdir / _FIGURE, picture.getvalue())
    print(f"{tables}\n\nWrote {_RESULTS}, {_TABLE} and {_FIGURE} in {workdir}")


def _with_data(values: flags.FlagValues, tasks: tuple[str, ...]) -> tuple[str, ...]:
    """The tasks that can run, since one needs the user's own text."""
    given = [name for name in ("data", "tokenizer") if values[name].value]
    if OWN_TEXT not in tasks:
        if given:
            raise ConfigError(
                f"--{given[0]} is for the task {OWN_TEXT}, but this runs {', '.join(tasks)}."
            )
        return tasks
    if len(given) == 2:
        return tasks
    needs = f"The task {OWN_TEXT} needs --data and --tokenizer"
    if given or values.env:
        raise ConfigError(f"{needs}.")
    print(f"{needs}, so it is left out.", file=sys.stderr)
    return tuple(x for x in tasks if x != OWN_TEXT)


def _claim(workdir: Path, identity: dict[str, str]) -> float:
    """Makes sure that only its own files will be replaced. Returns the seconds spent so far."""
    if (workdir / _CLAIM).exists():
        stored = files.read_document(workdir / _CLAIM, *identity)
        if any(stored[name] != value for name, value in identity.items()):
            raise ConfigError(
                f"{workdir} holds the {stored['scale']} scale of {stored['method']}. "
                "Use another workdir."
            )
        return float(stored.get("seconds", 0))
    if taken := [name for name in (_RESULTS, _TABLE, _FIGURE) if (workdir / name).exists()]:
        raise StorageError(f"{workdir} has a {taken[0]} that would be lost. Use another workdir.")
    files.write_document(workdir / _CLAIM, identity)
    return 0.0
