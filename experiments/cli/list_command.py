"""`jaxrl list`."""

import json
import textwrap
from collections.abc import Sequence

from absl import flags

from jaxrl import envs
from jaxrl.core import Config, ConfigError, describe, user_code
from jaxrl.core.config import Option, list_options
from jaxrl.core.family import DEFAULT, family_names, find_family
from jaxrl.envs import adapters
from jaxrl.envs.physics.engine import ENGINE_NAMES
from jaxrl.envs.registry import default_options, summary
from jaxrl.experiments.benchmarks import BENCHMARKS
from jaxrl.experiments.cli import tasks
from jaxrl.experiments.papers import REPRODUCTIONS
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm, preset
from jaxrl.experiments.presets.registry import ENTRIES
from jaxrl.reporting.tables import as_text

USAGE = "[FAMILY | ALGO [TASK] | TASK]"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    flags.DEFINE_string(
        "preset", "auto", "With a task: auto, cpu or accelerator.", flag_values=values
    )
    flags.DEFINE_string("model", None, "And a language model's checkpoint.", flag_values=values)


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
        case [name, task]:
            found = preset(name, task, hardware=values.preset, model=values.model)
            config = found.algorithm
            camera = list(list_options(found.pixels, "env.")) if found.pixels else []
            iterations = f" ({found.iterations:,} iterations)" if found.iterations else ""
            print(f"Budget: {found.steps:,} steps{iterations}")
        case _:
            raise ConfigError(f"Usage: jaxrl list {USAGE}")
    options = [*list_options(config), *camera]
    rows = [[one.name, json.dumps(describe(one.value)), one.doc] for one in options]
    print(as_text(rows))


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
