"""Primitives that move entries about, as `take` from a flattened array.

Each runs itself on the positions of its operand's entries. That part is constant, and is folded.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jaxrl.reporting.onnx_export.graph import Untranslatable

_take = Primitive("take")
_take.def_impl(lambda vector, indices: np.asarray(vector)[np.asarray(indices)])
_take.def_abstract_eval(lambda vector, indices: jax.core.ShapedArray(indices.shape, vector.dtype))


def take(x: Any, positions: Any) -> jax.Array:
    """The entries of the flattened `x`. All positions must exist."""
    taken: jax.Array = _take.bind(jnp.ravel(x), jnp.asarray(positions, jnp.int32))
    return taken


def _positions(x: Any) -> np.ndarray:
    return np.arange(x.size, dtype=np.int32).reshape(x.shape)


def _stride(x: Any, axis: int) -> int:
    return math.prod(x.shape[axis + 1 :])


def _clamped(start: jax.Array, x: Any, sizes: Any, axis: int) -> jax.Array:
    """XLA moves a window that would stick out back inside."""
    return start.astype(jnp.int32).clip(0, x.shape[axis] - sizes[axis])


def _pad(x: jax.Array, value: jax.Array, *, padding_config: Any) -> jax.Array:
    positions = lax.pad(_positions(x), np.int32(x.size), padding_config)
    return take(jnp.append(x, value), positions)


def _dynamic_slice(x: jax.Array, *starts: jax.Array, slice_sizes: Any) -> jax.Array:
    corner = _positions(x)[tuple(map(slice, slice_sizes))]
    shifts = [
        _clamped(start, x, slice_sizes, axis) * _stride(x, axis)
        for axis, start in enumerate(starts)
        if slice_sizes[axis] < x.shape[axis]
    ]
    return take(x, sum(shifts) + corner) if shifts else x


def _dynamic_update_slice(x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    is_inside: Any = np.ones(x.shape, bool)
    sources: Any = np.zeros(x.shape, np.int32)
    for axis, coordinates in enumerate(np.indices(x.shape, np.int32, sparse=True)):
        within = coordinates - _clamped(starts[axis], x, update.shape, axis)
        is_inside = is_inside & (within >= 0) & (within < update.shape[axis])
        sources = sources + within * _stride(update, axis)
    return jnp.where(is_inside, take(update, jnp.where(is_inside, sources, 0)), x)


def _gather(
    x: jax.Array,
    indices: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> jax.Array:
    axes, windows = dimension_numbers.start_index_map, dimension_numbers.offset_dims
    zeros = np.zeros(indices.shape, np.int32)
    corners = lax.gather(_positions(x), zeros, dimension_numbers, slice_sizes, mode="clip")
    last = np.array([x.shape[axis] - slice_sizes[axis] for axis in axes], np.int32)
    strides = np.array([_stride(x, axis) for axis in axes], np.int32)
    starts = (indices := indices.astype(jnp.int32)).clip(0, last)
    result = take(x, corners + lax.expand_dims((starts * strides).sum(-1), windows))
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return result
    exists = lax.expand_dims((starts == indices).all(-1), windows)
    return jnp.where(exists, result, np.array(fill_value, x.dtype))


def _hits(x: Any, indices: Any, updates: Any, *, dimension_numbers: Any, mode: Any) -> jax.Array:
    """Whether each entry of `x` gets each update, with the axes [*x.shape, update]."""
    numbers = lax.GatherDimensionNumbers(*dimension_numbers)
    flat = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = (updates.shape[axis] for axis in numbers.offset_dims)
    sizes = [1 if axis in flat else next(windows) for axis in range(x.ndim)]
    mode = "clip" if mode == lax.GatherScatterMode.CLIP else "fill"
    targets = lax.gather(_positions(x), indices, numbers, sizes, mode=mode, fill_value=-1)
    return targets.ravel() == _positions(x)[..., None]


def _scatter(is_added: bool, x: Any, indices: Any, updates: Any, **settings: Any) -> jax.Array:
    if not is_added and settings["update_jaxpr"] is not None:
        raise Untranslatable("`scatter` with a function")
    numbers, mode = settings["dimension_numbers"], settings["mode"]
    hits = _hits(x, indices, updates, dimension_numbers=numbers, mode=mode)
    if is_added:
        return jnp.asarray(x + jnp.where(hits, updates.ravel(), 0).sum(-1, x.dtype))
    last = jnp.where(hits, _positions(updates).ravel(), -1).max(-1)
    return jnp.where(last < 0, x, take(updates, jnp.maximum(last, 0)))


def _pool(combine: Callable[..., Any], neutral: float, x: jax.Array, **settings: Any) -> Any:
    if x.dtype.kind != "f":
        raise Untranslatable("pooling of integers")
    edges = zip(settings["padding"], settings["base_dilation"], strict=True)
    if np.any(padding := [(*ends, dilation - 1) for ends, dilation in edges]):
        x = lax.pad(x, np.array(neutral, x.dtype), padding)
    windows = zip(settings["window_dimensions"], settings["window_dilation"], strict=True)
    offsets = [range(0, size * dilation, dilation) for size, dilation in windows]
    spans = np.subtract(x.shape, [axis[-1] for axis in offsets])
    taps = (
        lax.slice(x, start, (spans + start).tolist(), settings["window_strides"])
        for start in itertools.product(*offsets)
    )
    return functools.reduce(combine, taps)


def _split(x: jax.Array, *, sizes: Any, axis: int) -> list[jax.Array]:
    ends = itertools.pairwise([0, *itertools.accumulate(map(int, sizes))])
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in ends]


INDEXING: dict[str, Callable[..., Any]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "pad": _pad,
    "reduce_window_max": functools.partial(_pool, lax.max, -np.inf),
    "reduce_window_min": functools.partial(_pool, lax.min, np.inf),
    "reduce_window_sum": functools.partial(_pool, lax.add, 0),
    "rev": lambda x, dimensions: take(x, np.flip(_positions(x), dimensions)),
    "scatter": functools.partial(_scatter, False),
    "scatter-add": functools.partial(_scatter, True),
    "split": _split,
    "stack": lambda *xs, axis: lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis),
    "tile": lambda x, reps: take(x, np.tile(_positions(x), reps)),
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
}
