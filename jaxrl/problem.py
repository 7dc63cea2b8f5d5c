"""What the runner needs of a problem, whatever its family."""

import inspect
import json
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from jaxrl.config import Config, describe

# Copies of one problem may hold the same object in this attribute, and so share compiled code.
SHARED_IDENTITY = "_shared_identity"


@runtime_checkable
class Problem(Protocol):
    """Something to train on, such as an `Environment`."""

    def describe(self) -> dict[str, Any]:
        """JSON data that identifies the problem, with its `name`."""


def public_data(owner: Any) -> dict[str, Any]:
    """The public attributes of an object or a class that are data, as JSON."""
    data = (bool, int, float, str, tuple, list, dict, Config, np.ndarray, np.generic, jax.Array)
    return {
        name: describe(value)
        for name, value in inspect.getmembers_static(owner)
        if isinstance(value, data) and not name.startswith("_")
    }


class StaticProblem:
    """Makes any problem a static argument of `jit`.

    Compiled code is reused for the same object, as long as its description has not changed.
    """

    def __init__(self, problem: Any) -> None:
        self.problem = problem
        self._identity = (
            id(getattr(problem, SHARED_IDENTITY, problem)),
            json.dumps(problem.describe()),
        )

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticProblem) and self._identity == other._identity
