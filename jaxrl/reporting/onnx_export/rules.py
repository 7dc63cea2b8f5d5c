"""The primitives that become ONNX operators.

A rule takes the graph, the shape and dtype of the result, the operands and the primitive's
parameters. At least one operand is a tensor, whose axis i is axis i + 1 in the graph.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.reporting.onnx_export.graph import Graph, Tensor, Untranslatable, Value

Rule = Callable[..., Value | str]
_HALF_WORD = 2**16


def _aligned(graph: Graph, out: Any, operands: Sequence[Value]) -> list[Value]:
    """ONNX broadcasts from the right, where a scalar's batch axis would meet another axis."""
    ones = (1,) * out.ndim
    return [
        graph.reshape(x, ones) if isinstance(x, Tensor) and not x.shape else x for x in operands
    ]


def _wrapped(graph: Graph, name: str, dtype: Any) -> str:
    """Makes an int64 overflow as the narrower type that it stands for would."""
    if dtype.kind not in "iu" or dtype.itemsize == 8:
        return name
    count, lowest = 2 ** (8 * dtype.itemsize), int(np.iinfo(dtype).min)
    if not lowest:
        return graph.node("Mod", name, count)
    return graph.node("Add", graph.node("Mod", graph.node("Sub", name, lowest), count), lowest)


def _overflowed(graph: Graph, name: str, dtype: Any) -> str:
    return name if dtype == np.int32 else _wrapped(graph, name, dtype)


def _elementwise(operator: str, overflows: bool = False, **attributes: Any) -> Rule:
    def rule(graph: Graph, out: Any, *operands: Value, **_: Any) -> str:
        if out.dtype != bool:  # An exponent may be an integer.
            operands = tuple(graph.cast(x, out.dtype) for x in operands)
        name = graph.node(operator, *_aligned(graph, out, operands), **attributes)
        return _overflowed(graph, name, out.dtype) if overflows else name

    return rule


def _max(graph: Graph, out: Any, x: Value, y: Value) -> Value | str:
    if out.dtype.kind == "f" and not isinstance(y, Tensor) and not y.shape and y == 0:
        return graph.node("Relu", x)
    return _elementwise("Max")(graph, out, x, y)


def _long_product(graph: Graph, out: Any, x: Value, y: Value) -> tuple[str, str]:
    """The low and the high word of a product of uint32s, by parts that fit an int64."""
    node, (x, y) = graph.node, _aligned(graph, out, (x, y))
    if isinstance(x, Tensor):
        x, y = y, x
    halves: Any
    if isinstance(x, Tensor):
        halves = node("Div", x, _HALF_WORD), node("Mod", x, _HALF_WORD)
    else:
        halves = np.divmod(x, _HALF_WORD)
    upper, lower = (node("Mul", half, y) for half in halves)
    upper = node("Add", upper, node("Div", lower, _HALF_WORD))
    middle = node("Mul", node("Mod", upper, _HALF_WORD), _HALF_WORD)
    return node("Add", middle, node("Mod", lower, _HALF_WORD)), node("Div", upper, _HALF_WORD)


def _mul(graph: Graph, out: Any, x: Value, y: Value, **_: Any) -> Value | str:
    if out.dtype == np.uint32:
        return _long_product(graph, out, x, y)[0]
    return _elementwise("Mul", overflows=True)(graph, out, x, y)


def _mulhi(graph: Graph, out: Any, x: Value, y: Value) -> str:
    if out.dtype != np.uint32:
        raise Untranslatable(f"`mulhi` of {out.dtype}")
    return _long_product(graph, out, x, y)[1]


def _round(graph: Graph, out: Any, x: Value, *, rounding_method: Any) -> str:
    if rounding_method != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise Untranslatable("`round` with ties away from zero")
    return graph.node("Round", x)


def _convert(graph: Graph, out: Any, x: Tensor, **_: Any) -> Value:
    if out.dtype.kind not in "iu" or np.can_cast(x.dtype, out.dtype):
        return graph.cast(x, out.dtype)
    if x.dtype.kind == "f":  # JAX saturates, where ONNX leaves the result undefined.
        limits = np.iinfo(out.dtype)
        highest = np.nextafter(np.float32(limits.max + 1), np.float32(0))
        name = graph.node("Clip", x, np.float32(limits.min), highest)
        return graph.cast(Tensor(name, x.shape, x.dtype), out.dtype)
    name = _wrapped(graph, graph.name_of(graph.cast(x, np.int64)), out.dtype)
    return graph.cast(Tensor(name, x.shape, np.int64), out.dtype)


def _select(graph: Graph, out: Any, which: Value, *cases: Value) -> str:
    which, first, *others = _aligned(graph, out, (which, *cases))
    name = graph.name_of(first)
    for index, case in enumerate(others, 1):
        is_case: Any = which
        if which.dtype != bool:
            is_case = graph.node("Equal", which, np.array(index, which.dtype))
        name = graph.node("Where", is_case, case, name)
    return name


def _reshape(graph: Graph, out: Any, x: Value, *, dimensions: Any, **_: Any) -> Value:
    return graph.reshape(graph.transpose(x, dimensions) if dimensions else x, out.shape)


def _broadcast(graph: Graph, out: Any, x: Value, *, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    x = graph.transpose(x, np.argsort(broadcast_dimensions).tolist())
    x = graph.reshape(x, [sizes.get(axis, 1) for axis in range(out.ndim)])
    return x if x.shape == out.shape else graph.node("Expand", x, [1, *out.shape])


def _slice(
    graph: Graph, out: Any, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any
) -> Value | str:
    if x.shape == out.shape:
        return x
    axes, steps = range(1, out.ndim + 1), strides or [1] * out.ndim
    return graph.node("Slice", x, start_indices, limit_indices, axes, steps)


def _concatenate(graph: Graph, out: Any, *parts: Value, dimension: int) -> str:
    like = next(x for x in parts if isinstance(x, Tensor))
    names = [graph.batched(x, like) for x in parts if x.shape[dimension]]
    return graph.node("Concat", *names, axis=dimension + 1) if len(names) > 1 else names[0]


def _take(graph: Graph, out: Any, vector: Value, indices: Value) -> Value | str:
    if not isinstance(vector, Tensor):
        return graph.node("Gather", vector, indices, axis=0)
    if not isinstance(indices, Tensor):
        return graph.node("Gather", vector, indices, axis=1)
    indices = graph.reshape(indices, [out.size])
    name = graph.node("GatherElements", vector, indices, axis=1)
    return graph.reshape(Tensor(name, indices.shape, out.dtype), out.shape)


def _reduce(operator: str, graph: Graph, out: Any, x: Value, *, axes: Any, **_: Any) -> Value | str:
    if not (axes := tuple(int(axis) + 1 for axis in axes)):
        return x
    if operator == "ReduceSum":
        return _overflowed(graph, graph.node(operator, x, axes, keepdims=0), out.dtype)
    if operator == "ReduceProd" and out.dtype.kind != "f":
        raise Untranslatable("`reduce_prod` of integers")
    return graph.node(operator, x, axes=axes, keepdims=0)


def _arg(operator: str, graph: Graph, out: Any, x: Value, *, axes: Any, **_: Any) -> Value:
    name = graph.node(operator, x, axis=int(axes[0]) + 1, keepdims=0)
    return graph.cast(Tensor(name, out.shape, np.int64), out.dtype)


def _cumsum(graph: Graph, out: Any, x: Value, *, axis: int, reverse: bool) -> str:
    return _overflowed(graph, graph.node("CumSum", x, axis + 1, reverse=int(reverse)), out.dtype)


def _dot(graph: Graph, out: Any, x: Value, y: Value, *, dimension_numbers: Any, **_: Any) -> Value:
    def as_rows(z: Value, summed: Any, shared: Any) -> Value:
        """With the axes [shared, own, summed], of which the first only if there is one."""
        own = [axis for axis in range(len(z.shape)) if axis not in (*summed, *shared)]
        groups = [shared, own, summed] if shared else [own, summed]
        sizes = [math.prod(z.shape[axis] for axis in group) for group in groups]
        z = graph.transpose(graph.cast(z, out.dtype), [*shared, *own, *summed])
        return graph.reshape(z, sizes)

    x, y = map(as_rows, (x, y), *dimension_numbers)
    if not isinstance(x, Tensor) and y.shape[-2] == 1:
        x, y = y, x
    y = graph.transpose(y, (1, 0) if len(y.shape) == 2 else (0, 2, 1))
    if not isinstance(y, Tensor) and x.shape[:-1] == (1,):  # A dense layer, as runtimes know it.
        x = graph.reshape(x, x.shape[1:])
    name = _overflowed(graph, graph.node("MatMul", x, y), out.dtype)
    return graph.reshape(Tensor(name, (*x.shape[:-1], y.shape[-1]), out.dtype), out.shape)


def _convolution(graph: Graph, out: Any, x: Value, kernel: Value, **settings: Any) -> Value:
    pads = tuple(int(side[end]) for end in (0, 1) for side in settings["padding"])
    is_plain = {*settings["lhs_dilation"], settings["batch_group_count"]} == {1} and min(pads) >= 0
    if isinstance(kernel, Tensor) or out.dtype.kind != "f" or not is_plain:
        raise Untranslatable(
            "a convolution that is transposed, crops, or has integers or a varying kernel"
        )
    x_order, kernel_order, out_order = settings["dimension_numbers"]
    x = graph.transpose(x, x_order)
    name = graph.node(
        "Conv",
        graph.node("Reshape", x, [-1, *x.shape[1:]]),
        graph.transpose(kernel, kernel_order),
        strides=tuple(settings["window_strides"]),
        dilations=tuple(settings["rhs_dilation"]),
        pads=pads,
        group=settings["feature_group_count"],
    )
    shape = tuple(out.shape[axis] for axis in out_order)
    result = Tensor(graph.node("Reshape", name, [-1, *shape]), shape, out.dtype)
    return graph.transpose(result, np.argsort(out_order).tolist())


_SAME_NAME = "abs acos acosh and asin asinh atan atanh ceil cos cosh div erf exp floor log min not"
_SAME_NAME += " or pow sign sin sinh sqrt tan tanh xor"

RULES: dict[str, Rule] = {
    **{name: _elementwise(name.capitalize()) for name in _SAME_NAME.split()},
    **{name: _elementwise(name.capitalize(), overflows=True) for name in ("add", "neg", "sub")},
    "add_any": _elementwise("Add", overflows=True),
    "eq": _elementwise("Equal"),
    "ge": _elementwise("GreaterOrEqual"),
    "gt": _elementwise("Greater"),
    "le": _elementwise("LessOrEqual"),
    "lt": _elementwise("Less"),
    "logistic": _elementwise("Sigmoid"),
    "rem": _elementwise("Mod", fmod=1),
    "max": _max,
    "mul": _mul,
    "mulhi": _mulhi,
    "round": _round,
    "convert_element_type": _convert,
    "select_n": _select,
    "reshape": _reshape,
    "squeeze": lambda graph, out, x, **_: graph.reshape(x, out.shape),
    "transpose": lambda graph, out, x, permutation: graph.transpose(x, permutation),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "concatenate": _concatenate,
    "take": _take,
    **{
        f"reduce_{name}": functools.partial(_reduce, f"Reduce{name.capitalize()}")
        for name in ("max", "min", "prod", "sum")
    },
    "argmax": functools.partial(_arg, "ArgMax"),
    "argmin": functools.partial(_arg, "ArgMin"),
    "cumsum": _cumsum,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
}
