"""PAVE (Lee et al., 2026): smooth actions from a critic whose action gradient is smooth."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxrl.control.actor_critic.regularizers import CriticRegularizer, QFunction
from jaxrl.core import ConfigError, option, trees
from jaxrl.rl.experience import Minibatch
from jaxrl.rl.updates import Loss


def pave_losses(
    q: QFunction,
    *,
    state: Any,
    action: jax.Array,
    next_state: Any,
    perturbed_state: Any,
    probe: jax.Array,
    margin: Any,
) -> dict[str, jax.Array]:
    """PAVE's terms for one transition and one critic. With g = ∇_a q, for m action dimensions:

        mixed_partial = ‖g(perturbed_state, action) - g(state, action)‖² / m
        consistency   = ‖g(next_state, action) - g(state, action)‖² / m
        curvature     = max(0, probeᵀ ∇²_aa q(state, action) probe + margin)

    `probe` has entries ±1. States may be pytrees. No gradient is stopped.
    """
    field = jax.grad(q, argnums=1)
    here, change_along_probe = jax.jvp(functools.partial(field, state), (action,), (probe,))
    return {
        "mixed_partial": jnp.square(field(perturbed_state, action) - here).mean(),
        "consistency": jnp.square(field(next_state, action) - here).mean(),
        "curvature": jax.nn.relu(jnp.sum(probe * change_along_probe) + margin),
    }


class PAVE(CriticRegularizer):
    """Goes in the `critic_regularizer` of SAC or TD3, whose critic must have curvature."""

    name: ClassVar[str] = "pave"

    mixed_partial_weight: float = option(0.1, "λ₁, on change under state noise.", minimum=0)
    consistency_weight: float = option(0.1, "λ₂, on change from a state to the next.", minimum=0)
    curvature_weight: float = option(0.01, "λ₃, on too little concavity.", minimum=0)
    noise_std: float = option(0.01, "σ, the deviation of the state noise.", minimum=0)
    curvature_margin: float = option(1.0, "δ, the concavity that is enough.", minimum=0)

    def check(self, q: QFunction, inputs: Any, action: jax.Array) -> None:
        if _is_piecewise_linear(functools.partial(q, inputs), action):
            raise ConfigError(
                "PAVE needs a critic with curvature, but this one is piecewise linear in the "
                "action, as with relu, so the curvature term would have no gradient. Give it "
                "hidden layers with critic.activation=silu."
            )

    def penalty(self, key: jax.Array, q: QFunction, batch: Minibatch) -> Loss:
        noise_key, probe_key = jax.random.split(key)
        rows = {
            "state": batch.critic_inputs,
            "action": batch.action,
            "next_state": batch.next_critic_inputs,
            "perturbed_state": trees.add_noise(noise_key, batch.critic_inputs, self.noise_std),
            "probe": jax.random.rademacher(probe_key, batch.action.shape, batch.action.dtype),
        }
        losses = jax.vmap(lambda row: pave_losses(q, **row, margin=self.curvature_margin))(rows)
        terms = {name: loss.mean() for name, loss in losses.items()}
        total = (
            self.mixed_partial_weight * terms["mixed_partial"]
            + self.consistency_weight * terms["consistency"]
            + self.curvature_weight * terms["curvature"]
        )
        return total, terms


def _is_piecewise_linear(function: Any, x: jax.Array) -> bool:
    """Whether JAX knows, from the operations alone, that the second derivative is zero."""
    has_tangent = []
    watch = jax.custom_jvp(lambda gradient: gradient)

    @functools.partial(watch.defjvp, symbolic_zeros=True)
    def note_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        has_tangent.append(not isinstance(tangents[0], SymbolicZero))
        return primals[0], primals[0]

    jax.jvp(lambda x: watch(jax.grad(function)(x)), (x,), (x,))
    return not any(has_tangent)
