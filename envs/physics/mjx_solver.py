"""MJX's constraint solver, with a loop whose length XLA knows."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax
from mujoco.mjx._src import solver

from jaxrl.core import host_waits, trees

# Some simulation of a large batch uses all of so few, so MJX's own loop would not stop sooner.
_MOST_COUNTED_ITERATIONS = 8
_OWN_SOLVE = solver.solve


def solve(model: Any, data: Any) -> Any:
    """The same solution. On a GPU, a few iterations run with no wait for the host between them."""
    iterations = int(model.opt.iterations)
    if not host_waits.branches_wait():
        return _OWN_SOLVE(model, data)
    if iterations > _MOST_COUNTED_ITERATIONS:
        with jax.named_scope("solver_until_converged"):
            return _OWN_SOLVE(model, data)
    # The loop is inside MJX's function, so this copy of it gets another `jax.lax.while_loop`.
    lax = _with(jax.lax, while_loop=functools.partial(_counted_loop, iterations))
    names = _OWN_SOLVE.__globals__ | {"jax": _with(jax, lax=lax)}
    return types.FunctionType(_OWN_SOLVE.__code__, names)(model, data)


def _counted_loop(
    turns: int, goes_on: Callable[[Any], jax.Array], body: Callable[[Any], Any], start: Any
) -> Any:
    return jax.lax.fori_loop(0, turns, lambda _, x: trees.select(goes_on(x), body(x), x), start)


def _with(module: types.ModuleType, **changes: Any) -> Any:
    return types.SimpleNamespace(**vars(module) | changes)
