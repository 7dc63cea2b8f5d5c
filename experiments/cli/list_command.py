"""`jaxrl list`."""

import functools
import json
import textwrap
from collections.abc import Sequence

from absl import flags

from jaxrl import envs
from jaxrl.core import Config, ConfigError, describe, override, schedules, user_code
from jaxrl.core.config import Option, list_options
from jaxrl.core.family import DEFAULT, family_names, find_family
from jaxrl.envs import adapters
from jaxrl.envs.physics.engine import ENGINE_NAMES
from jaxrl.envs.registry import default_options, summary
from jaxrl.experiments.benchmarks import BENCHMARKS
from jaxrl.experiments.cli import parsing, tasks
from jaxrl.experiments.cli.new_experiment import starting_point
from jaxrl.experiments.papers import REPRODUCTIONS
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm
from jaxrl.experiments.presets.registry import ENTRIES
from jaxrl.reporting.tables import as_text

USAGE = "[FAMILY | ALGO [TASK] | TASK]"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    flags.DEFINE_string(
        "preset", "auto", "With a task: auto, cpu or accelerator.", flag_values=values
    )
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    string("model", None, "A language model's checkpoint.")
    string(
        "data", None, "With the task Data or Corpus: the data, whose size may decide the budget."
    )
    flags.DEFINE_multi_string(
        "set", None, "name=value, as in `jaxrl train`. Repeatable.", flag_values=values
    )


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Prints the registered names, or the options of a task, an algorithm or its preset."""
    camera: list[Option] = []
    match arguments:
        case []:
            _print_everything()
            return
        case [name] if name in family_names():
            _print_family(name)
            return
        case [name]:
            config = _options_of(name)
            config = override(config, {"model": values.model}) if values.model else config
            config = override(config, parsing.parse_settings(config, values.set or []))
        case [name, task]:
            config, camera = _print_budget(name, task, values)
        case _:
            raise ConfigError(f"Usage: jaxrl list {USAGE}")
    options = [*_as_used(config), *camera]
    rows = [[one.name, json.dumps(describe(one.value)), one.doc] for one in options]
    print(as_text(rows))


def _print_budget(name: str, task: str, values: flags.FlagValues) -> tuple[Config, list[Option]]:
    """Returns the algorithm that `jaxrl train` would run, and the options of its camera."""
    found = starting_point(name, task, values)
    types, is_open = tasks.option_types(task, found.pixels)
    of_task, own = parsing.parse_task_flags(
        "set", values.set or [], types, is_open, vars(found.algorithm)
    )
    algorithm = override(found.algorithm, parsing.parse_settings(found.algorithm, own))
    steps, note = found.steps, f" ({found.iterations:,} iterations)" if found.iterations else ""
    if found.steps_for:
        steps = found.steps_for(algorithm, None)
        if task in (find_family(x).data_task for x in family_names()) and not values.data:
            note = " at most. --data shows that of a file"
        else:
            of_task |= {"path": values.data} if values.data else {}
            steps = found.steps_for(algorithm, envs.make(task, **of_task))
        algorithm = schedules.fitted(algorithm, steps=steps, iterations=0)
    if steps:
        print(f"Budget: {steps:,} steps{note}")
    pixels = {k: x for k, x in of_task.items() if found.pixels and k in vars(found.pixels)}
    camera = list_options(found.pixels.replace(**pixels), "env.") if found.pixels else ()
    return algorithm, list(camera)


def _as_used(config: Config) -> list[Option]:
    """A checkpoint's architecture takes the place of the option's."""
    options = list(list_options(config))
    if not (architecture := getattr(config, "checkpoint_architecture", None)):
        return options
    own = {x.name: x for x in list_options(architecture, "architecture.")}
    start = next(index for index, x in enumerate(options) if x.name in own)
    rest = [x for x in options[start:] if not x.name.startswith("architecture.")]
    return [*options[:start], *own.values(), *rest]


def _options_of(name: str) -> Config:
    if user_code.is_address(name):
        return tasks.load_algorithm(name)
    if adapters.library_of(name):
        raise ConfigError(
            f"{name} has its library's options. `jaxrl list ppo {name}` shows PPO's for it."
        )
    if name in ALGORITHMS or name not in envs.names("all"):
        return default_algorithm(name)
    if not (options := default_options(name)):
        raise ConfigError(f"{name} has no options. `jaxrl list ppo {name}` shows PPO's for it.")
    return options


def _print_everything() -> None:
    for family in family_names():
        _print_family(family)
    others = {"Physics": ENGINE_NAMES, "Reproductions": REPRODUCTIONS, "Benchmarks": BENCHMARKS}
    for title, names in others.items():
        lines = textwrap.wrap("  ".join(names), 96, break_on_hyphens=False)
        print(f"{title}:", *lines, sep="\n  ")


def _print_family(name: str) -> None:
    label = name.replace("_", "-").capitalize()
    algorithms = {x.name: f"{x.summary}." for x in ENTRIES if x.family == name and x.is_listed}
    sections = {
        f"{label} algorithms": algorithms,
        find_family(name).title or f"{label} tasks": {x: summary(x) for x in envs.names(name)},
        f"{label} tasks of other libraries": adapters.LISTED if name == DEFAULT else {},
    }
    for title, lines in sections.items():
        if lines:
            print(f"{title}:", as_text([("", *row) for row in lines.items()]), "", sep="\n")
