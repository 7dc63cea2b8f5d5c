"""Gymnasium's spaces as the arrays that jaxrl's networks take and give."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from jaxrl.core.errors import ConfigError

MAX_ONE_HOT_SIZE, MAX_JOINT_ACTIONS = 65_536, 4096
# Environments write the largest float32 where they mean infinity.
_LARGEST_BOUND = 1e30
_CATEGORICAL = (spaces.Discrete, spaces.MultiDiscrete)

Path = tuple[str | int, ...]


def map_parts(function: Callable[[Path, Any], Any], space: Any, path: Path = ()) -> Any:
    """Visits what Dict and Tuple spaces hold in JAX's order, and gives dicts and tuples."""
    if isinstance(space, spaces.Dict):
        if not all(isinstance(key, str) for key in space.spaces):
            raise ConfigError(f"The keys of {_named(path)} must be strings.")
        return {key: map_parts(function, space[key], (*path, key)) for key in sorted(space.spaces)}
    if isinstance(space, spaces.Tuple):
        return tuple(map_parts(function, x, (*path, i)) for i, x in enumerate(space.spaces))
    return function(path, space)


def layout_of(path: Path, space: Any) -> tuple[tuple[int, ...], type]:
    """The shape and the dtype of one part of an observation."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return space.shape, np.uint8 if space.dtype == np.uint8 else np.float32
    if not isinstance(space, _CATEGORICAL):
        raise ConfigError(
            f"The space of {_named(path)} is a {type(space).__name__}, which has no fixed "
            "array. Remove or convert it with Gymnasium's FilterObservation or "
            "TransformObservation."
        )
    if (size := spaces.flatdim(space)) > MAX_ONE_HOT_SIZE:
        raise ConfigError(
            f"One-hot, {_named(path)} would have {size:,} entries, and the limit is "
            f"{MAX_ONE_HOT_SIZE:,}. Convert it to a Box with Gymnasium's TransformObservation."
        )
    return (size,), np.float32


def encode(path: Path, space: Any, observation: Any) -> np.ndarray:
    """One part of an observation, in its layout."""
    for key in path:
        observation = observation[key]
    part = np.asarray(observation)
    if part.shape != space.shape:
        raise ValueError(f"{_named(path)} has the shape {part.shape}, and its space {space.shape}")
    if not isinstance(space, _CATEGORICAL):
        return part.astype(layout_of(path, space)[1])
    if part.astype(space.dtype) not in space:
        raise ValueError(f"{_named(path)} is {part}, which is outside {space}")
    return np.asarray(spaces.flatten(space, part.astype(space.dtype)), np.float32)


def action_bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Those of a Box, flattened."""
    if not np.issubdtype(space.dtype, np.floating):
        raise ConfigError(f"The actions are a Box of {space.dtype}. Declare a MultiDiscrete space.")
    if not np.abs([space.low, space.high]).astype(float).max(initial=0) < _LARGEST_BOUND:
        raise ConfigError(
            f"The actions have no finite bounds: {space}. Policies scale their actions by the "
            "bounds, so declare some, as with Gymnasium's TransformAction."
        )
    return space.low.ravel(), space.high.ravel()


def count_actions(space: Any) -> int:
    """Those of any other space. One of several choices has an action for each combination."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if not isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        raise ConfigError(
            f"The actions are a {type(space).__name__} space. Convert them to a Box or a Discrete "
            "space with Gymnasium's TransformAction."
        )
    if (count := math.prod(_choices(space))) > MAX_JOINT_ACTIONS:
        raise ConfigError(
            f"The actions {space} have {count:,} combinations, and the limit is "
            f"{MAX_JOINT_ACTIONS:,}. Offer fewer with Gymnasium's TransformAction."
        )
    return count


def decode(space: Any, action: bytes) -> Any:
    """What `step` takes for jaxrl's float32 vector or int32 index."""
    if isinstance(space, spaces.Box):
        values = np.frombuffer(action, np.float32).reshape(space.shape).astype(space.dtype)
        return np.asarray(values.clip(space.low, space.high))  # Rounding can pass a bound.
    index = int(np.frombuffer(action, np.int32)[0])
    if isinstance(space, spaces.Discrete):
        return index + int(space.start)
    choices = np.reshape(np.unravel_index(index, _choices(space)), space.shape)
    return (choices + getattr(space, "start", 0)).astype(space.dtype)


def _choices(space: Any) -> list[int]:
    sizes = np.full(space.shape, 2) if isinstance(space, spaces.MultiBinary) else space.nvec
    return [int(size) for size in sizes.flat]


def _named(path: Path) -> str:
    return "the observation" + "".join(f"[{key!r}]" for key in path)
