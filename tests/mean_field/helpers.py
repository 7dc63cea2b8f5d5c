import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import envs

SMALL_GAMES = {
    "LinearQuadratic": {"num_states": 21, "horizon": 6, "volatility": 0.7, "shock_size": 4}
    | {"first_shock_ends": 2, "second_shock_starts": 4},
    "BeachBar": {"num_states": 9, "max_move": 2, "horizon": 6},
    "Macroeconomy": {"wealth_points": 12, "income_points": 3, "num_actions": 5, "horizon": 6}
    | {"volatility": 0.2},
    "ClassicBeachBar": {"horizon": 5},
    "SusceptibleInfected": {"horizon": 5},
    "RockPaperScissors": {},
}
TINY_NETWORK = {"embedding_size": 4, "hidden_sizes": (8, 8)}


def small(name, **changes):
    return envs.make(name, **SMALL_GAMES[name] | changes)


def some_path(game):
    listed = game.list_noise()
    return listed[-1][1] if listed else game.draw_noise(jax.random.key(3))


def random_logits(game, seed=0):
    shape = game.horizon, game.num_states, game.num_actions
    return np.random.default_rng(seed).normal(size=shape)


def tilted(game, b, beta):
    """The policy of the reference values."""
    preference = np.linspace(-1, 1, game.num_actions)
    phase = np.linspace(0, 2 * np.pi, game.num_states) + 0.3 * np.arange(game.horizon)[:, None]
    return jax.nn.softmax((b + beta * jnp.cos(phase))[..., None] * preference)


def at(tree, *index):
    return jax.tree.map(lambda x: x[index], tree)
