"""Which of an object's attributes can bear on a result."""

import dataclasses
import functools
import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any

from jaxrl.core.behaviour import bytecode, introspection
from jaxrl.core.behaviour.introspection import ABSENT, Authorship, attribute, package_of
from jaxrl.core.behaviour.usage import Usage
from jaxrl.core.config import Config

# Where jaxrl or Python calls them, these decide no number or have had their effect before a run.
_WITHOUT_BEARING = frozenset(
    (
        *("render", "step_seconds", "describe", "score_range", "check", "validate", "warnings"),
        *("budget_warning", "samples", "_abc_impl", "__init__", "__post_init__", "__new__"),
        *("__init_subclass__", "__repr__", "__str__", "__setattr__", "__delattr__", "__del__"),
        *("__replace__", "__getstate__", "__setstate__", "__getnewargs__", "__annotate_func__"),
    )
)
# Code with these words may read attributes that it does not name.
_REFLECTION = frozenset(("vars", "__dict__", "asdict", "astuple", "_asdict", "to_dict"))
_PLAIN_BASES = ("jaxrl", "builtins", "abc", "typing", "enum", "brax", "gymnax", "mujoco_playground")
_FURTHER_FUNCTIONS = ("jvp", "fwd", "bwd", "vmap_rule", "registry")
# In which templates, distributions and other such objects keep the arguments that made them.
_ARGUMENTS = ("template", "root_render_func", "args", "kwds", "pyfunc")


def wanted(value: Any, usage: Usage, authors: Authorship, *, is_root: bool) -> set[str]:
    """What the user's code looks up, and what Python or a library's base class may."""
    kind, named, implied = _kind(value), set(usage.attributes), set[str]()
    if isinstance(value, types.ModuleType):
        return named | (_public(value) if usage.has_computed_names else set())
    own = [base for base in kind.__mro__ if authors.owns(base)]
    others = [base for base in kind.__mro__[:-1] if own and base not in own]
    for base in others:
        implied |= {x for x in (*vars(base), *inspect.get_annotations(base)) if x[:2] != "__"}
    # A library's base class may also find methods by computed names, as a visitor does.
    is_open = usage.has_computed_names or any(package_of(x) not in _PLAIN_BASES for x in others)
    for base in own:
        methods = (name for name, member in vars(base).items() if callable(member))
        implied |= {name for name in methods if is_open or name[:2] == "__"}
    if value is kind:  # The code makes its own instances.
        made = {"__init__", "__post_init__", "_field_defaults", "__dataclass_fields__"}
        return named | (implied - _WITHOUT_BEARING) | made
    is_listed = package_of(value) == "ml_collections" and usage.words & {"items", "values"}
    if usage.words & _REFLECTION or is_listed or (own and usage.has_computed_names):
        implied |= _public(value)
    implied |= {"reset", "step"} if is_root else set()
    found = named | (implied - _WITHOUT_BEARING)
    if isinstance(value, Config):
        options = {
            x: item
            for x, item in vars(value).items()
            if x in attribute(value, "__dataclass_fields__")
        }
        # A root's options are compared as settings, which show a function by its name alone.
        found -= options.keys()
        found |= {key for key, x in options.items() if callable(x) or not is_root}
    return found


def beyond_interface(value: Any, usage: Usage, authors: Authorship) -> set[str]:
    """Those that the code looks up and that no base class of ours has."""
    ours = [dir(base) for base in type(value).__mro__ if not authors.owns(base)]
    return set(usage.attributes).difference(_WITHOUT_BEARING, *ours)


def of(value: Any, name: str, authors: Authorship) -> Iterator[tuple[Any, Any]]:
    """The object's own and that of each of the user's classes, since `super` reaches them all."""
    kind = _kind(value)
    inherited = [(vars(base)[name], base) for base in kind.__mro__ if name in vars(base)]
    is_cached = any(isinstance(x, functools.cached_property) for x, _ in inherited)
    if value is not kind and not is_cached:
        own = attribute(value, name)
        if not any(own is x and hasattr(type(x), "__get__") for x, _ in inherited):
            yield own, value
            inherited = [(x, base) for x, base in inherited if hasattr(type(x), "__get__")]
    for member, base in inherited:
        inner = introspection.unwrapped(member)
        is_added = isinstance(inner, types.FunctionType) and not authors.owns(inner)
        if name == "__dataclass_fields__":
            member = [x.default_factory for x in member.values() if callable(x.default_factory)]
        if authors.owns(base) and not (is_added or inspect.ismemberdescriptor(member)):
            yield member, base


def further_functions(wrapper: Any) -> dict[str, Any]:
    """Those that a library's wrapper has beside the one that it wraps, such as a derivative."""
    found = {name: attribute(wrapper, name) for name in _FURTHER_FUNCTIONS}
    return {name: x for name, x in found.items() if x is not ABSENT and x is not None}


def made_with(value: Any) -> dict[str, Any]:
    """What a library's object was made with, if it is a plain value and no client or generator."""
    if isinstance(value, types.FunctionType):
        is_made = "<locals>" in value.__qualname__
        enclosed = dict(introspection.enclosed_values(value)) | bytecode.defaults(value)
        return {"": value.__qualname__, **enclosed} if is_made else {}
    if isinstance(value, types.BuiltinMethodType):
        return {} if isinstance(value.__self__, types.ModuleType | None) else {"": value.__self__}
    if isinstance(value, operator.itemgetter | operator.attrgetter | operator.methodcaller):
        return {"": repr(value)}
    if isinstance(value, type):
        return {}
    names = [x.name for x in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    found = {
        name: vars(value).get(name, ABSENT) for name in _ARGUMENTS if hasattr(value, "__dict__")
    }
    found |= {name: attribute(value, name) for name in names}
    found = {name: x for name, x in found.items() if x is not ABSENT}
    return found and {"": type(value).__name__, **found}


def _kind(value: Any) -> type:
    return value if isinstance(value, type) else type(value)


def _public(value: Any) -> set[str]:
    fields = getattr(value, "__dict__", {}).get("_fields") or getattr(type(value), "_fields", ())
    names = (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ()))
    return {x for x in (*names, *fields) if x[:1] != "_"}
