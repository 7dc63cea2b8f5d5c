"""Checks a game before anything trains on it."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, checked
from jaxrl.core.problem import StaticProblem
from jaxrl.mean_field import kernel, soundness
from jaxrl.mean_field.flow import exact_flow
from jaxrl.mean_field.game import Aggregate, MeanFieldGame, aggregate_of, as_arrays
from jaxrl.mean_field.noise import evaluation_paths, only_path
from jaxrl.mean_field.policies import PopulationTable

MAX_TABLE_ENTRIES = 2**27


def check_game(game: Any) -> None:
    """Checks a game's interface, then tries it with a few policies on a few paths."""
    check_interface(game)
    aggregates, sound, features = _try_out(StaticProblem(game))
    soundness.refuse_unsound(game, aggregates, sound)
    if features is not None and not np.isfinite(features).all():
        state = np.argwhere(~np.isfinite(features))[0, 0]
        raise ConfigError(f"{game.name}.state_features is not finite for state {state}.")


def check_interface(game: Any) -> None:
    """Checks sizes, shapes and dtypes, without running the game."""
    if not isinstance(game, MeanFieldGame):
        raise ConfigError(
            f"{getattr(game, 'name', repr(game))} is not a mean-field game. Make one with, for "
            'example, jaxrl.envs.make("LinearQuadratic").'
        )
    _check_interface(StaticProblem(game))


def example_aggregate(game: MeanFieldGame) -> Aggregate:
    """The start of some episode."""
    noise = jax.tree.map(lambda x: x[0], only_path(game))
    return aggregate_of(game, 0, game.initial_distribution(noise), noise)


@functools.lru_cache(maxsize=64)
def _check_interface(static: StaticProblem) -> None:
    game = static.problem
    for name in ("horizon", "num_states", "num_actions"):
        size = getattr(game, name, None)
        checked(f"{game.name}.{name}", size, int, minimum=1)
        if not isinstance(size, numbers.Integral):
            raise ConfigError(f"{game.name}.{name}={size!r} must be an int.")
    checked(f"{game.name}.gamma", game.gamma, float, minimum=0, maximum=1)
    _check_size(game, "horizon", game.horizon)
    if math.prod(game.state_shape) != game.num_states:
        raise ConfigError(f"{game.name}.state_shape must hold its {game.num_states} states.")
    with jax.ensure_compile_time_eval():
        _check_noise(game)
    jax.eval_shape(functools.partial(_check_methods, game), jax.ShapeDtypeStruct((), jnp.int32))


def _check_size(game: MeanFieldGame, what: str, count: int) -> None:
    if (entries := int(count) * int(game.num_states) * int(game.num_actions)) > MAX_TABLE_ENTRIES:
        raise ConfigError(
            f"{game.name} has {what} * num_states * num_actions = {entries:,}; the limit is "
            f"{MAX_TABLE_ENTRIES:,}."
        )


def _check_noise(game: MeanFieldGame) -> None:
    if (listed := game.list_noise()) is None:
        method = "draw_noise"
        paths = [as_arrays(game.draw_noise(jax.random.key(0))) for _ in range(2)]
        are_equal = jax.tree.map(functools.partial(np.array_equal, equal_nan=True), *paths)
        if not jax.tree.all(are_equal):
            raise ConfigError(f"{game.name}.draw_noise must draw with jax.random, from its key.")
    else:
        method, paths = "list_noise", _checked_listing(game, list(listed))
    for part in jax.tree.leaves(paths):
        if np.shape(part)[:1] != (game.horizon + 1,):
            raise ConfigError(
                f"{game.name}.{method} must give arrays with horizon + 1 = {game.horizon + 1} "
                f"entries, one for each time, not of the shape {np.shape(part)}."
            )
    if any(jax.tree.map(np.shape, path) != jax.tree.map(np.shape, paths[0]) for path in paths):
        raise ConfigError(f"{game.name}.{method} gives paths with different keys or shapes.")


def _checked_listing(game: MeanFieldGame, listed: list[Any]) -> list[Any]:
    methods = {"list_noise", "draw_noise"}
    if "list_noise" not in next(vars(x) for x in type(game).__mro__ if methods & vars(x).keys()):
        raise ConfigError(
            f"{game.name}.draw_noise would be ignored, because a parent class lists the paths. "
            "Add a list_noise that returns None."
        )
    if not all(isinstance(x, tuple | list) and len(x) == 2 and not np.ndim(x[0]) for x in listed):
        raise ConfigError(f"{game.name}.list_noise must give pairs (probability, path).")
    if not soundness.is_distribution(weights := np.array([weight for weight, _ in listed], float)):
        problem = soundness.describe_probabilities(weights)
        raise ConfigError(f"{game.name}.list_noise gives probabilities that {problem}.")
    return [as_arrays(path) for _, path in listed]


def _check_methods(game: MeanFieldGame, index: jax.Array) -> None:
    """Calls each method on tracers, as training will."""

    def call(method: str, arguments: Any, wanted: str, fits: Callable[[Any], bool]) -> Any:
        try:
            found = getattr(game, method)(*arguments)
        except jax.errors.JAXTypeError as error:
            raise ConfigError(
                f"{game.name}.{method} uses a traced value as a Python or NumPy one. Write "
                "jnp.where for `if`, and turn lists and NumPy arrays into jnp arrays before "
                f"indexing them. {str(error).splitlines()[0]}"
            ) from error
        with contextlib.suppress(TypeError, ValueError):
            if fits(found):
                return found
        raise ConfigError(f"{game.name}.{method} must give {wanted}, not {_type_of(found)}.")

    noise = jax.tree.map(lambda x: x[index], only_path(game))
    size = game.num_states
    shares = call("initial_distribution", (noise,), f"{size} shares", _has_shape(size))
    now = Aggregate(time=index, distribution=jnp.asarray(shares, float), noise=noise, summary=())
    call("summarize", (now,), "arrays", lambda x: not jax.tree.leaves(x) or _are_numbers(x))
    now = aggregate_of(game, index, shares, noise)
    wanted = "one integer index, or a pair of equally long vectors (indices, probabilities)"
    for method, arguments in {"move": (index, index, now), "disturb": (index, now)}.items():
        indices, _ = kernel.as_lottery(call(method, arguments, wanted, _is_lottery))
        _check_size(game, f"outcomes of {method}", len(indices))
    for method in ("reward", "terminal_reward"):
        call(method, (index, index, now, now), "a scalar", _has_shape())
    call("observe", (now,), "numbers", _are_numbers)
    call("state_features", (index,), "numbers", lambda x: x is None or _are_numbers(x))


def _has_shape(*shape: int) -> Callable[[Any], bool]:
    return lambda x: jnp.asarray(x).shape == shape


def _are_numbers(parts: Any) -> bool:
    return kernel.as_vector(parts).size > 0


def _is_lottery(outcomes: Any) -> bool:
    indices, probabilities = kernel.as_lottery(outcomes)
    is_vector = indices.ndim == 1 and len(indices) > 0
    return is_vector and indices.shape == probabilities.shape and indices.dtype.kind in "iu"


def _type_of(value: Any) -> Any:
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else x, value)


@functools.lru_cache(maxsize=8)
def _try_out(static: StaticProblem) -> Any:
    """Uniform play and mostly the first or last action, on the first and last path in turn."""
    game = static.problem
    uniform = np.full(game.num_actions, 1 / game.num_actions)
    extremes = [0.1 * uniform + 0.9 * (np.arange(len(uniform)) == a) for a in (0, len(uniform) - 1)]

    def play(trial: tuple[jax.Array, jax.Array]) -> tuple[Aggregate, jax.Array]:
        row, path = trial
        policy = PopulationTable(
            probabilities=jnp.broadcast_to(row, (1, game.num_states, len(row)))
        )
        noise = jax.tree.map(lambda x: x[path], evaluation_paths(game, 2).noise)
        flow = exact_flow(policy, game, noise)
        return flow.aggregates, soundness.sound_steps(game, flow)

    trials = np.repeat([uniform, *extremes], 2, axis=0), np.tile([0, -1], 3)
    return jax.jit(lambda x: (*jax.lax.map(play, x), kernel.state_features(game)))(trials)
