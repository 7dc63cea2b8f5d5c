"""The optimiser's step on a large model, driven from Python."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl.core.metrics import Tallies, as_tallies
from jaxrl.llm.training import updates
from jaxrl.llm.training.updates import Trainable
from jaxrl.nn.optimizer import Optimizer


def descend(
    weights: Trainable, gradients: Any, has_tokens: Any, optimizer: Optimizer
) -> tuple[Trainable, Tallies]:
    """`updates.descend`, with what to log. It uses `weights` up.

    Adam treats every weight alike, so one block's step is compiled, and not that of all.
    """
    if optimizer.rule != "adam":
        return descend_at_once(weights, gradients, has_tokens, optimizer)
    structure: Any
    parts, structure = jax.tree.flatten(gradients, lambda x: type(x) is dict and "layers" not in x)
    factor, logged = _clipping([*map(_norm, parts)], has_tokens, optimizer.max_grad_norm)
    (count, *moments), unclipped = weights.moments, optimizer.replace(max_grad_norm=None)
    arrays = zip(*map(structure.flatten_up_to, (weights.params, *moments)), strict=True)
    moved = (
        _adam(x, count, part, factor, unclipped) for x, part in zip(arrays, parts, strict=True)
    )
    params, counts, *moments = zip(*moved, strict=True)
    state = optax.ScaleByAdamState(counts[0], *map(structure.unflatten, moments))
    return Trainable(params=structure.unflatten(params), moments=state), logged


@functools.partial(jax.jit, donate_argnames="weights")
def descend_at_once(
    weights: Trainable, gradients: Any, has_tokens: Any, optimizer: Optimizer
) -> tuple[Trainable, Tallies]:
    """The same as one program."""
    weights, norm = updates.descend(weights, gradients, optimizer, has_tokens)
    return weights, as_tallies(updates.of_norm(norm))


_norm = jax.jit(optax.tree.norm)


@jax.jit
def _clipping(norms: list[jax.Array], has_tokens: Any, most: Any) -> tuple[jax.Array, Tallies]:
    """The factor is NaN where nothing should move, so that every block skips its step."""
    norm = optax.tree.norm(jnp.stack(norms))
    factor = 1.0 if most is None else jnp.minimum(1.0, most / norm)
    factor = jnp.where(has_tokens & jnp.isfinite(norm), factor, jnp.nan)
    return factor, as_tallies(updates.of_norm(norm))


@functools.partial(jax.jit, donate_argnums=0)
def _adam(arrays: Any, count: Any, gradients: Any, factor: Any, adam: Optimizer) -> tuple[Any, ...]:
    params, *moments = arrays
    state = optax.ScaleByAdamState(count, *moments)
    params, state, _ = adam.update(params, optax.tree.scale(factor, gradients), state)
    return params, *state
