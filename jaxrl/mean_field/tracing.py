"""What a run's fingerprint traces of a game."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.behaviour.reach import digest_of_value
from jaxrl.core.behaviour.traces import Traceable
from jaxrl.core.environment import abstract_key
from jaxrl.mean_field import kernel
from jaxrl.mean_field.game import Aggregate, MeanFieldGame
from jaxrl.mean_field.noise import as_arrays


def traceable(game: MeanFieldGame) -> Traceable:
    """Its methods, of any state, action, population and noise."""
    listed = None if (paths := game.list_noise()) is None else list(paths)
    listing = digest_of_value(listed)  # There may be thousands of paths.

    def one_path(key: jax.Array) -> Any:
        return as_arrays(game.draw_noise(key) if listed is None else listed[0][1])

    def results(key: jax.Array, state: jax.Array, action: jax.Array, *times: Any) -> dict[str, Any]:
        now, after = (kernel.aggregate_of(game, x.time, x.distribution, x.noise) for x in times)
        return {
            "noise": one_path(key) if listed is None else np.array(list(listing.encode())),
            "initial_distribution": jnp.asarray(game.initial_distribution(now.noise)),
            "move": game.move(state, action, now),
            "disturb": game.disturb(state, now),
            "reward": game.reward(state, action, now, after),
            "terminal_reward": game.terminal_reward(state, action, now, after),
            "observe": game.observe(now),
            "state_features": game.state_features(state),
        }

    index: Any = jax.ShapeDtypeStruct((), jnp.int32)
    key = abstract_key()
    noise = jax.eval_shape(lambda key: jax.tree.map(lambda x: x[0], one_path(key)), key)
    shares: Any = jax.ShapeDtypeStruct((game.num_states,), jnp.float32)
    time = Aggregate(time=index, distribution=shares, noise=noise, summary=())
    return results, (key, index, index, time, time)
