"""Digests of what JAX code computes, from its trace.

An output's digest is made of its operation and the digests of its operands. So names, the order of
statements, unused results and the division into functions leave it as it is.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxrl.core.behaviour.hashing import digest, digest_of_array

# A jitted function of this name is a physics engine, whose code is ours and differs by device.
ENGINE = "_run_engine"
# One of this name runs the user's Python in other processes, as a callback would in this one.
_PYTHON = "_run_python"
_CALLS = frozenset(
    ("jit", "pjit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call")
)
# Their settings are handles into this process.
_CALLBACKS = ("pure_callback", "io_callback")
_FOREIGN = (*_CALLBACKS, "ffi_call", "custom_vmap_call")

Traceable = tuple[Callable[..., Mapping[str, Any]], tuple[Any, ...]]
"""A function that returns named results, and abstract arguments for it."""


def trace_digests(
    function: Callable[..., Mapping[str, Any]], *arguments: Any
) -> tuple[dict[str, str], bool]:
    """One for each named result, and whether a callback hides some of the work. Nothing is run."""
    # A new function object, because JAX would give an old one's earlier trace.
    traced, shapes = jax.make_jaxpr(lambda *x: dict(function(*x)), return_shape=True)(*arguments)
    inputs = [digest(name, leaf.shape) for name, leaf in _named(arguments)]
    hasher = _Hasher()
    outputs = jax.tree.unflatten(jax.tree.structure(shapes), hasher.outputs(traced, inputs))
    return {name: digest(_named(x)) for name, x in outputs.items()}, hasher.calls_python


def _named(tree: Any) -> list[tuple[str, Any]]:
    return [(jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(tree)]


class _Hasher:
    def __init__(self) -> None:
        self._bodies: dict[int, str] = {}
        self.calls_python = False

    def outputs(self, closed: Any, inputs: Sequence[str]) -> list[str]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.constvars, map(digest_of_array, constants), strict=False))
        known.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> str:
            if isinstance(atom, core.Literal):
                return digest_of_array(np.asarray(atom.val, getattr(atom.aval, "dtype", None)))
            return known.get(atom, "")

        for equation in jaxpr.eqns:
            results = self._results(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _results(self, equation: Any, operands: list[str]) -> list[str]:
        name, settings = equation.primitive.name, equation.params
        if settings.get("name") == ENGINE:
            operation = digest(ENGINE, operands)
        elif settings.get("name") == _PYTHON:
            operation, self.calls_python = digest(_PYTHON, operands), True
        elif name in _CALLS:
            return self.outputs(settings.get("jaxpr") or settings["call_jaxpr"], operands)
        elif name in _FOREIGN:
            operation = digest(name, operands)
            self.calls_python |= name in _CALLBACKS
        else:
            described = sorted((key, self._setting(x)) for key, x in settings.items())
            operation = digest(name, described, operands)
        return [f"{operation}{index}" for index in range(len(equation.outvars))]

    def _setting(self, value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            if id(value) not in self._bodies:
                count = len(getattr(value, "jaxpr", value).invars)
                self._bodies[id(value)] = digest(self.outputs(value, list(map(str, range(count)))))
            return self._bodies[id(value)]
        if isinstance(value, tuple | list):
            return [self._setting(item) for item in value]
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return digest_of_array(value)
        if value is None or isinstance(value, int | float | str | enum.Enum | np.dtype):
            return str(value)
        return type(value).__name__
