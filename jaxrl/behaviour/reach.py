"""The user's own Python that a problem or an algorithm can reach, and the values that it reads.

It starts from the functions that jaxrl calls and follows their names, so the rest of a file does
not count. Neither does what that code changes as it runs, such as a counter or a cache.
"""

import collections
import dataclasses
import enum
import functools
import importlib.util
import inspect
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from absl import flags

from jaxrl.behaviour import bytecode, hashing, introspection
from jaxrl.behaviour.hashing import Table, digest
from jaxrl.behaviour.introspection import ABSENT, attribute, package_of
from jaxrl.config import Config

# The method by which one of our classes names the functions and the data that define it.
PARTS = "_behaviour_parts"
# It marks a value that is recorded as it is, and not as a digest.
SHOWN = "="
# These decide no number, or have had their effect before a run begins.
_WITHOUT_BEARING = frozenset(
    (
        *("render", "step_seconds", "describe", "score_range", "check", "validate", "warnings"),
        *("budget_warning", "samples", "_abc_impl", "__init__", "__post_init__", "__new__"),
        *("__init_subclass__", "__repr__", "__str__", "__eq__", "__hash__", "__setattr__"),
        *("__delattr__", "__del__", "__replace__", "__getstate__", "__setstate__"),
        *("__getnewargs__", "__annotate_func__"),
    )
)
_READS = re.compile(r"open|load|loadtxt|genfromtxt|read|readlines|read_\w+|from_\w*(file|path)")
_WRITES = re.compile(r"write\w*|dump|save\w*|to_csv|flush|file")
_CONTAINERS = (list, set, collections.deque, Mapping, np.ndarray)
_DEEPEST = 60


@dataclasses.dataclass(kw_only=True)
class Reach:
    """Everything is filed under the name by which the code refers to it.

    Attributes:
      code: For each function, a digest for this version of Python and a coarser one for any.
      values: A number as it is, and anything else as a digest, since text may be a secret.
      wrapped: The problems of ours that the user's own hold.
      libraries: The versions of the packages that the code calls.
      bindings: Each name with its owner and its meaning, which only this process can compare.
    """

    code: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    values: dict[str, str] = dataclasses.field(default_factory=dict)
    tables: dict[str, Table] = dataclasses.field(default_factory=dict)
    wrapped: dict[str, Any] = dataclasses.field(default_factory=dict)
    libraries: dict[str, str] = dataclasses.field(default_factory=dict)
    bindings: list[tuple[Any, str, Any]] = dataclasses.field(default_factory=list)


def reach(roots: Mapping[str, Any], argument: Any = None) -> Reach:
    """From some named objects. It calls none of the user's functions.

    Of `argument`, which they are called with, it adds what they use beyond our own interface.
    """
    known, plain = _Usage(), dict[int, tuple[Any, str]]()
    while True:  # A pass may find code that uses, or changes, what an earlier one passed over.
        walk = _Walk(roots, known, plain)
        walk.add_argument(argument)
        if walk.usage == known:
            return walk.found
        if any(name[0] == "[" for name in walk.usage.assigned | walk.usage.altered):
            plain.clear()  # A dict may have an entry that is state.
        known = walk.usage


def digest_of_value(value: Any) -> str:
    """Of any data, by its content."""
    return _Walk({}, _Usage(), {}).content("", value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Usage:
    """What all the code that has been reached does with names."""

    vocabulary: frozenset[str] = frozenset()
    attributes: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    altered: frozenset[str] = frozenset()

    def joined(self, code: bytecode.Reading) -> "_Usage":
        named = code.texts if "getattr" in code.vocabulary else frozenset()
        return _Usage(
            vocabulary=self.vocabulary | code.vocabulary | (code.texts & {"file"}),
            attributes=self.attributes | code.attributes | named,
            assigned=self.assigned | code.assigned,
            altered=self.altered | code.altered,
        )

    def is_state(self, keys: Sequence[str], value: Any) -> bool:
        changed = self.assigned | self.altered if isinstance(value, _CONTAINERS) else self.assigned
        return not changed.isdisjoint(keys)


class _Walk:
    def __init__(
        self, roots: Mapping[str, Any], known: _Usage, plain: dict[int, tuple[Any, str]]
    ) -> None:
        self.found, self.usage, self._known = Reach(), known, known
        self._roots = {id(root) for root in roots.values()}
        parts = [x for root in roots.values() for x in _parts(root).values()]
        self._authors = introspection.Authorship([*roots.values(), *parts])
        # Both keep their objects alive, so that no other gets the same id.
        self._seen: dict[int, tuple[Any, str]] = {}
        self._plain = plain
        self._reads_files = _only_reads(known.vocabulary)
        self._depth = self._irregular = 0
        for name, root in roots.items():
            self.content(name, root)

    def content(self, name: str, value: Any) -> str:
        """The digest of data. Code and objects have none, and are filed under `name` instead."""
        if isinstance(value, enum.Enum):
            return digest(value.name, self.content(name, value.value))
        if isinstance(value, str | os.PathLike):
            self._irregular += hashing.may_be_a_path(value)
            return hashing.digest_of_text(value, is_read=self._reads_files)
        if found := hashing.digest_of_scalar(value):
            return found
        if earlier := self._plain.get(id(value)) or self._seen.get(id(value)):
            self._irregular += id(value) not in self._plain
            return earlier[1]
        if isinstance(value, jax.core.Tracer) or self._depth > _DEEPEST:
            return ""
        self._seen[id(value)], irregular = (value, ""), self._irregular
        self._depth += 1
        if (found := self._data(name, value)) is None:
            self._irregular += 1
            found = self._code(name, value)
        self._depth -= 1
        (self._plain if irregular == self._irregular else self._seen)[id(value)] = value, found
        return found

    def add_argument(self, value: Any) -> None:
        if self._authors.owns(kind := type(value)):
            ours = [dir(base) for base in kind.__mro__ if not self._authors.owns(base)]
            for key in sorted(self._known.attributes.difference(_WITHOUT_BEARING, *ours)):
                for member, owner in self._members(value, kind, key):
                    self._file(f"{kind.__name__}.{key}", member, owner, f".{key}")

    def _data(self, name: str, value: Any) -> str | None:
        if isinstance(value, np.ndarray) and value.dtype == object:
            return self.content(name, value.tolist())
        if isinstance(value, np.ndarray | jax.Array):
            return hashing.digest_of_array(value)
        if isinstance(value, flags.FlagHolder):
            return self.content(name, value._flagvalues[value.name].value)
        if package_of(value) == "pandas" and hasattr(type(value), "to_csv"):
            return digest(value.to_csv())
        if value is os.environ or value is sys.modules:
            return ""
        if not isinstance(value, Mapping | set | frozenset | list | tuple | collections.deque):
            return None
        # The attributes of its items join its digest, or a long list would flood the record.
        outside, self.found.values = self.found.values, {}
        if self._authors.owns(type(value)):
            self._irregular += 1
            self._object(name, value)
        if isinstance(value, Mapping):
            kept = [key for key in value if not self._known.is_state([f"[{key}"], value[key])]
            keys = sorted(((self.content(name, key), key) for key in kept), key=lambda x: x[0])
            items = [(at, self.content(f"{name}[{at[:4]}]", value[key])) for at, key in keys]
        elif isinstance(value, set | frozenset):
            items = sorted((self.content(name, x), "") for x in value)
        else:
            items = [("", self.content(f"{name}[{i}]", x)) for i, x in enumerate(value)]
        inside, self.found.values = self.found.values, outside
        return digest(items, sorted(inside.values()))

    def _code(self, name: str, value: Any) -> str:
        if isinstance(value, functools.partial):
            self._file(f"the arguments of {name}", (value.args, value.keywords))
            return self.content(name, value.func)
        if isinstance(value, types.MethodType):
            self.content(f"{name}.self", value.__self__)
            return self.content(name, value.__func__)
        if isinstance(value, staticmethod | classmethod):
            return self.content(name, value.__func__)
        if isinstance(value, property | functools.cached_property):
            return self.content(name, value.fget if isinstance(value, property) else value.func)
        if isinstance(value, types.FunctionType) and self._authors.owns(value):
            self._function(name, value)
        elif (inner := introspection.unwrapped(value)) is not value:
            return self.content(name, attribute(value, "__wrapped__")) and _library_name(value)
        elif isinstance(inner, types.FunctionType):
            if package_of(value) != "jaxrl":
                return _library_name(value)
            for key, item in introspection.enclosed_values(value):  # Such as a start's noise.
                self._file(f"{name}.{key}", item)
        else:
            return self._object(name, value)
        return ""

    def _file(self, name: str, value: Any, owner: Any = None, *keys: str) -> None:
        """Records a value, unless the code changes it under one of `keys`."""
        if value is ABSENT or self._known.is_state(keys, value):
            return
        if isinstance(value, Table):
            self.found.tables[name] = value
            return
        if content := self.content(name, value):
            is_shown = value is None or type(value) in (bool, int, float)
            _add(self.found.values, name, f"{SHOWN}{value}" if is_shown else content)
        if owner is not None:
            inner = introspection.unwrapped(value)
            code = inner.__code__ if isinstance(inner, types.FunctionType) else id(inner)
            self.found.bindings.append((owner, name, content or code))

    def _function(self, name: str, function: types.FunctionType) -> None:
        code = bytecode.read(function.__code__)
        self.usage = self.usage.joined(code)
        outer = self._reads_files
        self._reads_files = outer or _only_reads(code.vocabulary | (code.texts & {"file"}))
        exact = digest(code.instructions, self.content(name, code.constants))
        literals = sorted({self.content(name, x) for x in code.literals})
        _add(self.found.code, name, (exact, digest(sorted(code.vocabulary), literals)))
        for key, default in bytecode.defaults(function).items():
            self._file(f"{key} of {name}", default, None, f"({key}")
        enclosed = dict(introspection.enclosed_values(function))
        for key, steps in sorted(code.references, key=repr):
            if key in enclosed:
                self._follow(key, enclosed[key], steps, None)
            else:
                self._follow(
                    key, function.__globals__.get(key, ABSENT), steps, function.__globals__
                )
        if code.vocabulary & {"environ", "getenv"}:
            for key in sorted(filter(str.isidentifier, code.texts)):
                self._file(f"${key}", os.environ.get(key), os)
        for module, level in sorted(code.imports):
            self._import(module, level, function.__globals__.get("__package__"))
        self._reads_files = outer

    def _follow(self, name: str, value: Any, steps: Sequence[bytecode.Step], owner: Any) -> None:
        """Only as far as the code reads: `FLAGS.goal` does not depend on `FLAGS.steps`."""
        keys = [name]
        for kind, step in steps:
            is_module = isinstance(value, types.ModuleType)
            if self._known.is_state(keys, value) or (is_module and not self._authors.owns(value)):
                break
            if kind == "[" and isinstance(value, dict) and step in value:
                inner, label = value[step], f"{name}[{step!r}]"
            elif kind == "." and (is_module or introspection.is_a_namespace(value)):
                inner, label = attribute(value, step), f"{name}.{step}"
            else:
                break
            if inner is ABSENT or (not is_module and hasattr(type(inner), "__get__")):
                break  # A method may read any of its object's attributes.
            name, keys, value = label, [f"{kind}{step}", *[step] * is_module], inner
        self._file(name, value, owner, *keys)

    def _import(self, module: str, level: int, package: str | None) -> None:
        """A module of the user's that a function imports may not have been imported yet."""
        try:
            top = None if level else importlib.util.find_spec(module.partition(".")[0])
            is_file = top is not None and top.has_location
            if level or (top and is_file and self._authors.owns_file(str(top.origin), module)):
                self.content(module, importlib.import_module("." * level + module, package))
        except (ImportError, ValueError):  # The function may expect that.
            return

    def _object(self, name: str, value: Any) -> str:
        kind = value if isinstance(value, type) else type(value)
        is_module, is_root = isinstance(value, types.ModuleType), id(value) in self._roots
        is_own = self._authors.owns(value if is_module else kind)
        if is_module and not is_own:
            package = value.__name__.partition(".")[0]
            if isinstance(version := vars(sys.modules.get(package, value)).get("__version__"), str):
                self.found.libraries[package] = version
            return ""
        prefix = f"{name}." if name else ""
        if (parts := _parts(value)) and not is_root and hasattr(kind, "describe"):
            _add(self.found.wrapped, name, value)
        for key, part in parts.items():
            self._file(prefix + key, part)
        if not (is_own or introspection.is_a_namespace(value)):
            return _library_name(value) if package_of(kind) != "jaxrl" else ""
        for key in sorted(self._wanted(value, kind, is_own, is_root)):
            for member, owner in self._members(value, kind, key):
                label = (
                    f"{owner.__name__}.{key}" if owner is not value and is_root else prefix + key
                )
                self._file(label, member, owner, f".{key}", *[key] * is_module)
        return ""

    def _wanted(self, value: Any, kind: type, is_own: bool, is_root: bool) -> set[str]:
        """What the user's code looks up, and what Python or a library's base class may."""
        wanted = set(self._known.attributes)
        if isinstance(value, types.ModuleType):
            return wanted
        for base in kind.__mro__[:-1] if is_own else ():
            if self._authors.owns(base):
                wanted |= {x for x, item in vars(base).items() if x[:2] == "__" and callable(item)}
            else:
                wanted |= {
                    x for x in (*vars(base), *inspect.get_annotations(base)) if x[:2] != "__"
                }
        if value is kind:  # The code makes its own instances.
            return (wanted - _WITHOUT_BEARING) | {"__init__", "__post_init__"}
        if is_root:
            wanted |= {"reset", "step"}
        if isinstance(value, Config):
            options = {x.name: vars(value)[x.name] for x in dataclasses.fields(value)}  # type: ignore[arg-type]
            # A root's options are compared as settings, which show a function by its name alone.
            wanted -= options.keys()
            wanted |= {key for key, x in options.items() if callable(x) or not is_root}
        return wanted - _WITHOUT_BEARING

    def _members(self, value: Any, kind: type, key: str) -> Iterator[tuple[Any, Any]]:
        """Those of the object and of each of the user's classes, since `super` reaches them all."""
        inherited = [(vars(base)[key], base) for base in kind.__mro__ if key in vars(base)]
        is_cached = any(isinstance(x, functools.cached_property) for x, _ in inherited)
        if value is not kind and not is_cached:
            own = attribute(value, key)
            if not any(own is x and hasattr(type(x), "__get__") for x, _ in inherited):
                yield own, value
                inherited = [(x, base) for x, base in inherited if hasattr(type(x), "__get__")]
        for member, base in inherited:
            inner = introspection.unwrapped(member)
            is_added = isinstance(inner, types.FunctionType) and not self._authors.owns(inner)
            if self._authors.owns(base) and not (is_added or inspect.ismemberdescriptor(member)):
                yield member, base


def _parts(value: Any) -> Mapping[str, Any]:
    return getattr(value, PARTS)() if hasattr(type(value), PARTS) else {}


def _only_reads(words: Iterable[str]) -> bool:
    """A file that code may write to is a log or a cache."""
    return any(map(_READS.fullmatch, words)) and not any(map(_WRITES.fullmatch, words))


def _library_name(value: Any) -> str:
    """A library's function counts by its name, and any other of its objects not at all."""
    name = getattr(value, "__name__", None) if callable(value) else None
    return digest(name) if isinstance(name, str) else ""


def _add(entries: dict[str, Any], name: str, value: Any) -> None:
    """Two modules may use one name."""
    label, count = name, 1
    while label in entries and entries[label] is not value and entries[label] != value:
        count += 1
        label = f"{name} #{count}"
    entries[label] = value
