"""What the runner needs of a problem, whatever its family."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

import jax
import numpy as np

from jaxrl.core.behaviour import edits, fingerprints
from jaxrl.core.behaviour.hashing import digest, without_credentials
from jaxrl.core.config import Config, describe, override
from jaxrl.core.errors import ConfigError, unknown_name
from jaxrl.core.family import family_of

_Problem = TypeVar("_Problem")
# Copies of one problem may hold the same object in this attribute, and so share compiled code.
SHARED_IDENTITY = "_shared_identity"
# `envs.make` puts the class and the name of a built-in problem in this attribute.
BUILT_IN = "_built_in"
# The attribute for the arguments of the function that made an environment.
MADE_WITH = "made_with"
# The attribute for the lowest and the highest score. It serves reports, and changes no problem.
SCORE_RANGE = "score_range"
# In a sweep or a flag, it marks an option as the problem's.
TASK_PREFIX = "env."


@runtime_checkable
class Problem(Protocol):
    """Something to train on, such as an `Environment`."""

    def describe(self) -> dict[str, Any]:
        """JSON data that identifies the problem, with its `name`."""


class ExternalMemory(Protocol):
    """A problem's `external_memory`, if its programs call a library that allocates for itself."""

    def needed(self, programs: Iterable[str], device: Any) -> int:
        """The bytes that it takes to run programs with these HLO texts, beyond what XLA reports."""

    def available(self, device: Any) -> int | None:
        """The bytes that it can have, if it cannot use the memory that XLA does."""

    def prepare(self, programs: Iterable[str], device: Any) -> None:
        """Allocates and compiles now what the programs' first calls otherwise would."""


def task_options(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's swept values that are the problem's, without their prefix."""
    own = (name for name in overrides if name.startswith(TASK_PREFIX))
    return {name.removeprefix(TASK_PREFIX): overrides[name] for name in own}


def is_built_in(problem: Problem) -> bool:
    """Whether its name is enough to make it again. A user's own may bear the same name."""
    if isinstance(problem, Config) and "family" in (described := problem.describe()):
        return family_of(described).built_in_tasks().get(described["name"]) is type(problem)
    return getattr(problem, BUILT_IN, None) == (type(problem), problem.describe()["name"])


def with_options(problem: Any, changes: Mapping[str, Any]) -> Any:
    """A problem with some of its options changed, by its own `with_options` or as a dataclass."""
    if hasattr(problem, "with_options"):
        if _settings(problem.with_options()) != _settings(problem):
            raise ConfigError("This task was changed after it was made, which a sweep would lose.")
        return problem.with_options(**changes)
    if isinstance(problem, Config):
        return override(problem, changes)
    if not hasattr(problem, "__dataclass_fields__"):
        raise ConfigError(
            f"{problem.describe()['name']} has no option that a sweep can change, such as "
            f"{next(iter(changes))}. Use a workdir for each value."
        )
    known = [field.name for field in dataclasses.fields(problem) if field.init]
    for name in changes.keys() - set(known):
        raise unknown_name(f"{type(problem).__name__} option", name, known)
    return dataclasses.replace(problem, **changes)


def _settings(problem: Any) -> tuple[Any, ...]:
    found = fingerprints.look_at(problem)
    return (
        problem.describe(),
        found.code,
        found.values,
        [x.describe() for x in found.wrapped.values()],
    )


def public_data(owner: Any) -> dict[str, Any]:
    """The public attributes of an object or a class that are data, as JSON."""
    data = (bool, int, float, str, tuple, list, dict, Config, np.ndarray, np.generic, jax.Array)
    found = {
        name: describe(value)
        for name, value in inspect.getmembers_static(owner)
        if isinstance(value, data) and not name.startswith("_") and name != SCORE_RANGE
    }
    return dict(without_credentials(found))


def as_stored(data: Any) -> Any:
    """JSON data as it reads back from `config.json`, which holds no credentials."""
    return without_credentials(json.loads(json.dumps(data), parse_constant=str))


def variant(problem: _Problem, **attributes: Any) -> _Problem:
    """A copy with other private attributes, which shares no compiled code with the original."""
    other = copy.copy(problem)
    vars(other).update(attributes)
    vars(other).pop(SHARED_IDENTITY, None)
    return other


class StaticProblem:
    """Makes any problem a static argument of `jit`.

    Compiled code is reused for the same object, until its description, the user's code or JAX's
    precision changes.
    """

    def __init__(self, problem: Any) -> None:
        self.problem, found = problem, fingerprints.look_at(problem)
        # Its own, or that of a problem that it wraps.
        memories = (getattr(x, "external_memory", None) for x in (problem, *found.wrapped.values()))
        self.external_memory: ExternalMemory | None = next(filter(None, memories), None)
        self._identity = (
            id(getattr(problem, SHARED_IDENTITY, problem)),
            json.dumps(problem.describe()),
            digest(found.code, found.values, found.foreign),
            edits.count(),
            jax.config.values["jax_default_matmul_precision"],
            jax.config.values["jax_enable_x64"],
        )

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticProblem) and self._identity == other._identity
