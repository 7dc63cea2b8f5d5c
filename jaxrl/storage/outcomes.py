"""What runs leave for use, as records that `archive` can store."""

import dataclasses
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrl.core import Policy, Record

_Kept = TypeVar("_Kept", bound=Record)


class Snapshots(Record):
    """The content of a run's file of snapshots."""

    arrays: dict[str, Any]


class Outcome(Record):
    """A run's policy at one moment, and the arrays that evaluating it showed, if any."""

    policy: Policy
    snapshots: dict[str, Any] | None
    learned: dict[str, Any] | None = None
    """The weights of a stopped run, whose place in the batch a copy of another run takes."""


class Outcomes(Record):
    """By run."""

    last: dict[int, Outcome] = dataclasses.field(default_factory=dict)
    best: dict[int, Outcome] = dataclasses.field(default_factory=dict)


def on_host(record: _Kept) -> _Kept:
    """A copy that outlives a training state, and takes none of an accelerator's memory."""
    copy: _Kept = jax.tree.map(lambda x: np.array(x) if isinstance(x, jax.Array) else x, record)
    return copy
