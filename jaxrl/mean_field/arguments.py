"""Turns the tables and noise paths that users give into those of a game, or refuses them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError
from jaxrl.mean_field import kernel
from jaxrl.mean_field.game import MeanFieldGame, as_arrays
from jaxrl.mean_field.noise import only_path
from jaxrl.mean_field.policies import PopulationPolicy, PopulationTable
from jaxrl.mean_field.soundness import describe_probabilities, is_distribution
from jaxrl.mean_field.validation import example_aggregate


def as_policy(policy: Any, game: MeanFieldGame) -> PopulationPolicy:
    """A policy that fits the game, from one or from a table of probabilities."""
    shape = game.horizon, game.num_states, game.num_actions
    if isinstance(policy, PopulationTable):
        policy = policy.probabilities
    if isinstance(policy, PopulationPolicy):
        observation = jax.eval_shape(lambda: kernel.observe(game, example_aggregate(game)))
        table = jax.eval_shape(policy.table, policy.initial_carry(), observation)[1]
        if table.shape != shape[1:]:
            raise ConfigError(
                f"The policy has {table.shape} states and actions, but {game.name} has {shape[1:]}."
            )
        return policy
    try:
        table = policy if isinstance(policy, jax.core.Tracer) else np.asarray(policy, float)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"A {type(policy).__name__} is neither a mean-field policy nor a table of numbers."
        ) from error
    if table.shape not in (shape, shape[1:]):
        raise ConfigError(
            f"A table for {game.name} must have the shape {shape} (time, state, action) or "
            f"{shape[1:]}, not {table.shape}."
        )
    if isinstance(table, np.ndarray):
        for place in np.argwhere(~is_distribution(table)):
            problem = describe_probabilities(table[*place])
            raise ConfigError(f"The probabilities in table{place.tolist()} {problem}.")
    return PopulationTable(probabilities=jnp.broadcast_to(jnp.asarray(table, float), shape))


def as_path(noise: Any, game: MeanFieldGame) -> Any:
    """A path of the common noise with the structure, shapes and dtypes of the game's own."""
    own = jax.eval_shape(lambda: only_path(game))
    noise = as_arrays(noise)
    given, expected = (jax.tree.map(jnp.shape, tree) for tree in (noise, own))
    if given != expected:
        raise ConfigError(
            f"A noise path of {game.name} has the shape {expected}, with an entry for each time "
            f"from 0 to the horizon, but this one has {given}."
        )

    def convert(part: Any, like: Any) -> jax.Array:
        converted = jnp.asarray(part).astype(like.dtype)
        if not isinstance(converted, jax.core.Tracer) and not np.allclose(converted, part):
            raise ConfigError(f"This noise path has entries that are not of the type {like.dtype}.")
        return converted

    return jax.tree.map(convert, noise, own)
