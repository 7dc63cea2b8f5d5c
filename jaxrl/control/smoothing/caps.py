"""CAPS (Mysore et al., 2021): smooth actions from a penalty on the actor's outputs."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.control.actor_critic.regularizers import ActorRegularizer
from jaxrl.core import option, trees
from jaxrl.rl.experience import Minibatch
from jaxrl.rl.updates import Loss


def caps_losses(
    act: Callable[[Any], jax.Array], *, state: Any, next_state: Any, perturbed_state: Any
) -> dict[str, jax.Array]:
    """CAPS's terms for one transition, for m action dimensions. No gradient is stopped.

    temporal = ‖act(state) - act(next_state)‖² / 2m
    spatial  = ‖act(state) - act(perturbed_state)‖² / 2m
    """
    here = act(state)
    return {
        "temporal": jnp.square(here - act(next_state)).mean() / 2,
        "spatial": jnp.square(here - act(perturbed_state)).mean() / 2,
    }


class CAPS(ActorRegularizer):
    """Goes in the `actor_regularizer` of SAC or TD3."""

    name: ClassVar[str] = "caps"

    temporal_weight: float = option(0.1, "λ_T, on change from a state to the next.", minimum=0)
    spatial_weight: float = option(0.5, "λ_S, on change under state noise.", minimum=0)
    noise_std: float = option(0.2, "The deviation of the state noise.", minimum=0)

    def penalty(self, key: jax.Array, act: Callable[[Any], jax.Array], batch: Minibatch) -> Loss:
        rows = {
            "state": batch.actor_inputs,
            "next_state": batch.next_actor_inputs,
            "perturbed_state": trees.add_noise(key, batch.actor_inputs, self.noise_std),
        }
        losses = jax.vmap(lambda row: caps_losses(act, **row))(rows)
        terms = {name: loss.mean() for name, loss in losses.items()}
        total = self.temporal_weight * terms["temporal"] + self.spatial_weight * terms["spatial"]
        return total, terms
