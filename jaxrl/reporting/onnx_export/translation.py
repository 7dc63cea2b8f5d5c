"""Walks a jaxpr: folds what is constant, inlines calls, unrolls loops and applies the rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxrl.reporting.onnx_export import decompositions
from jaxrl.reporting.onnx_export.graph import (
    MAX_NODES,
    Graph,
    Tensor,
    Untranslatable,
    Value,
    held_as,
)
from jaxrl.reporting.onnx_export.rules import RULES

_CALLS = (
    *("checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
    *("eval_jaxpr", "jit", "remat2"),
)
# A tensor of keys is held as their words, so wrapping and unwrapping change only its type.
_IDENTITIES = (
    *("copy", "device_put", "name", "optimization_barrier", "random_unwrap", "random_wrap"),
    *("sharding_constraint", "stop_gradient"),
)


def translate(graph: Graph, function: Callable[..., Any], *arguments: Value) -> list[Value]:
    """Adds a function of one example to the graph; returns the leaves of its result."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
    # A new function object, because JAX would give an old one's earlier trace.
    return _run(graph, jax.make_jaxpr(lambda *xs: function(*xs))(*shapes), arguments)


def _run(graph: Graph, closed: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    known: dict[Any, Value] = dict(zip(jaxpr.constvars, map(_constant, constants), strict=True))
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return np.asarray(atom.val, getattr(atom.aval, "dtype", None))
        return known[atom]

    for equation in jaxpr.eqns:
        results = _results(graph, equation, [read(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _constant(x: Any) -> Any:
    return x if jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key) else np.asarray(x)


def _results(graph: Graph, equation: Any, operands: list[Value]) -> list[Value]:
    primitive, settings = equation.primitive, equation.params
    outputs = [variable.aval for variable in equation.outvars]
    if not any(x.size for x in outputs):  # Such as `jax.debug.print`, which has no output.
        return [np.zeros(x.shape, x.dtype) for x in outputs]
    if primitive.name in _CALLS:
        body = next(settings[x] for x in ("jaxpr", "call_jaxpr", "call") if x in settings)
        return _run(graph, body, operands)
    if not any(isinstance(x, Tensor) for x in operands):
        folded = primitive.bind(*operands, **settings)
        return [_constant(x) for x in (folded if primitive.multiple_results else [folded])]
    results: Sequence[Value | str]
    try:
        results = _translated(graph, equation, operands)
    except Untranslatable as error:
        results = [graph.refusal(str(error), operands)] * len(outputs)
    return [
        Tensor(graph.name_of(x), out.shape, out.dtype) if isinstance(x, Tensor | str) else x
        for x, out in zip(results, outputs, strict=True)
    ]


def _translated(graph: Graph, equation: Any, operands: list[Value]) -> Sequence[Value | str]:
    name, settings = equation.primitive.name, equation.params
    if name in _IDENTITIES:
        return operands
    if name == "cond":
        return _cond(graph, settings["branches"], *operands)
    if name == "scan":
        return _scan(graph, equation, operands)
    if decomposition := decompositions.find(equation.primitive, operands[-1].dtype):
        return translate(graph, functools.partial(decomposition, **settings), *operands)
    if name not in RULES:
        raise Untranslatable(f"the JAX primitive `{name}`")
    out = equation.outvars[0].aval
    for x in (*operands, out):
        held_as(x.dtype)
    if name == "select_n" and not isinstance(which := operands[0], Tensor) and not which.shape:
        return [operands[1 + int(which)]]
    return [RULES[name](graph, out, *operands, **settings)]


def _cond(graph: Graph, branches: Sequence[Any], index: Value, *operands: Value) -> list[Value]:
    """Examples may take different branches, so all are computed, as under `vmap`."""
    if not isinstance(index, Tensor):
        return _run(graph, branches[int(index)], operands)
    results = zip(*(_run(graph, branch, operands) for branch in branches), strict=True)
    return [translate(graph, jax.lax.select_n, index, *cases)[0] for cases in results]


def _scan(graph: Graph, equation: Any, operands: list[Value]) -> list[Value]:
    """Unrolled, since many runtimes have no loops."""
    body, length, reverse = (equation.params[x] for x in ("jaxpr", "length", "reverse"))
    if length > MAX_NODES:
        raise Untranslatable(f"a loop of {length:,} steps")

    def count_whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        """What is not scanned over comes first. JAX's versions say how much in different ways."""
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    def row(x: Value, index: int) -> Value:
        if not isinstance(x, Tensor):
            return _constant(x[index])
        return translate(graph, lambda x: jax.lax.index_in_dim(x, index, keepdims=False), x)[0]

    whole = count_whole(equation.invars, body.in_avals)
    carried = count_whole(equation.outvars, body.out_avals)
    fixed, carry, rows = operands[: whole - carried], operands[whole - carried : whole], {}
    for index in reversed(range(length)) if reverse else range(length):
        results = _run(graph, body, [*fixed, *carry, *(row(x, index) for x in operands[whole:])])
        carry, rows[index] = results[:carried], results[carried:]
    stacks = [
        translate(graph, lambda *xs: jnp.stack(xs), *(rows[i][place] for i in range(length)))[0]
        if length
        else np.zeros(out.aval.shape, out.aval.dtype)
        for place, out in enumerate(equation.outvars[carried:])
    ]
    return [*carry, *stacks]
