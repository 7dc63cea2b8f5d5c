"""Frozen, keyword-only dataclasses that are pytrees."""

import collections
import dataclasses
import functools
import importlib
import os
import re
from pathlib import Path
from typing import Any, Self, dataclass_transform

import jax

_DEFINED: dict[str, type["Record"]] = {}
# In a field's metadata, its value in files that were stored before it existed.
EARLIER = "earlier"


def static(*, earlier: Any = ..., **field_arguments: Any) -> Any:
    """Declares a field that is part of the tree's structure, not a leaf.

    A file that was stored before the field existed gives it `earlier`, or else its default.
    """
    metadata = {"static": True} | ({} if earlier is ... else {EARLIER: earlier})
    return dataclasses.field(metadata=metadata, **field_arguments)


def type_name(cls: type) -> str:
    """The name of a class in stored files. It survives moving the class to another module."""
    return f"jaxrl.{cls.__name__}" if cls.__module__.startswith("jaxrl.") else cls.__name__


def find_type(name: str) -> type["Record"] | None:
    """The class that a stored file names. A file can make us import none but our own modules."""
    if name not in _DEFINED and name.startswith("jaxrl."):
        for module in own_classes().get(name, ()):
            importlib.import_module(module)
    return _DEFINED.get(name)


@functools.cache
def own_classes() -> dict[str, list[str]]:
    """The modules that define a subclass of each name. Reading them is quicker than importing."""
    package, found = Path(__file__).parents[1], collections.defaultdict(list)
    for folder, folders, names in os.walk(package, followlinks=True):
        folders[:] = set(folders) - {"experiments"}  # Its scripts import other libraries.
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            for name in re.findall(r"^class (\w+)\(", path.read_text("utf-8"), re.MULTILINE):
                found[f"jaxrl.{name}"].append(module.removesuffix(".__init__"))
    return dict(found)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class Record:
    """Subclasses are frozen keyword-only dataclasses and pytrees."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        _DEFINED[type_name(cls)] = cls
        _register_pytree(cls)

    @classmethod
    def _is_static(cls, field: dataclasses.Field[Any]) -> bool:
        return bool(field.metadata.get("static"))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        fields = getattr(self, "__dataclass_fields__", ())  # Not what a cached property added.
        return type(self)(**{k: x for k, x in vars(self).items() if k in fields} | changes)


def _register_pytree(cls: Any) -> None:
    fields = dataclasses.fields(cls)
    statics = [field.name for field in fields if cls._is_static(field)]
    children = [field.name for field in fields if not cls._is_static(field)]

    def flatten(record: Any) -> tuple[list[Any], tuple[Any, ...]]:
        keyed = [(jax.tree_util.GetAttrKey(name), getattr(record, name)) for name in children]
        return keyed, tuple(getattr(record, name) for name in statics)

    def unflatten(static_values: Any, child_values: Any) -> Any:
        # Skips validation: JAX rebuilds trees around tracers and placeholders.
        record = object.__new__(cls)
        vars(record).update(zip(statics + children, (*static_values, *child_values), strict=True))
        return record

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
