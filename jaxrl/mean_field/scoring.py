"""Plays and scores a given policy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Record, checked
from jaxrl.core.batching import map_in_pieces
from jaxrl.core.problem import StaticProblem
from jaxrl.core.random_streams import MAX_SEED
from jaxrl.core.trees import Tree
from jaxrl.mean_field.arguments import as_path, as_policy
from jaxrl.mean_field.flow import Flow, exact_flow, sampled_flow
from jaxrl.mean_field.game import Aggregate, MeanFieldGame
from jaxrl.mean_field.noise import Paths, evaluation_paths, has_one_path, only_path
from jaxrl.mean_field.policies import PopulationPolicy
from jaxrl.mean_field.soundness import refuse_unsound, sound_steps
from jaxrl.mean_field.validation import check_interface
from jaxrl.mean_field.values import best_response_values, policy_values

MAX_PATHS, MAX_POPULATION = 10_000, 10_000_000


class GameScore(Record):
    """The exact score of a policy that all agents share, as a mean over paths of the noise."""

    policy_return: jax.Array
    best_response_return: jax.Array
    """Of a lone deviator who knows the whole path in advance."""
    exploitability: jax.Array
    weights: jax.Array
    """Of the paths."""
    aggregates: Aggregate
    """With the axes [path, time]."""

    def metrics(self) -> dict[str, jax.Array]:
        """The three numbers, under the names by which runs log them."""
        return {
            "eval/exploitability": self.exploitability,
            "eval/return": self.policy_return,
            "eval/best_response_return": self.best_response_return,
        }


def evaluate(
    policy: Any, game: MeanFieldGame, *, noise: Any = None, paths: int = 32, seed: int = 0
) -> GameScore:
    """Scores a policy. The return's gradient holds the population fixed, as RSPG's does.

    Args:
      policy: A trained policy, or probabilities by [time, state, action] or by [state, action].
      game: For example `jaxrl.envs.make("LinearQuadratic")`.
      noise: One path of the common noise. By default, all paths if there are at most 256.
      paths: How many to draw if there are more.
      seed: Seeds that draw. Training evaluates with 0.
    """
    check_interface(game)
    draws = checked("paths", paths, int, minimum=1, maximum=MAX_PATHS)
    seed = checked("seed", seed, int, minimum=0, maximum=MAX_SEED)
    if noise is None:
        chosen = evaluation_paths(game, draws, seed)
    else:
        path = jax.tree.map(lambda x: x[None], as_path(noise, game))
        chosen = Paths(noise=path, weights=jnp.ones(1))
    scored, sound = _compiled_score(as_policy(policy, game), StaticProblem(game), chosen)
    if isinstance(sound, jax.core.Tracer):
        return _spoilt_unless(sound, scored)
    refuse_unsound(game, scored.aggregates, sound)
    return scored


def roll_out(
    policy: Any,
    game: MeanFieldGame,
    *,
    noise: Any = None,
    population_size: int | None = None,
    key: jax.Array | None = None,
) -> Flow:
    """Plays one episode: exactly, or with `population_size` agents who draw from `key`.

    `policy` and `noise` are as for `evaluate`. Only a game without common noise needs no `noise`.
    """
    check_interface(game)
    size = checked(
        "population_size", population_size, int | None, minimum=1, maximum=MAX_POPULATION
    )
    if (size is None) != (key is None):
        raise ConfigError("Give both population_size and key to sample agents, or neither.")
    if noise is None and not has_one_path(game):
        raise ConfigError(f"{game.name} has common noise, so give one of its paths as `noise`.")
    noise = only_path(game) if noise is None else as_path(noise, game)
    flow, sound = _compiled_flow(key, as_policy(policy, game), StaticProblem(game), noise, size)
    if isinstance(sound, jax.core.Tracer):
        return _spoilt_unless(sound, flow)
    refuse_unsound(game, jax.tree.map(lambda x: x[None], flow.aggregates), sound[None])
    return flow


def score(
    policy: PopulationPolicy, game: MeanFieldGame, paths: Paths
) -> tuple[GameScore, jax.Array]:
    """The score, and for each path and step whether the game's answers were valid."""

    def score_path(noise: Any, _: jax.Array) -> tuple[Any, ...]:
        flow = exact_flow(policy, game, noise)
        own, best = (f(game, flow).expected_return for f in (policy_values, best_response_values))
        return own, best, flow.aggregates, sound_steps(game, flow)

    own, best, aggregates, sound = map_in_pieces(
        score_path, paths.noise, paths.weights, examples_per_row=game.num_states
    )
    scored = GameScore(
        policy_return=(paths.weights * own).sum(),
        best_response_return=(paths.weights * best).sum(),
        exploitability=(paths.weights * (best - own)).sum(),
        weights=paths.weights,
        aggregates=aggregates,
    )
    return scored, sound


def _spoilt_unless(sound: jax.Array, result: Tree) -> Tree:
    """Compiled code cannot raise an error, but need not return plausible numbers."""
    factor = jnp.where(sound.all(), 1.0, jnp.nan)
    return jax.tree.map(lambda x: x * factor if x.dtype.kind == "f" else x, result)


@functools.partial(jax.jit, static_argnums=1)
def _compiled_score(policy: PopulationPolicy, game: StaticProblem, paths: Paths) -> Any:
    return score(policy, game.problem, paths)


@functools.partial(jax.jit, static_argnums=(2, 4))
def _compiled_flow(
    key: Any, policy: PopulationPolicy, static: StaticProblem, noise: Any, size: int | None
) -> tuple[Flow, jax.Array]:
    game = static.problem
    flow = (
        sampled_flow(key, policy, game, noise, size)[0] if size else exact_flow(policy, game, noise)
    )
    return flow, sound_steps(game, flow)
