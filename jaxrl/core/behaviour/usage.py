"""What the user's code, as far as it has been reached, does with the objects around it."""

import collections
import dataclasses
import os
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core.behaviour import bytecode
from jaxrl.core.behaviour.introspection import ABSENT, attribute, enclosed_values, item

_CONTAINERS = (list, set, collections.deque, Mapping, np.ndarray)
_FOLDERS_OF_A_PROJECT = 3
_CONSTRUCTORS = ("__init__", "__post_init__")


@dataclasses.dataclass(kw_only=True)
class Usage:
    """Objects are named by their ids, so it holds only while they live.

    Attributes:
      words: All its names and operators.
      attributes: The constant keys with which each is used. None stands for any other use.
      assigned: The places to which it gives new values, each as an owner and a key.
      altered: The containers that it changes.
      has_computed_names: Whether it looks attributes up by names that it does not spell out.
      sources: The files that hold it, and their folders.
      folders: Those in which it may look for a file.
      names: Texts that may be those of environment variables.
    """

    words: set[str] = dataclasses.field(default_factory=set)
    attributes: dict[str, set[Any]] = dataclasses.field(default_factory=dict)
    assigned: set[tuple[int, Any]] = dataclasses.field(default_factory=set)
    altered: set[int] = dataclasses.field(default_factory=set)
    has_computed_names: bool = False
    sources: set[str] = dataclasses.field(default_factory=set)
    folders: set[str] = dataclasses.field(default_factory=set)
    names: set[str] = dataclasses.field(default_factory=set)

    def add(self, function: types.FunctionType, instance: Any = ABSENT) -> None:
        """Takes in one function, which is a method if it has an `instance`."""
        code, reading = function.__code__, bytecode.read(function.__code__)
        self.words |= reading.vocabulary | (reading.texts & {"file"})
        self.has_computed_names |= reading.has_computed_names
        if os.path.isabs(file := code.co_filename) and file not in self.sources:
            self.sources |= {file, *map(str, Path(file).parents[:_FOLDERS_OF_A_PROJECT])}
            self.folders.add(os.path.dirname(file))
        named = reading.texts if "getattr" in reading.vocabulary else ()
        for name, key in (*reading.attributes, *((text, None) for text in named)):
            self.attributes.setdefault(name, set()).add(key)
        arguments = bytecode.defaults(function)
        if code.co_argcount and code.co_name not in _CONSTRUCTORS:
            arguments.setdefault(code.co_varnames[0], instance)
        for chain in reading.assigned | reading.altered:
            if chain.is_local:
                owner, value = None, arguments.get(chain.name, ABSENT)
            else:
                owner, value = binding(function, chain.name)
            key = chain.name
            for kind, key in chain.steps:
                owner = vars(value) if isinstance(value, types.ModuleType) else value
                value = attribute(value, key) if kind == "." else item(value, key)
            if chain in reading.assigned and owner is not ABSENT:
                self.assigned.add((id(owner), key))
            if chain in reading.altered and isinstance(value, _CONTAINERS):
                self.altered.add(id(value))

    def is_state(self, owner: Any, key: Any, value: Any) -> bool:
        """Whether the code changes this value of an owner's as it runs."""
        owner = vars(owner) if isinstance(owner, types.ModuleType) else owner
        return id(value) in self.altered or (id(owner), key) in self.assigned


def binding(function: types.FunctionType, name: str) -> tuple[Any, Any]:
    """The cell or the globals in which a function finds an outer name, and its value."""
    if name in (enclosed := function.__code__.co_freevars):
        cell = (function.__closure__ or ())[enclosed.index(name)]
        return cell, dict(enclosed_values(function))[name]
    return function.__globals__, function.__globals__.get(name, ABSENT)
