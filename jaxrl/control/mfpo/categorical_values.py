"""Returns as distributions over evenly spaced atoms (Bellemare et al., 2017)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

_FALL_FOR_EACH_ATOM, _LARGEST_FALL = 5.0, 10.0


def project_distribution(
    *, probabilities: jax.Array, values: jax.Array, atoms: jax.Array
) -> jax.Array:
    """Moves one distribution over `values` onto `atoms`, splitting mass between two neighbours.

    Values beyond the atoms go to the nearest end. Otherwise the mean is kept.
    """
    last = len(atoms) - 1
    position = jnp.clip((values - atoms[0]) / (atoms[-1] - atoms[0]) * last, 0, last)
    # The upper neighbour is never found by rounding up, which would lose a value on an atom.
    below = position.astype(jnp.int32).clip(0, last - 1)
    to_above = probabilities * (position - below)
    projected = jnp.zeros(len(atoms), to_above.dtype).at[below].add(probabilities - to_above)
    return projected.at[below + 1].add(to_above)


def resample_logits(output: Any, atoms: jax.Array, new_atoms: jax.Array) -> Any:
    """A last layer that gives about the same distributions over other atoms.

    The logits are interpolated. Beyond the old atoms they fall off, though not so far that
    training would be slow to raise them.
    """
    read = jnp.vectorize(functools.partial(jnp.interp, new_atoms, atoms), signature="(n)->(n)")
    beyond = abs(new_atoms - new_atoms.clip(atoms[0], atoms[-1])) / (new_atoms[1] - new_atoms[0])
    fall = jnp.minimum(_FALL_FOR_EACH_ATOM * beyond, _LARGEST_FALL)
    return {"kernel": read(output["kernel"]), "bias": read(output["bias"]) - fall}


def expected_value(logits: jax.Array, atoms: jax.Array) -> jax.Array:
    """The mean of the distributions along the last axis."""
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    # A CPU forms these products faster than sums. Q is divided by a small temperature later, so
    # an accelerator must not round them.
    total = functools.partial(jnp.dot, weights, precision="highest")
    return total(atoms) / total(jnp.ones_like(atoms))


def soft_target(
    *,
    next_logits: jax.Array,
    atoms: jax.Array,
    reward: Any,
    discount: Any,
    entropy_bonus: Any,
    take_lower: bool,
) -> tuple[jax.Array, jax.Array]:
    """The distribution of reward + discount (Z + entropy_bonus), for one transition.

    Z is the row of `next_logits[critic, atom]` that gives the lower mean, or else their mixture.
    Also returns the mass that fell below and above the atoms.
    """
    values = reward + discount * (atoms + entropy_bonus)
    candidates = jax.nn.softmax(next_logits)
    means = jnp.sum(candidates * values.clip(atoms[0], atoms[-1]), axis=1)
    lower = jnp.where(means[0] <= means[1], candidates[0], candidates[1])
    chosen = lower if take_lower else candidates.mean(axis=0)
    outside = jnp.stack([chosen.sum(where=values < atoms[0]), chosen.sum(where=values > atoms[-1])])
    return project_distribution(probabilities=chosen, values=values, atoms=atoms), outside
