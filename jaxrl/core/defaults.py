"""Defaults that depend on other options, as a language model's rate does on its checkpoint.

An option always holds the value that is used. A config also remembers which ones nobody set, so
that `replace` can choose those again.
"""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import Config, ConfigT
from jaxrl.core.record import type_name

_RATE = "learning_rate"
# By identity, which tells a rate that was chosen from an equal one that somebody typed.
_chosen_rates: dict[int, float] = {}


class _Unset(NamedTuple):
    usual: Any
    """Its value where `suitable_defaults` gives none."""
    chosen: Any = ...
    """What that last gave. A stored run's own value stays for as long as this does."""

    @property
    def value(self) -> Any:
        return self.usual if self.chosen is ... else self.chosen


class Adaptive(Config):
    """An algorithm, or a config within one, with such defaults."""

    __slots__ = ("_unset",)  # So that `vars` gives the options and nothing else.

    adaptive_options: ClassVar[tuple[str, ...]] = ()
    """Those that `suitable_defaults` may give. One that a user's class declares counts as set."""
    deciding_options: ClassVar[tuple[str, ...]] = ()
    """Those without which it gives none."""

    def __new__(cls, **options: Any) -> Self:
        self = super().__new__(cls, **options)
        usual = _usual_values(cls)
        unset = {k: _Unset(x) for k, x in usual.items() if k not in options}
        if _RATE in usual and _is_copied(cls, options, _RATE):
            rate = options[_RATE]
            if rate is usual[_RATE] or id(rate) in _chosen_rates:
                unset[_RATE] = _Unset(usual[_RATE], rate)
        _remember(self, unset)
        return self

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, _Unset]]:
        return vars(self), _unset(self)

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, _Unset]]) -> None:
        vars(self).update(state[0])
        _remember(self, state[1])

    def __post_init__(self) -> None:
        if isinstance(self, Algorithm):
            self.__setstate__(_adapted(self, self).__getstate__())
        super().__post_init__()

    def suitable_defaults(self, algorithm: Any) -> dict[str, Any]:
        """The values that suit its other options, and those of the algorithm that it is in."""
        return {}

    def is_unset(self, name: str) -> bool:
        """Whether an option is left to `suitable_defaults`."""
        return name in _unset(self)

    def replace(self, **changes: Any) -> Self:
        """A copy with some options set. Those that nobody has set follow them."""
        return self._rebuilt(changes, {k: x for k, x in _unset(self).items() if k not in changes})

    def with_usual(self, **values: Any) -> Self:
        """Like `replace`, but `suitable_defaults` still take the place of these values."""
        unset = {k: _Unset(x) for k, x in values.items() if self.is_unset(k)}
        return self._rebuilt(values, _unset(self) | unset)

    def _rebuilt(self, changes: Mapping[str, Any], unset: dict[str, _Unset]) -> Self:
        options = {x.name: vars(self)[x.name] for x in dataclasses.fields(self)} | dict(changes)
        made = type(self).__new__(type(self), **options)
        _remember(made, unset)
        type(self).__init__(made, **options)
        return made


def unset_options(config: Config, prefix: str = "") -> Iterator[str]:
    """The dotted names of those that are left to `suitable_defaults`."""
    yield from (prefix + name for name in _unset(config))
    for name, inner in _nested(config).items():
        yield from unset_options(inner, f"{prefix}{name}.")


def is_outdated(algorithm: Algorithm) -> bool:
    """Whether files that its defaults follow have changed since it was made."""
    return _adapted(algorithm, algorithm) is not algorithm


def with_unset(config: ConfigT, names: Container[str]) -> ConfigT:
    """Those options keep their values, until a change of the others calls for another default."""
    copies = list(_copies(made := copy.copy(config)))
    for prefix, one in copies:
        usual = _usual_values(type(one)) if isinstance(one, Adaptive) else {}
        _remember(one, {k: _Unset(x) for k, x in usual.items() if prefix + k in names})
    for _, one in copies:
        _remember(one, _choices(one, made))
    return made


def _is_copied(cls: Any, options: Mapping[str, Any], name: str) -> bool:
    """`dataclasses.replace` gives its caller's options, and then copies all others in order."""
    fields, given = [x.name for x in dataclasses.fields(cls)], list(options)
    return len(given) == len(fields) and {*given[given.index(name) :]}.isdisjoint(
        fields[: fields.index(name)]
    )


def _copies(config: Config, prefix: str = "") -> Iterator[tuple[str, Config]]:
    """It, and the configs within it, each of which is first replaced by a copy."""
    yield prefix, config
    for name, inner in _nested(config).items():
        vars(config)[name] = copy.copy(inner)
        yield from _copies(vars(config)[name], f"{prefix}{name}.")


def _adapted(config: ConfigT, root: Config) -> ConfigT:
    """The same object, if no choice within it has changed."""
    was, now = _unset(config), _choices(config, root)
    changes = {name: x.value for name, x in now.items() if x.chosen != was[name].chosen}
    for name, inner in _nested(config).items():
        if (adapted := _adapted(inner, root)) is not inner:
            changes[name] = adapted
    if changes:
        vars(config := copy.copy(config)).update(changes)
        _remember(config, now)
    return config


def _choices(config: Config, root: Config) -> dict[str, _Unset]:
    if not (isinstance(config, Adaptive) and (unset := _unset(config))):
        return {}
    suitable, unused = config.suitable_defaults(root), config.unused_options()
    chosen = {name: x for name, x in suitable.items() if name not in unused}
    if _RATE in chosen:
        _chosen_rates[id(chosen[_RATE])] = chosen[_RATE]
    return {name: _Unset(x.usual, chosen.get(name, ...)) for name, x in unset.items()}


def _unset(config: Config) -> dict[str, _Unset]:
    """A copy that JAX has rebuilt around other leaves has none."""
    return getattr(config, "_unset", {})


def _remember(config: Config, unset: dict[str, _Unset]) -> None:
    if isinstance(config, Adaptive):
        object.__setattr__(config, "_unset", unset)


def _nested(config: Config) -> dict[str, Config]:
    values = {x.name: vars(config)[x.name] for x in dataclasses.fields(config)}
    return {name: x for name, x in values.items() if isinstance(x, Config)}


def _read_usual_values(cls: Any) -> dict[str, Any]:
    own = (x for x in cls.__mro__ if not type_name(x).startswith("jaxrl."))
    names = set(cls.adaptive_options).difference(*map(inspect.get_annotations, own))
    return {x.name: x.default for x in dataclasses.fields(cls) if x.name in names}


_usual_values: Callable[[type], dict[str, Any]] = functools.cache(_read_usual_values)
