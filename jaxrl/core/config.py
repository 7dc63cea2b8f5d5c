"""Hyperparameters: validated when set, and swept by `vmap` where they are floats."""

import abc
import dataclasses
import functools
import math
import numbers
import types
import typing
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import ConfigError, unknown_name
from jaxrl.core.record import EARLIER, Record, type_name

_LARGEST = {float: float(np.finfo(np.float32).max), int: int(np.iinfo(np.int32).max)}
_LARGEST_LISTED_ARRAY = 16


def option(
    default: Any,
    doc: str,
    *,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    above: float = -math.inf,
    earlier: Any = ...,
) -> Any:
    """Declares a field of a `Config`. The bounds apply to a number, or to each one in a tuple.

    What was stored before the option existed is taken to have its default. If the default behaves
    differently from the code of that time, give the value that does not as `earlier`.
    """
    limits = {"minimum": minimum, "maximum": maximum, "above": above}
    metadata = {"doc": doc, "limits": limits} | ({} if earlier is ... else {EARLIER: earlier})
    return dataclasses.field(default=default, metadata=metadata)


class Planned:
    """Marks the value of an option that was chosen for one budget, and follows a run's own.

    It is otherwise an ordinary number or tuple, so the mark survives any copy of its config.
    """

    budget: float
    unit: Literal["steps", "iterations"]
    grows: bool


class _PlannedFloat(float, Planned): ...


class _PlannedInt(int, Planned): ...


class _PlannedTuple(tuple[Any, ...], Planned): ...


_PLANNED: dict[type, Any] = {float: _PlannedFloat, int: _PlannedInt, tuple: _PlannedTuple}


def planned(
    value: Any, *, steps: float | None = None, iterations: float = 0, grows: bool = True
) -> Any:
    """A default or a preset's value that fits a budget of so many steps or iterations."""
    unit = "steps" if steps else "iterations"
    return _marked(value, {"budget": steps or iterations, "unit": unit, "grows": grows})


def plain(value: Any) -> Any:
    """A value without any such mark."""
    return type(value).__mro__[1](value) if isinstance(value, Planned) else value


def _marked(value: Any, plan: Mapping[str, Any]) -> Any:
    vars(marked := _PLANNED[type(value)](value)).update(plan)
    return marked


class Described(abc.ABC):
    """The value of an option that is no data, and says itself how files should record it."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Text that differs whenever its settings do."""


class Config(Record):
    """A record of options. `float` fields are leaves, nested configs are subtrees.

    Every other field is static: changing it compiles a new program.
    """

    wraps: ClassVar[str | None] = None
    """A nested config whose options may be named without its prefix, when set or swept."""

    def __new__(cls, **options: Any) -> Self:
        known = _annotations(cls)
        for name in options.keys() - known.keys():
            raise unknown_name(f"{cls.__name__} option", name, known)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            annotation = _annotations(type(self))[field.name]
            limits = field.metadata.get("limits", {})
            given = getattr(self, field.name)
            value = checked(field.name, plain(given), annotation, **limits)
            value = _marked(value, vars(given)) if isinstance(given, Planned) else value
            object.__setattr__(self, field.name, value)
        self.validate()

    def validate(self) -> None:
        """Override to raise `ConfigError` for options that contradict each other."""

    def unused_options(self) -> list[str]:
        """Those that another option has replaced. They follow no budget, and files record None."""
        return []

    @classmethod
    def _is_static(cls, field: dataclasses.Field[Any]) -> bool:
        annotation = _annotations(cls)[field.name]
        return annotation is not float and not _is_config_slot(annotation)


ConfigT = TypeVar("ConfigT", bound=Config)


def plans_of(config: Config) -> dict[str, Any]:
    """Its options that follow the budget."""
    unused = config.unused_options()
    return {k: x for k, x in vars(config).items() if isinstance(x, Planned) and k not in unused}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Option:
    """One settable value of a config, under its dotted name."""

    name: str
    value: Any
    annotation: Any
    doc: str


def list_options(config: Config, prefix: str = "") -> Iterator[Option]:
    """Every option of a config, those of nested configs included."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if isinstance(value, Config):
            yield from list_options(value, f"{prefix}{field.name}.")
        else:
            annotation = _annotations(type(config))[field.name]
            doc = field.metadata.get("doc", "")
            yield Option(name=prefix + field.name, value=value, annotation=annotation, doc=doc)


def find_option(config: Config, name: str) -> Option:
    """The option with this dotted name."""
    options = {found.name: found for found in list_options(config)}
    if name not in options and f"{config.wraps}.{name}" in options:
        return options[f"{config.wraps}.{name}"]
    if name not in options:
        raise unknown_name(f"{type(config).__name__} option", name, options)
    return options[name]


def override(config: ConfigT, changes: Mapping[str, Any]) -> ConfigT:
    """A copy with options changed, all at once. Dotted names reach into nested configs."""
    direct: dict[str, Any] = {}
    nested: dict[str, dict[str, Any]] = {}
    for name, value in changes.items():
        if name in vars(config):
            direct[name] = value
        else:
            slot, _, rest = find_option(config, name).name.partition(".")
            if rest in nested.setdefault(slot, {}):
                raise ConfigError(f"{rest} and {slot}.{rest} are the same option. Give it once.")
            nested[slot][rest] = value
    for slot, inner in nested.items():
        direct[slot] = override(direct.get(slot, getattr(config, slot)), inner)
    return config.replace(**direct)


def describe(value: Any) -> Any:
    """A config or a setting as plain JSON data. A large array becomes its checksum."""
    if isinstance(value, Config):
        options = {name: describe(getattr(value, name)) for name in _annotations(type(value))}
        return {"type": type_name(type(value)), **options} | dict.fromkeys(value.unused_options())
    if isinstance(value, Described):
        return value.describe()
    if isinstance(value, tuple | list):
        return [describe(item) for item in value]
    if isinstance(value, dict):
        return {str(name): describe(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(jnp.asarray(value)) if is_key else value)
        if array.size <= _LARGEST_LISTED_ARRAY:
            return describe(array.tolist())
        return f"{array.dtype}{list(array.shape)} {zlib.crc32(array.tobytes()):08x}"
    if value is None or isinstance(value, bool | int | float | str):
        return plain(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def checked(name: str, value: Any, annotation: Any, **limits: float) -> Any:
    """`value` as the annotated type, or a `ConfigError` that says what would do."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union) and arguments[1:] == (type(None),):
        return None if value is None else checked(name, value, arguments[0], **limits)
    if annotation in (int, float):
        is_traced = annotation is float and isinstance(value, jax.core.Tracer)
        return value if is_traced else _checked_number(name, value, annotation, **limits)
    if origin is tuple:
        value = value.tolist() if isinstance(value, np.ndarray | jax.Array) else value
        if not isinstance(value, list | tuple):
            raise ConfigError(f"{name}={value!r} must be a sequence, such as ({value!r},).")
        return tuple(checked(name, item, arguments[0], **limits) for item in value)
    if origin is Literal and value not in arguments:
        raise unknown_name(name, value, arguments)
    is_class = annotation in (bool, str) or _is_config_slot(annotation)
    if is_class and not isinstance(value, annotation):
        expected = getattr(annotation, "__name__", annotation)
        raise ConfigError(f"{name}={value!r} must be a {expected}.")
    return value


def _checked_number(
    name: str,
    value: Any,
    kind: type,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    above: float = -math.inf,
) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.shape == ():
        value = value.item()
    wanted = "a whole number" if kind is int else "a finite number"
    bounds = {"at least": minimum, "above": above, "at most": maximum}
    wanted += " and".join(
        f" {words} {bound:.15g}" for words, bound in bounds.items() if math.isfinite(bound)
    )
    if name == "learning_rate" and callable(value):
        raise ConfigError(f"{name} must be {wanted}. Give a schedule as learning_rate_schedule.")
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"{name}={value!r} must be {wanted}.")
    number: Any = value
    if not (above < number < math.inf and minimum <= number <= maximum) or (
        kind is int and number != int(number)
    ):
        raise ConfigError(f"{name}={value!r} must be {wanted}.")
    if maximum == math.inf and abs(number) > _LARGEST[kind]:
        raise ConfigError(f"{name}={value!r} is too large: the limit is {_LARGEST[kind]:.10g}.")
    return kind(number)


def _read_annotations(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


_annotations: Callable[[type], dict[str, Any]] = functools.cache(_read_annotations)


def _is_config_slot(annotation: Any) -> bool:
    is_union = isinstance(annotation, types.UnionType)
    members = typing.get_args(annotation) if is_union else (annotation,)
    return any(isinstance(member, type) and issubclass(member, Config) for member in members)
