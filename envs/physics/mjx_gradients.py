"""Derivatives of MJX that are right at rest, and reversible with any number of iterations."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from mujoco import mjx
from mujoco.mjx._src import solver

from jaxrl.core import trees
from jaxrl.envs.physics import mjx_solver
from jaxrl.envs.physics.mjx_patches import patched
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

    def simulate_again_in_reverse(inputs: Fields) -> Fields:
        with _solving_with(_solve_for_reverse_mode):
            return simulate(inputs)

    # No custom rule around this one: `vmap` would batch its tangents through the line search's
    # `cond`, which JAX cannot then transpose.
    if reversible:
        return jax.checkpoint(simulate_again_in_reverse)

    def push_forward(primals: tuple[Fields], tangents: tuple[Any]) -> tuple[Fields, Fields]:
        (inputs,), (moves,) = primals, tangents
        moves = {name: x for name, x in moves.items() if not isinstance(x, SymbolicZero)}
        varied, unravel = ravel_pytree({name: inputs[name] for name in moves})
        move = ravel_pytree(moves)[0]

        def of_varied(varied: jax.Array) -> Fields:
            with _solving_with(_solve_for_forward_mode):
                return simulate(inputs | unravel(varied))

        jacobians, outputs = jax.jacfwd(lambda x: (of_varied(x),) * 2, has_aux=True)(varied)
        # A diverged step is dropped, and must not turn its zero cotangent into NaN.
        jacobians = trees.select(trees.all_finite(outputs), jacobians, trees.zeros_like(jacobians))
        return outputs, {k: jnp.dot(x, move, precision="highest") for k, x in jacobians.items()}

    wrapped = jax.custom_jvp(_solving_with(mjx_solver.solve)(simulate))
    wrapped.defjvp(push_forward, symbolic_zeros=True)
    return wrapped


def _solving_with(solve: Callable[[Any, Any], Any]) -> Any:
    return patched({(solver, "solve"): solve})


def _solve_for_forward_mode(model: Any, data: Any) -> Any:
    data = mjx_solver.solve(model, data)
    return data.tree_replace(_corrected(model, data))


def _solve_for_reverse_mode(model: Any, data: Any) -> Any:
    gated = _constant_if_solved(model, data)
    solved = _PLAIN_SOLVE(model, gated)
    data = jax.tree.map(lambda new, given, own: own if new is given else new, solved, gated, data)
    return data.tree_replace(_lazily_corrected(model, data))


@jax.custom_jvp
def _constant_if_solved(model: Any, data: Any) -> Any:
    """From the solution itself, the line search divides by nearly 0, and its gradient is NaN."""
    return data


@functools.partial(_constant_if_solved.defjvp, symbolic_zeros=True)
def _cut_tangents(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    model, data = primals
    starts = data.qacc_smooth, data.qacc_warmstart
    first, second = (_newton_step(model, data.replace(qacc=start))[1] for start in starts)

    def cut(x: Any) -> Any:
        return x if isinstance(x, SymbolicZero) else jnp.where(first | second, 0, x)

    return data, jax.tree.map(cut, tangents[1])


def _newton_step(model: Any, data: Any) -> tuple[jax.Array, jax.Array]:
    """What it would take from `qacc`, and whether that is too little to matter."""
    newton = solver.Context.create(model.tree_replace({"opt.solver": mjx.SolverType.NEWTON}), data)
    scale = abs(newton.cost) + data.qfrc_smooth @ data.qacc_smooth
    return newton.Mgrad, newton.grad @ newton.Mgrad <= _CONVERGED * scale


def _corrected(model: Any, data: Any) -> Fields:
    """MJX's own solution. Where it has converged, its derivative is that of the exact one.

    A solver whose warm start is good enough returns it untouched, so at rest its own derivative by
    the controls is zero. The derivative of one more Newton step is the implicit function's.
    """
    stop = jax.lax.stop_gradient
    step, converged = _newton_step(model, data)
    qacc = data.qacc - jnp.where(converged, step - stop(step), 0)
    forces = solver.Context.create(model, data.replace(qacc=qacc), grad=False)

    def retangent(value: jax.Array, twin: jax.Array) -> jax.Array:
        return stop(value) + (twin - stop(twin))

    return {
        "qacc": qacc,
        "qfrc_constraint": retangent(data.qfrc_constraint, forces.qfrc_constraint),
        "_impl.efc_force": retangent(data._impl.efc_force, forces.efc_force),
    }


@jax.custom_jvp
def _lazily_corrected(model: Any, data: Any) -> Fields:
    """The same, but free until it is differentiated."""
    forces = {"qfrc_constraint": data.qfrc_constraint, "_impl.efc_force": data._impl.efc_force}
    return {"qacc": data.qacc, **forces}


_lazily_corrected.defjvp(functools.partial(jax.jvp, _corrected))
