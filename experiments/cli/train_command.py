"""`jaxrl train`."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

import jaxrl
from jaxrl.core import ConfigError, user_code
from jaxrl.core.family import family_of
from jaxrl.experiments.cli import (
    cluster,
    compilation_cache,
    init_from,
    monitoring,
    new_experiment,
    stored_experiment,
    tasks,
)
from jaxrl.runner.console import Console
from jaxrl.runner.plan.init_from import run_directory
from jaxrl.storage import removal
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.history import History
from jaxrl.storage.paths import CONFIG_FILE

USAGE = "--algo=ppo --env=CheetahRun --workdir=runs/a [flags]"


def define_flags(values: flags.FlagValues) -> None:
    """Counts are strings, so that 4e6 is accepted."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    repeated = functools.partial(flags.DEFINE_multi_string, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=values)
    string("algo", None, "The algorithm: see `jaxrl list`. Or your own: FILE.py:name.")
    string("env", None, "The task: see `jaxrl list`. Or gymnasium/ID, brax/ant, FILE.py:name.")
    string("model", None, "A language model's folder or hub name. [a tiny one, from scratch]")
    string("data", None, "Your own data in place of --env: a file of examples, or a corpus.")
    repeated(
        "reward", None, "Scores replies to them: [NAME=]FILE.py:function, or answer. Repeatable."
    )
    string("workdir", None, "The run directory. Alone, it continues the run that is there.")
    string("steps", None, "Environment steps for each run. [the preset's]")
    string("iterations", None, "The budget in iterations, instead of steps.")
    string("num_seeds", "1", "How many seeds to train.")
    string("seed", "0", "The first seed; the others follow it.")
    repeated(
        "set", None, "name=value: changes an option, or a task's; see `jaxrl list`. Repeatable."
    )
    repeated("sweep", None, "name=a,b: trains every combination. Repeatable.")
    string("sweep_file", None, "A JSON list of configurations: the options that each changes.")
    string("physics", "auto", "The engine of a MuJoCo task: auto, c, mjx or warp.")
    string("solver", None, "Replaces a MuJoCo task's solver: newton, cg or pgs. [the task's]")
    string("solver_iterations", None, "Replaces that solver's limit. [the task's]")
    string("preset", "auto", "Whose settings to start from: auto, cpu or accelerator.")
    string("eval_every", None, "Logging period, in the budget's unit. [a twentieth of it]")
    string("runs_at_once", None, "The most runs on one device together. [chosen for the device]")
    string("max_memory_gb", None, "Limit on state and working buffers. [80% of the device]")
    boolean("assume_unchanged", False, "Continue although code or data was edited, and record it.")
    boolean("overwrite", False, "Remove the run in WORKDIR, and start again. Your own files stay.")
    boolean("tensorboard", False, "Also log to WORKDIR/tensorboard.")
    boolean("progress", True, "Show progress; --noprogress turns it off.")
    init_from.define_flags(values)
    monitoring.define_flags(values)
    cluster.define_flags(values)
    compilation_cache.define_flag(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Trains, then prints the final scores."""
    if arguments:
        raise ConfigError(f"Unexpected argument {arguments[0]!r}. Usage: jaxrl train {USAGE}")
    if not values.workdir:
        raise ConfigError(f"--workdir is required. Usage: jaxrl train {USAGE}")
    distributed = cluster.join(values)
    result = jaxrl.train(
        **monitoring.arguments(values) | vars(_experiment(values)),
        workdir=values.workdir,
        max_memory_gb=new_experiment.number(values, "max_memory_gb", float),
        tensorboard=values.tensorboard,
        progress=values.progress,
        distributed=distributed,
        assume_unchanged=values.assume_unchanged,
        overwrite=values.overwrite,
    )
    if jax.process_index() == 0:
        _print_scores(result)


def _experiment(values: flags.FlagValues) -> new_experiment.Experiment:
    """From the flags if they name the algorithm and the task, and else from a run directory."""
    if values.data is not None and values.algo:
        _name_data_task(tasks.data_task(values.algo), values)
    names = values.algo, values.env
    # A run of the user's own algorithm on their own task cannot continue without both names.
    if all(names) and (values.overwrite or not all(map(user_code.is_address, names))):
        return new_experiment.from_flags(values)
    workdir = Path(values.workdir).expanduser()
    source = None if values.init_from is None else init_from.chosen(values)
    # A policy file does not say which configuration trained it.
    origin = run_directory(source.path) if source and source.path else None
    origin = origin if origin and (origin / CONFIG_FILE).is_file() else None
    directory = RunDirectory(removal.config_folder(workdir))
    if stored_experiment.looks_whole(values) and History(directory).config is None:
        return new_experiment.from_flags(values)  # Until it has saved, it takes any settings.
    if not (origin and values.overwrite) and (stored := directory.stored_config()):
        _take_settings(directory.path, stored, values)
        return stored_experiment.from_config(stored, values)
    if all(names):
        return new_experiment.from_flags(values)
    if source and origin:
        _take_settings(origin, jaxrl.load_result(origin).config, values)
        return stored_experiment.from_source(source, origin, values)
    reason = f"{source.name} is no run directory" if source else f"{workdir} holds no run"
    raise ConfigError(
        f"--{'env' if values.algo else 'algo'} is required, since {reason} to take it from. "
        f"Usage: jaxrl train {USAGE}"
    )


def _name_data_task(task: str, values: flags.FlagValues) -> None:
    tasks.check_data_task(task, values)
    values["env"].parse(task)


def _take_settings(folder: Path, stored: dict[str, Any], values: flags.FlagValues) -> None:
    """Says so. Without `--algo`, that run's family decides what `--data` makes."""
    if values.data is not None and not values.algo:
        _name_data_task(tasks.data_task_of(family_of(stored["env"])), values)
    Console(values.progress and jax.process_index() == 0).announce(
        f"Taking the settings from {folder / CONFIG_FILE}."
    )


def _print_scores(result: jaxrl.Result) -> None:
    from jaxrl.reporting import groups, tables  # Late, so that errors need not wait for SciPy.

    print(f"Final {result.config['score_metric']}, with 95% intervals over seeds:")
    print(tables.scores_as_text(groups.group_runs(result)))
    monitoring.print_best(result)
    if rate := result.timing["steps_per_second"]:
        print(
            f"{rate:,.0f} steps a second, after {result.timing['compile_seconds']:.0f} s compiling."
        )
