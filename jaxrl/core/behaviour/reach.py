"""The user's own Python that a problem or an algorithm can reach, and the values that it reads.

It starts from the functions that jaxrl calls and follows their names, so the rest of a file does
not count. Neither does what that code changes as it runs, such as a counter or a cache.
"""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import importlib.util
import json
import os
import sys
import types
from collections.abc import Collection, Mapping, Set
from typing import Any

import jax
import numpy as np
from absl import flags

from jaxrl.core.behaviour import bytecode, hashing, introspection, members, paths
from jaxrl.core.behaviour.hashing import Table, digest
from jaxrl.core.behaviour.introspection import ABSENT, attribute, package_of
from jaxrl.core.behaviour.usage import Usage, binding

# The method by which one of our classes names the functions and the data that define it.
PARTS = "_behaviour_parts"
# It marks a value that is recorded as it is, and not as a digest.
SHOWN = "="
# A longer container is data: it names no files, and the order of its keys is an accident.
_LONGEST_SETTING = 100
_DEEPEST = 60


@dataclasses.dataclass(kw_only=True)
class Reach:
    """Everything is filed under the name by which the code refers to it.

    Attributes:
      code: For each function, a digest for this version of Python and a coarser one for any.
      values: A number as it is, and anything else as a digest, since text may be a secret.
      foreign: The version of a library, and a digest of what one of its objects was made with.
      wrapped: The problems of ours that the user's own hold.
      libraries: The versions of the packages that the code calls.
      has_custom_rules: Whether it has derivatives or batching of its own, which no trace shows.
      bindings: Each name with its owner and its meaning, which only this process can compare.
    """

    code: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)
    values: dict[str, str] = dataclasses.field(default_factory=dict)
    foreign: dict[str, str] = dataclasses.field(default_factory=dict)
    tables: dict[str, Table] = dataclasses.field(default_factory=dict)
    wrapped: dict[str, Any] = dataclasses.field(default_factory=dict)
    libraries: dict[str, str] = dataclasses.field(default_factory=dict)
    has_custom_rules: bool = False
    bindings: dict[Any, tuple[Any, str, Any]] = dataclasses.field(default_factory=dict)


def reach(roots: Mapping[str, Any], argument: Any = None) -> Reach:
    """From some named objects. It calls none of the user's functions.

    Of `argument`, which they are called with, it adds what they use beyond our own interface.
    """
    known, bulk = Usage(), dict[int, tuple[Any, str]]()
    while True:  # A pass may find code that uses, or changes, what an earlier one passed over.
        walk = _Walk(roots, known, bulk)
        walk.add_argument(argument)
        if walk.usage == known:
            return walk.found
        known = walk.usage


def digest_of_value(value: Any) -> str:
    """Of any data, with every field of the objects in it, for any version of Python."""
    walk = _Walk({}, Usage(words={"vars"}), {})
    content, found = walk.content("", value), walk.found
    return digest(content, list(found.values.values()), [x[1] for x in found.code.values()])


class _Walk:
    def __init__(
        self, roots: Mapping[str, Any], known: Usage, bulk: dict[int, tuple[Any, str]]
    ) -> None:
        self.found, self.usage, self._known = Reach(), copy.deepcopy(known), known
        self._scope = repr([type(root).__name__ for root in roots.values()])
        self._roots = {id(root) for root in roots.values()}
        parts = [x for root in roots.values() for x in _parts(root).values()]
        self._authors = introspection.Authorship([*roots.values(), *parts])
        # Both keep their objects alive, so that no other gets the same id.
        self._seen: dict[int, tuple[Any, str]] = {}
        self._bulk = bulk
        self._words: Set[str] = known.words  # Those of the function in hand, if there is one.
        self._depth = 0
        for name, root in roots.items():
            self.content(name, root)
        for name in sorted(known.names) if known.words & {"environ", "getenv"} else ():
            self._file(f"${name}", os.environ.get(name), os, name)

    def add_argument(self, value: Any) -> None:
        if self._authors.owns(type(value)):
            wanted = members.beyond_interface(value, self._known, self._authors)
            self._members(f"{type(value).__name__}.", value, wanted)

    def content(self, name: str, value: Any) -> str:
        """The digest of data. Code and objects have none, and are filed under `name` instead."""
        if isinstance(value, str | os.PathLike) and not isinstance(value, enum.Enum):
            return self._text(str(value))
        if not isinstance(value, enum.Enum) and (found := hashing.digest_of_scalar(value)):
            return found
        if earlier := self._bulk.get(id(value)) or self._seen.get(id(value)):
            return "" if id(value) in self._known.altered else earlier[1]
        if self._depth > _DEEPEST or id(value) in self._known.altered:
            return ""
        self._seen[id(value)] = value, ""
        self._depth += 1
        found = self._code(name, value) if (data := self._data(name, value)) is None else data
        self._depth -= 1
        self._seen[id(value)] = value, found
        return found

    def _text(self, text: str) -> str:
        if text.isupper() and text.isidentifier():
            self.usage.names.add(text)
        if not paths.may_be_one(text):
            return digest(text)
        if os.path.isabs(text) and os.path.isdir(text):
            self.usage.folders.add(text)
        # The code's own files, and their folders, go wherever the code goes.
        if text in self._known.sources:
            return digest("here")
        if "open" in self._words and paths.only_writes(self._words) and " " not in text:
            return digest("a log")
        is_read = paths.only_reads(self._words) or not paths.writes(self._known.words)
        return paths.digest_of_path(text, self._known.folders, is_read=is_read)

    def _data(self, name: str, value: Any) -> str | None:
        if isinstance(value, jax.core.Tracer) or value is os.environ or value is sys.modules:
            return ""
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return self.content(name, value.tolist())
        if isinstance(value, np.ndarray | jax.Array):
            is_gone = isinstance(value, jax.Array) and value.is_deleted()
            self._bulk[id(value)] = value, "" if is_gone else hashing.digest_of_array(value)
            return self._bulk[id(value)][1]
        if isinstance(value, flags.FlagHolder | flags.Flag):
            flag = value if isinstance(value, flags.Flag) else value._flagvalues[value.name]
            return self.content(name, flag.value)
        if package_of(value) == "pandas" and hasattr(type(value), "to_csv"):
            return digest(value.to_csv())
        if isinstance(value, enum.Enum):
            self._object(name, value)
            return digest(value.name, self.content(name, value.value))
        if isinstance(value, Mapping | set | frozenset | list | tuple | collections.deque):
            return self._container(name, value)
        return None

    def _container(self, name: str, value: Any) -> str:
        is_long = len(value) > _LONGEST_SETTING
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            if is_long and type(value) in (dict, list, tuple, set, frozenset):
                plain = sorted(value) if isinstance(value, set | frozenset) else value
                self._bulk[id(value)] = value, digest(json.dumps(plain, sort_keys=True))
                return self._bulk[id(value)][1]
        if self._authors.owns(type(value)):
            self._object(name, value)
        if isinstance(value, collections.defaultdict):
            self._file(f"the default of {name}", value.default_factory)
        if isinstance(value, Mapping):
            kept = [(key, x) for key, x in value.items() if self._matters(value, key, x)]
            items = [self._item(f"{name}[{i}]", pair) for i, pair in enumerate(kept)]
        else:
            items = [self._item(f"{name}[{i}]", (x,)) for i, x in enumerate(value)]
        is_unordered = isinstance(value, set | frozenset) or (
            is_long and isinstance(value, Mapping)
        )
        return digest(sorted(items) if is_unordered else items)

    def _item(self, name: str, values: tuple[Any, ...]) -> str:
        """The attributes of an item join its digest, or a long list would flood the record."""
        outside, self.found.values = self.found.values, {}
        contents = [self.content(name, value) for value in values]
        inside, self.found.values = self.found.values, outside
        return digest(contents, list(inside.values()))

    def _code(self, name: str, value: Any) -> str:
        if isinstance(value, functools.partial):
            self._file(f"the arguments of {name}", (value.args, value.keywords))
            return self.content(name, value.func)
        if isinstance(value, types.MethodType):
            self._file(f"{name}.self", value.__self__)
            self._use(value.__func__, value.__self__)
            return self.content(name, value.__func__)
        if (inner := introspection.described_function(value)) is not value:
            return self.content(name, inner)
        if isinstance(value, types.FunctionType) and self._authors.owns(value):
            self._function(name, value)
            return ""
        if (inner := introspection.unwrapped(value)) is not value:
            if isinstance(inner, types.FunctionType) and self._authors.owns(inner):
                for key, rule in members.further_functions(value).items():
                    self.found.has_custom_rules |= package_of(value) == "jax"
                    self._file(f"{name}.{key}", rule)
            return self.content(name, attribute(value, "__wrapped__")) and _library_name(value)
        if isinstance(value, types.FunctionType) and package_of(value) == "jaxrl":
            for key, item in introspection.enclosed_values(value):  # Such as a start's noise.
                self._file(f"{name}.{key}", item)
            return ""
        return self._object(name, value)

    def _matters(self, owner: Any, key: Any, value: Any) -> bool:
        return not (
            value is ABSENT
            or self._known.is_state(owner, key, value)
            or hashing.is_a_credential(key, value)
            or hashing.is_a_clock_reading(value)
        )

    def _file(self, name: str, value: Any, owner: Any = None, key: Any = None) -> None:
        """Records what `owner` has under `key`."""
        if isinstance(value, Table):
            self.found.tables[name] = value
        elif self._matters(owner, key, value):
            foreign = len(self.found.foreign)
            if content := self.content(name, value):
                is_shown = value is None or (
                    type(value) in (bool, int, float) and abs(value) < 1e18
                )
                _add(self.found.values, name, f"{SHOWN}{value}" if is_shown else content)
            if owner is not None:
                inner = introspection.unwrapped(value)
                is_data = content and len(self.found.foreign) == foreign
                code = inner.__code__ if isinstance(inner, types.FunctionType) else None
                # A container's digest depends on how the code that reached it uses its items.
                label = name + self._scope * isinstance(value, Collection)
                meaning = content, code, is_data or id(inner)
                self.found.bindings.setdefault((id(owner), label), (owner, label, meaning))

    def _use(self, function: Any, instance: Any = ABSENT) -> None:
        inner = introspection.unwrapped(introspection.described_function(function))
        if isinstance(inner, types.FunctionType) and self._authors.owns(inner):
            self.usage.add(inner, instance)

    def _function(self, name: str, function: types.FunctionType) -> None:
        code = bytecode.read(function.__code__)
        self._use(function)
        outer, self._words = self._words, code.vocabulary | (code.texts & {"file"})
        exact = digest(code.instructions, [self.content(name, x) for x in code.constants])
        literals = sorted({self.content(name, x) for x in code.literals})
        _add(self.found.code, name, (exact, digest(sorted(code.vocabulary), literals)))
        for key, default in bytecode.defaults(function).items():
            self._file(f"{key} of {name}", default, None, key)
        for chain in sorted(code.references, key=repr):
            self._follow(chain, *binding(function, chain.name))
        for module, level in sorted(code.imports):
            self._import(module, level, function.__globals__.get("__package__"))
        self._words = outer

    def _follow(self, chain: bytecode.Chain, scope: Any, value: Any) -> None:
        """Only as far as the code reads: `FLAGS.goal` does not depend on `FLAGS.steps`."""
        name, owner, key = chain.name, scope, chain.name
        for kind, step in chain.steps:
            is_module = isinstance(value, types.ModuleType)
            if not self._matters(owner, key, value) or (
                is_module and not self._authors.owns(value)
            ):
                break
            if kind == "[":
                inner, label = introspection.item(value, step), f"{name}[{step!r}]"
            elif is_module or introspection.is_a_namespace(value):
                inner, label = attribute(value, step), f"{name}.{step}"
            else:
                break
            if inner is ABSENT or (not is_module and hasattr(type(inner), "__get__")):
                break  # A method may read any of its object's attributes.
            name, owner, key, value = label, value, step, inner
        if self._matters(owner, key, value):
            self._file(name, value, scope)

    def _import(self, module: str, level: int, package: str | None) -> None:
        """A module of the user's that a function imports may not have been imported yet."""
        with contextlib.suppress(ImportError, ValueError):  # The function may expect that.
            top = None if level else importlib.util.find_spec(module.partition(".")[0])
            is_file = top is not None and top.has_location
            if level or (top and is_file and self._authors.owns_file(str(top.origin), module)):
                self.content(module, importlib.import_module("." * level + module, package))

    def _object(self, name: str, value: Any) -> str:
        kind = value if isinstance(value, type) else type(value)
        is_module, is_root = isinstance(value, types.ModuleType), id(value) in self._roots
        is_own = self._authors.owns(value if is_module else kind)
        if is_module and not is_own:
            package = value.__name__.partition(".")[0]
            self.found.libraries[package] = introspection.version_of(package)
            return ""
        prefix = f"{name}." if name else ""
        if (parts := _parts(value)) and not is_root and hasattr(kind, "describe"):
            _add(self.found.wrapped, name, value)
        for key, part in parts.items():
            self._file(prefix + key, part)
        if is_own or introspection.is_a_namespace(value):
            wanted = members.wanted(value, self._known, self._authors, is_root=is_root)
            self._members(None if is_root and not name else prefix, value, wanted)
        if is_own or package_of(value) == "jaxrl":
            return ""
        if made_with := members.made_with(value):
            version = introspection.version_of(package_of(value))
            _add(self.found.foreign, name, f"{version} {self._item(name, (made_with,))}")
        return _library_name(value)

    def _members(self, prefix: str | None, value: Any, wanted: set[str]) -> None:
        """Without a prefix, a method is named after its class."""
        for key in sorted(wanted):
            for member, owner in members.of(value, key, self._authors):
                label = (prefix or ("" if owner is value else f"{owner.__name__}.")) + key
                self._use(member, value)
                items = self._known.attributes.get(key, {None})
                if type(member) is dict and None not in items and self._matters(owner, key, member):
                    for item in sorted(items, key=repr):
                        if self._matters(member, item, inner := member.get(item)):
                            self._file(f"{label}[{item!r}]", inner, owner)
                elif self._matters(value, key, member):
                    self._file(label, member, owner, key)


def _parts(value: Any) -> Mapping[str, Any]:
    return getattr(value, PARTS)() if hasattr(type(value), PARTS) else {}


def _library_name(value: Any) -> str:
    """A library's public function counts by its name, which outlasts its versions."""
    name = getattr(value, "__name__", None) if callable(value) else None
    is_public = isinstance(name, str) and "<locals>" not in getattr(value, "__qualname__", "")
    return digest(name) if is_public else "" if callable(value) else digest("an object")


def _add(entries: dict[str, Any], name: str, value: Any) -> None:
    """Two modules may use one name."""
    label, count = name, 1
    while label in entries and entries[label] is not value and entries[label] != value:
        count += 1
        label = f"{name} #{count}"
    entries[label] = value
