"""The operations that need no memory. Each gives a tile that reads its operands when it is read."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxrl.kernels.delta.mosaic import tiling
from jaxrl.kernels.delta.mosaic.tiling import BLOCK, Reader, Span, Tile, Window, plgpu


def _from(eqn: JaxprEqn, recipe: Callable[[Reader, Window], jax.Array], *operands: Tile) -> Tile:
    return Tile(
        _shape(eqn),
        recipe,
        slots=frozenset().union(*(x.slots for x in operands)),
        transposed=any(x.transposed and 1 not in x.shape for x in operands),
    )


def _shape(eqn: Any) -> tuple[int, ...]:
    return tuple(eqn.outvars[0].aval.shape)


def _broadcast(read: Reader, x: Tile, axes: Any, window: Window) -> jax.Array:
    """Reads x, whose axes are these of the window's."""
    own = tuple(window[a] if size > 1 else Span() for a, size in zip(axes, x.shape, strict=True))
    return tiling.spread(read(x, own), own, window)


def _elementwise(eqn: JaxprEqn, *operands: Tile) -> Tile:
    def recipe(read: Reader, window: Window) -> Any:
        values = (_broadcast(read, x, range(len(x.shape)), window) for x in operands)
        return eqn.primitive.bind(*values, **eqn.params)

    result = _from(eqn, recipe, *operands)
    if any(x.in_registers for x in operands):  # Now, so that those registers are free again.
        return tiling.held(result.shape, result.read)
    return result


def _broadcast_in_dim(eqn: JaxprEqn, x: Tile) -> Tile:
    axes = eqn.params["broadcast_dimensions"]
    return _from(eqn, lambda read, window: _broadcast(read, x, axes, window), x)


def _iota(eqn: JaxprEqn) -> Tile:
    def recipe(_: Reader, window: Window) -> jax.Array:
        span, dtype = window[eqn.params["dimension"]], eqn.params["dtype"]
        counts = jnp.asarray(span.start, dtype)
        if span.direction is not None:
            counts += plgpu.layout_cast(jax.lax.iota(dtype, BLOCK), tiling.layout((span,)))
            # Or the compiler would compute each mask once, and keep them all in registers.
            counts = jax.lax.optimization_barrier(counts)
        return tiling.spread(counts, (span,), window)

    return _from(eqn, recipe)


def _transpose(eqn: JaxprEqn, x: Tile) -> Tile:
    shape = _shape(eqn)
    return Tile(shape, lambda read, at: read(x, at[::-1]), x.slots, transposed=not x.transposed)


def _slice(eqn: JaxprEqn, x: Tile) -> Tile:
    return _from(eqn, lambda read, at: read(x, _shifted(at, eqn.params["start_indices"])), x)


def _dynamic_slice(eqn: JaxprEqn, x: Tile, *starts: Tile) -> Tile:
    """A strip of an input."""
    memory, shifts = x.memory, [start.read(()) for start in starts]
    assert memory and not x.slots
    return tiling.stored(_shape(eqn), lambda at: memory(_shifted(at, shifts)))


def _shifted(window: Window, shifts: Any) -> Window:
    return tuple(Span(x.start + by, x.direction) for x, by in zip(window, shifts, strict=True))


def sums(eqn: JaxprEqn, x: Tile) -> Tile:
    """The sums along one axis of a matrix."""
    (axis,) = eqn.params["axes"]

    def recipe(read: Reader, window: Window) -> jax.Array:
        other = window[0]._replace(direction=None if x.shape[1 - axis] == 1 else 1 - axis)
        parts = [
            (other, span) if axis else (span, other) for span in tiling.spans(x.shape[axis], axis)
        ]
        whole = functools.reduce(jnp.add, (read(x, part) for part in parts))
        return whole if x.shape[axis] == 1 else whole.sum(axis if whole.ndim == 2 else 0)

    return _from(eqn, recipe, x)


_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "square", "integer_pow"),
    *("exp", "log", "rsqrt", "convert_element_type", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "shift_left"),
)
FORMULAS: dict[str, Callable[..., Tile]] = dict.fromkeys(_ELEMENTWISE, _elementwise) | {
    "broadcast_in_dim": _broadcast_in_dim,
    "iota": _iota,
    "transpose": _transpose,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
}
