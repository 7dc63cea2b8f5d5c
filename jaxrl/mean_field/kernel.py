"""One step of a game: for a distribution, for a value function, and for a single agent.

All three read the same `move` and `disturb`. No matrix of states by states is ever built.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.mean_field.game import Aggregate, MeanFieldGame, Outcomes

_OUTCOMES_APART = 4
# An index out of range has probability 0 or fails `soundness`. Clipping keeps it harmless.
_CLIPPED: dict[str, Any] = {"mode": "clip", "wrap_negative_indices": False}


def observe(game: MeanFieldGame, now: Aggregate) -> jax.Array:
    """The public observation as a vector."""
    return as_vector(game.observe(now))


def state_features(game: MeanFieldGame) -> jax.Array | None:
    """A row for each state, if the game describes them."""

    def features_of(state: jax.Array) -> jax.Array | None:
        features = game.state_features(state)
        return None if features is None else as_vector(features).astype(jnp.float32)

    return jax.vmap(features_of)(jnp.arange(game.num_states))


def as_vector(parts: Any) -> jax.Array:
    """Numbers and arrays, nested in any way, one after another."""
    return jnp.concatenate([jnp.asarray(x, float).ravel() for x in jax.tree.leaves(parts)])


def as_lottery(outcomes: Outcomes) -> tuple[jax.Array, jax.Array]:
    """Indices and their probabilities, also for a sure outcome."""
    if isinstance(outcomes, tuple | list):
        indices, probabilities = outcomes
        return jnp.asarray(indices), jnp.asarray(probabilities, float)
    return jnp.asarray(outcomes)[None], jnp.ones(1)


def moves(game: MeanFieldGame, now: Aggregate) -> tuple[jax.Array, jax.Array]:
    """Indices and probabilities with the axes [outcome, state, action]."""
    of_actions = jax.vmap(lambda s, a: as_lottery(game.move(s, a, now)), (None, 0), 1)
    return jax.vmap(of_actions, (0, None), 1)(*_all_indices(game))


def disturbances(game: MeanFieldGame, now: Aggregate) -> tuple[jax.Array, jax.Array]:
    """Indices and probabilities with the axes [outcome, state]."""
    return jax.vmap(lambda s: as_lottery(game.disturb(s, now)), 0, 1)(_all_indices(game)[0])


def push_forward(game: MeanFieldGame, now: Aggregate, table: jax.Array) -> jax.Array:
    """The next distribution, if all agents act by a [state, action] table of probabilities.

    μ'(x) = Σ_s,a μ(s) π(a|s) P(x|s,a)
    """
    mass, moved = now.distribution[:, None] * table, jnp.zeros(game.num_states)
    for indices, probabilities in _moves_in_parts(game, now):
        moved = moved.at[indices].add(mass * probabilities, **_CLIPPED)
    indices, probabilities = disturbances(game, now)
    return jnp.zeros(game.num_states).at[indices].add(moved * probabilities, **_CLIPPED)


def expected_next(game: MeanFieldGame, now: Aggregate, values: jax.Array) -> jax.Array:
    """The adjoint of `push_forward`: Σ_x P(x|s,a) v(x), for every state and action."""
    indices, probabilities = disturbances(game, now)
    origins = np.broadcast_to(np.arange(game.num_states), indices.shape)
    terms = probabilities * values.at[indices].get(**_CLIPPED)
    # A scatter and not a sum, which XLA would fuse with the next gather, and redo for every action.
    values = jnp.zeros(game.num_states).at[origins].add(terms, **_CLIPPED)
    parts = [(p * values.at[x].get(**_CLIPPED)).sum(0) for x, p in _moves_in_parts(game, now)]
    return functools.reduce(jnp.add, parts)


def agent_reward(
    game: MeanFieldGame, state: jax.Array, action: jax.Array, now: Aggregate, after: Aggregate
) -> jax.Array:
    """The step's reward, or in the last step the terminal one."""
    arguments = state, action, now, after
    is_last = now.time == game.horizon - 1
    return jnp.where(is_last, game.terminal_reward(*arguments), game.reward(*arguments)) * 1.0


def rewards(game: MeanFieldGame, now: Aggregate, after: Aggregate) -> jax.Array:
    """The reward for every state and action."""
    of_actions = jax.vmap(lambda s, a: agent_reward(game, s, a, now, after), (None, 0))
    return jax.vmap(of_actions, (0, None))(*_all_indices(game))


def agent_successor(
    game: MeanFieldGame, state: jax.Array, action: jax.Array, now: Aggregate, uniforms: jax.Array
) -> jax.Array:
    """One agent's next state, given two independent numbers from [0, 1)."""
    moved = _draw(game.move(state, action, now), uniforms[0])
    return _draw(game.disturb(moved, now), uniforms[1]).astype(state.dtype)


def invert_cumulative(cumulative: jax.Array, uniform: jax.Array) -> jax.Array:
    """The index that a number from [0, 1) picks. It is never one of probability 0."""
    return (cumulative[:-1] < (1 - uniform) * cumulative[-1]).sum()


def _moves_in_parts(game: MeanFieldGame, now: Aggregate) -> list[tuple[jax.Array, jax.Array]]:
    """`moves`, with a few outcomes kept apart. Stacked, they take a CPU five times as long."""

    def parts(state: jax.Array, action: jax.Array) -> list[Any]:
        indices, probabilities = as_lottery(game.move(state, action, now))
        count = len(indices) if len(indices) <= _OUTCOMES_APART else 1
        return list(zip(jnp.split(indices, count), jnp.split(probabilities, count), strict=True))

    return jax.vmap(jax.vmap(parts, (None, 0), 1), (0, None), 1)(*_all_indices(game))


def _draw(outcomes: Outcomes, uniform: jax.Array) -> jax.Array:
    indices, probabilities = as_lottery(outcomes)
    return indices[invert_cumulative(jnp.cumsum(probabilities), uniform)]


def _all_indices(game: MeanFieldGame) -> tuple[Any, Any]:
    """Constants, so that the compiler works out beforehand what depends on them alone."""
    return np.arange(game.num_states), np.arange(game.num_actions)
