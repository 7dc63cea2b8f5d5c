"""Finds the probabilities, indices and rewards of a game that cannot be right.

JAX reports none of them: it would lose mass, or read another state, and carry on.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError
from jaxrl.mean_field import kernel
from jaxrl.mean_field.flow import Flow
from jaxrl.mean_field.game import Aggregate, MeanFieldGame

TOLERANCE = 1e-5


def is_distribution(probabilities: Any, axis: int = -1) -> Any:
    """Whether nothing is negative along an axis, and it sums to 1, up to rounding."""
    sums_to_one = abs(probabilities.sum(axis) - 1) <= TOLERANCE
    return sums_to_one & (probabilities >= -TOLERANCE).all(axis)


def describe_probabilities(probabilities: Any) -> str:
    """What is wrong with a vector that is no distribution."""
    probabilities = np.asarray(probabilities, float)
    if probabilities.min(initial=0) < -TOLERANCE:
        return f"include {probabilities.min():.6g}, but none may be negative"
    return f"sum to {probabilities.sum():.6g}, not to 1"


def sound_steps(game: MeanFieldGame, flow: Flow) -> jax.Array:
    """For each step of a flow, whether the game's answers for all states and actions are valid."""

    def is_sound(step: tuple[Aggregate, Aggregate]) -> jax.Array:
        now, after = step
        sound = jnp.isfinite(kernel.rewards(game, now, after)).all()
        sound &= jnp.isfinite(kernel.observe(game, now)).all()
        sound &= jnp.isfinite(after.distribution).all()
        sound &= (now.time > 0) | is_distribution(_first_shares(game, now))
        for indices, probabilities in (kernel.moves(game, now), kernel.disturbances(game, now)):
            sound &= ~_strays(game, indices, probabilities).any()
            sound &= is_distribution(probabilities, 0).all()
        return sound

    return jnp.asarray(jax.lax.map(is_sound, flow.transitions()))


def refuse_unsound(game: MeanFieldGame, aggregates: Aggregate, sound: Any) -> None:
    """Explains the first step that is not `sound`. Both have the axes [flow, time]."""
    if np.all(sound):
        return
    index, time = np.argwhere(~np.asarray(sound))[0]
    now, after = (jax.tree.map(lambda x, t=t: x[index, t], aggregates) for t in (time, time + 1))

    def error(method: str, problem: str, *place: Any) -> ConfigError:
        names = ("time", "state", "action")
        where = ", ".join(f"{name} {x}" for name, x in zip(names, (time, *place), strict=False))
        return ConfigError(f"{game.name}.{method} gives {problem} (at {where}).")

    if time == 0 and not is_distribution(shares := _first_shares(game, now)):
        raise error("initial_distribution", f"shares that {describe_probabilities(shares)}")
    for method, outcomes in (("move", kernel.moves), ("disturb", kernel.disturbances)):
        indices, probabilities = map(np.asarray, outcomes(game, now))
        for outcome, *place in np.argwhere(_strays(game, indices, probabilities)):
            states = f"states go from 0 to {game.num_states - 1}"
            raise error(method, f"the index {indices[outcome, *place]}, but {states}", *place)
        for place in np.argwhere(~is_distribution(probabilities, 0)).tolist():
            problem = describe_probabilities(np.moveaxis(probabilities, 0, -1)[tuple(place)])
            raise error(method, f"probabilities that {problem}", *place)
    if not np.isfinite(after.distribution).all():
        raise ConfigError(f"The policy gives probabilities that are not finite (at time {time}).")
    rewards = np.asarray(kernel.rewards(game, now, after))
    for place in np.argwhere(~np.isfinite(rewards)).tolist():
        method = "terminal_reward" if time == game.horizon - 1 else "reward"
        raise error(method, f"{rewards[*place]}, but must be finite even in empty states", *place)
    raise error("observe", f"{kernel.observe(game, now)}, but must be finite")


def _first_shares(game: MeanFieldGame, now: Aggregate) -> jax.Array:
    """Not `now.distribution`, since sampling agents would hide a wrong total."""
    return jnp.asarray(game.initial_distribution(now.noise), float)


def _strays(game: MeanFieldGame, indices: Any, probabilities: Any) -> Any:
    return ((indices < 0) | (indices >= game.num_states)) & (probabilities != 0)
