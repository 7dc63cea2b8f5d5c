"""Derivatives of MJX that are right at rest, and reversible with any number of iterations."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from mujoco import mjx
from mujoco.mjx._src import solver

from jaxrl import trees
from jaxrl.envs.physics.state import Fields

Simulation = Callable[[Fields], Fields]

# A solver has converged if a Newton step would gain less than this share of its cost's scale.
# In float32 it cannot see gains much below that.
_CONVERGED = 1e-5
_PLAIN_SOLVE = solver.solve


def differentiable(simulate: Simulation, *, reversible: bool) -> Simulation:
    """The same function, with a derivative that keeps little for the backward pass.

    JAX cannot reverse the solver's loop, but it can reverse a product with the whole Jacobian.
    With one iteration there is no loop, and it is cheaper to run the step again in reverse.
    """

    def push_forward(primals: tuple[Fields], tangents: tuple[Any]) -> tuple[Fields, Fields]:
        (inputs,), (moves,) = primals, tangents
        moves = {name: x for name, x in moves.items() if not isinstance(x, SymbolicZero)}
        varied, unravel = ravel_pytree({name: inputs[name] for name in moves})
        move = ravel_pytree(moves)[0]

        def of_varied(varied: jax.Array) -> Fields:
            with _implicit_solver():
                return simulate(inputs | unravel(varied))

        if reversible:
            pushed: tuple[Fields, Fields] = jax.jvp(jax.checkpoint(of_varied), (varied,), (move,))
            return pushed
        jacobians, outputs = jax.jacfwd(lambda x: (of_varied(x),) * 2, has_aux=True)(varied)
        # A diverged step is dropped, and must not turn its zero cotangent into NaN.
        jacobians = trees.select(trees.all_finite(outputs), jacobians, trees.zeros_like(jacobians))
        return outputs, {k: jnp.dot(x, move, precision="highest") for k, x in jacobians.items()}

    wrapped = jax.custom_jvp(simulate)
    wrapped.defjvp(push_forward, symbolic_zeros=True)
    return wrapped


@contextlib.contextmanager
def _implicit_solver() -> Iterator[None]:
    """MJX's integrators offer no other way to reach the solver that they call."""
    solver.solve = _solve_with_implicit_derivative
    try:
        yield
    finally:
        solver.solve = _PLAIN_SOLVE


def _solve_with_implicit_derivative(model: Any, data: Any) -> Any:
    """MJX's own solution. Where it has converged, its derivative is that of the exact one.

    A solver whose warm start is good enough returns it untouched, so at rest its own derivative by
    the controls is zero. The derivative of one more Newton step is the implicit function's.
    """
    stop = jax.lax.stop_gradient
    data = _PLAIN_SOLVE(model, data)
    newton = solver.Context.create(model.tree_replace({"opt.solver": mjx.SolverType.NEWTON}), data)
    scale = abs(newton.cost) + data.qfrc_smooth @ data.qacc_smooth
    converged = newton.grad @ newton.Mgrad <= _CONVERGED * scale
    qacc = data.qacc - jnp.where(converged, newton.Mgrad - stop(newton.Mgrad), 0)
    forces = solver.Context.create(model, data.replace(qacc=qacc), grad=False)

    def retangent(value: jax.Array, twin: jax.Array) -> jax.Array:
        return stop(value) + (twin - stop(twin))

    return data.tree_replace(
        {
            "qacc": qacc,
            "qfrc_constraint": retangent(data.qfrc_constraint, forces.qfrc_constraint),
            "_impl.efc_force": retangent(data._impl.efc_force, forces.efc_force),
        }
    )
