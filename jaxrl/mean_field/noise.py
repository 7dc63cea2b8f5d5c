"""Chooses the paths of the common noise on which a game is played."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Record
from jaxrl.core.random_streams import Stream, stream_key
from jaxrl.mean_field.game import MeanFieldGame, as_arrays

MAX_ENUMERATED = 256


class Paths(Record):
    """Paths of the common noise along the first axis, with weights that sum to 1."""

    noise: Any
    weights: Any


def listed_paths(game: MeanFieldGame) -> Paths | None:
    """All paths that can occur, as NumPy arrays, if the game lists them."""
    with jax.ensure_compile_time_eval():
        if (listed := game.list_noise()) is None:
            return None
        weights, paths = zip(*((p, as_arrays(path)) for p, path in listed if p > 0), strict=True)
    noise = jax.tree.map(lambda *parts: np.stack(parts), *paths)
    return Paths(noise=noise, weights=np.array(weights, float))


def choose_paths(key: jax.Array, game: MeanFieldGame, draws: int, enumerate_up_to: int) -> Paths:
    """All paths if there are at most `enumerate_up_to`, and else `draws` random ones."""
    listed = listed_paths(game)
    if listed is None:
        noise = jax.vmap(lambda key: as_arrays(game.draw_noise(key)))(jax.random.split(key, draws))
    elif len(listed.weights) <= enumerate_up_to:
        return jax.tree.map(jnp.asarray, listed)
    else:
        chosen = jax.random.choice(key, len(listed.weights), (draws,), p=listed.weights)
        noise = jax.tree.map(lambda x: jnp.asarray(x)[chosen], listed.noise)
    return Paths(noise=noise, weights=jnp.full(draws, 1 / draws))


def evaluation_paths(game: MeanFieldGame, draws: int, seed: Any = 0) -> Paths:
    """The same paths for every run and every evaluation, so that scores can be compared."""
    key = stream_key(seed, Stream.TEST) if game._draws_other_paths else jax.random.key(seed)
    return choose_paths(key, game, draws, max(draws, MAX_ENUMERATED))


def has_one_path(game: MeanFieldGame) -> bool:
    """Whether the game is free of common noise."""
    listed = listed_paths(game)
    return listed is not None and len(listed.weights) == 1


def only_path(game: MeanFieldGame) -> Any:
    """The path of a game that has just one. Of any other game, an example."""
    return jax.tree.map(lambda x: x[0], evaluation_paths(game, 1).noise)
