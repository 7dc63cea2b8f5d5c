"""The shape of a critic along whole episodes, which PAVE's theory ties to smooth actions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxrl.control.actor_critic.regularizers import QFunction
from jaxrl.core import Mean, Metrics


def geometry_metrics(
    q: QFunction, inputs: Any, actions: jax.Array, valid_steps: jax.Array
) -> Metrics:
    """The diagnostics over all steps of [episode, time] inputs and actions."""
    measure = jax.vmap(functools.partial(_geometry_at, q))
    # One episode at a time, because Hessians take far more memory than anything in training.
    gradients, mixed_norms, concave = jax.lax.map(lambda xs: measure(*xs), (inputs, actions))
    valid = jnp.arange(actions.shape[1]) < valid_steps[:, None]
    flipped = jnp.sum(gradients[:, 1:] * gradients[:, :-1], axis=-1) < 0
    return {
        # Training may never need this derivative, so its failure must not fail the run.
        "eval/max_mixed_partial": mixed_norms.max(
            where=valid & jnp.isfinite(mixed_norms), initial=0
        ),
        "eval/concave_share": Mean(total=jnp.sum(concave & valid), weight=valid.sum()),
        "eval/flip_rate": Mean(total=jnp.sum(flipped & valid[:, 1:]), weight=valid[:, 1:].sum()),
    }


def _geometry_at(
    q: QFunction, inputs: Any, action: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """∇_a q, the spectral norm of ∇²_as q, and whether ∇²_aa q is negative definite."""
    state, unravel = ravel_pytree(inputs)

    def gradients(action: jax.Array) -> tuple[Any, jax.Array]:
        both = jax.grad(lambda s, a: q(unravel(s), a), argnums=(0, 1))(state, action)
        return both, both[1]

    (mixed, hessian), action_gradient = jax.jacfwd(gradients, has_aux=True)(action)
    largest = jnp.linalg.eigvalsh(jnp.stack([mixed.T @ mixed, hessian]))[:, -1]
    return action_gradient, jnp.sqrt(jnp.maximum(largest[0], 0)), largest[1] < 0
