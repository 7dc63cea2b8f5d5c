"""Looks into the user's objects without running their code, and tells them from a library's."""

import dataclasses
import functools
import inspect
import platform
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

from absl import flags

ABSENT = object()
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_LIBRARIES = frozenset(
    (
        *("jaxrl", "jax", "jaxlib", "flax", "optax", "numpy"),
        *("brax", "gymnasium", "gymnax", "mujoco_playground"),
    )
)
_NAMESPACES = ("SimpleNamespace", "Namespace", "FlagValues", "ConfigDict", "FrozenConfigDict")


class Authorship:
    """Code is the user's unless it is installed. So is an installed package that defines a root."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._packages = {package_of(unwrapped(root)) for root in roots}
        self.owns_file = functools.cache(self._owns_file)

    def owns(self, thing: type | types.ModuleType | types.FunctionType) -> bool:
        """Whether the user wrote it."""
        if isinstance(thing, types.FunctionType):
            name, file = thing.__globals__.get("__name__"), thing.__code__.co_filename
            is_generated = thing.__code__.co_qualname.startswith("__create_fn__")  # A dataclass's.
            return not is_generated and self.owns_file(file, name or "")
        name = thing.__module__ if isinstance(thing, type) else thing.__name__
        module = sys.modules.get(name) if isinstance(thing, type) else thing
        if name == "builtins" and isinstance(thing, type):  # Or a class of code that has no module.
            return any(isinstance(x, types.FunctionType) for x in vars(thing).values())
        return self.owns_file((vars(module).get("__file__") if module else None) or "", name)

    def _owns_file(self, file: str, module: str) -> bool:
        """The same for the file of a module, which is empty for a notebook or a built-in one."""
        package = module.partition(".")[0]
        if package in _LIBRARIES:
            return False
        top = sys.modules.get(package)
        if _INSTALLED.search(file or (top and vars(top).get("__file__")) or ""):
            return package in self._packages
        is_bundled = not file or file.startswith(("<frozen", _STANDARD_LIBRARY))
        return not (is_bundled and package in sys.stdlib_module_names)


def package_of(value: Any) -> str:
    """The top-level package of a function, a class or an instance's class."""
    owner = value if isinstance(value, type | types.FunctionType) else type(value)
    return str(owner.__module__).partition(".")[0]


def unwrapped(value: Any) -> Any:
    """What `jax.jit`, `functools.partial` and their like were applied to."""
    if isinstance(value, functools.partial):
        return unwrapped(value.func)
    inner = attribute(value, "__wrapped__") if callable(value) else ABSENT
    return value if inner is ABSENT or inner is value else unwrapped(inner)


def described_function(value: Any) -> Any:
    """The function behind a property, a static method or a class method."""
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property | functools.cached_property):
        return value.fget if isinstance(value, property) else value.func
    return value


def version_of(package: str) -> str:
    """That of Python, for one that comes with it."""
    version = vars(sys.modules.get(package, sys)).get("__version__")
    return version.replace(" ", "") if isinstance(version, str) else platform.python_version()


def item(value: Any, key: Any) -> Any:
    """That of a dict or a set of flags."""
    if isinstance(value, flags.FlagValues):
        return value[key] if key in dir(value) else ABSENT
    return dict.get(value, key, ABSENT) if isinstance(value, dict) else ABSENT


def attribute(value: Any, name: str) -> Any:
    """A property comes back unevaluated."""
    if isinstance(value, flags.FlagValues):
        return value[name].value if name in value else ABSENT
    if package_of(value) == "ml_collections" and hasattr(type(value), "get"):
        return value.get(name, ABSENT)
    found = inspect.getattr_static(value, name, ABSENT)
    is_slot = inspect.ismemberdescriptor(found) or type(found).__name__ == "_tuplegetter"
    return getattr(value, name, ABSENT) if is_slot and not isinstance(value, type) else found


def enclosed_values(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Those of its closure, by name."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            yield name, ABSENT


def is_a_namespace(value: Any) -> bool:
    """Whether an object only holds settings, which matter even if its class is a library's."""
    is_record = dataclasses.is_dataclass(type(value))
    return is_record or type(value).__name__ in _NAMESPACES
