"""Everything that programs may rely on, one fact a line.

`python -m tests.promises.interface` adds what is new to `interface.txt`. It never removes a line.
"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

from absl import flags

from jaxrl import envs
from jaxrl.core.config import describe, list_options
from jaxrl.envs import adapters
from jaxrl.envs.physics.engine import ENGINE_NAMES
from jaxrl.envs.registry import default_options
from jaxrl.experiments import cli
from jaxrl.experiments.benchmarks import BENCHMARKS
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm
from jaxrl.experiments.reproductions import REPRODUCTIONS

SNAPSHOT = Path(__file__).with_name("interface.txt")
_PACKAGES = (
    "control",
    "envs",
    "experiments",
    "extend",
    "kernels",
    "llm",
    "mean_field",
    "risk",
    "testing",
)
_FLAX_FIELDS = ("parent", "name")


def facts():
    return sorted({*_python_facts(), *_command_facts(), *_registered_facts()})


def promised():
    return SNAPSHOT.read_text(encoding="utf-8").splitlines()


def _python_facts():
    seen = set()
    for package in ("jaxrl", *(f"jaxrl.{name}" for name in _PACKAGES)):
        module = importlib.import_module(package)
        for name in module.__all__:
            value, path = getattr(module, name), f"{package}.{name}"
            yield path
            if callable(value) and value not in seen:
                seen.add(value)
                yield from _parameters(path, value)
                yield from _members(path, value) if inspect.isclass(value) else ()


def _members(path, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("jaxrl.")]
    bases = (x for x in kind.__mro__[1:] if issubclass(x, Exception) or _is_exported(x))
    yield from (f"{path} is {base.__name__}" for base in bases)
    fields = {x.name for x in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for name in {x for base in ours for x in vars(base) if x[0] != "_" or x == "__call__"} - fields:
        member = inspect.getattr_static(kind, name)
        owner = next(base for base in ours if name in vars(base))
        if owner is kind or not _is_exported(owner):
            yield f"{path}.{name}"
            if isinstance(member, classmethod) or inspect.isfunction(member):
                yield from _parameters(f"{path}.{name}", getattr(kind, name))


def _is_exported(kind):
    """Its members are listed under its own name, and hold for its subclasses."""
    modules = map(importlib.import_module, ("jaxrl", *(f"jaxrl.{name}" for name in _PACKAGES)))
    return any(kind.__name__ in module.__all__ for module in modules)


def _parameters(path, function):
    if inspect.isclass(function) and issubclass(function, Exception):
        return
    is_record = dataclasses.is_dataclass(function)
    found = inspect.signature(function.__init__ if is_record else function).parameters.values()
    for place, one in enumerate(x for x in found if x.name != "self" and x.name[0] != "_"):
        if is_record and one.name in _FLAX_FIELDS and hasattr(function, "scope"):
            continue
        where = {one.KEYWORD_ONLY: "", one.VAR_KEYWORD: "**", one.VAR_POSITIONAL: "*"}
        yield f"{path}({where.get(one.kind, f'{place}: ')}{one.name})"
        if one.default is not one.empty:
            default = one.default if not callable(one.default) else "a function"
            default = describe(default) if not dataclasses.is_dataclass(default) else _kind(default)
            yield f"{path}({one.name}={json.dumps(default)})"


def _kind(config):
    return type(config).__name__


def _command_facts():
    for command in cli.COMMANDS:
        module = importlib.import_module(f"{cli.__name__}.{command}_command")
        module.define_flags(values := flags.FlagValues())
        yield from (f"$ jaxrl {command} --{name} [{values[name].default}]" for name in values)


def _registered_facts():
    names = {
        "--env=": (*envs.names("all"), *adapters.PREFIXES),
        "--physics=": ENGINE_NAMES,
        "bench ": BENCHMARKS,
        "reproduce ": REPRODUCTIONS,
    }
    yield from (f"$ {kind}{name}" for kind, found in names.items() for name in found)
    configs = {f"--algo={name}": default_algorithm(name) for name in ALGORITHMS}
    configs |= {f"--env={name}": default_options(name) for name in envs.names("all")}
    for flag, config in configs.items():
        yield from (
            f"$ {flag} --set={one.name}" for one in (list_options(config) if config else ())
        )


if __name__ == "__main__":
    lines = sorted({*facts(), *(promised() if SNAPSHOT.exists() else ())})
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
