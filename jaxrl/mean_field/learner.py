"""What the algorithms for mean-field games share: their score, and their networks."""

import abc
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jaxrl.core import Algorithm, ConfigError, Mean, Metrics, option, planned
from jaxrl.core.metrics import Snapshot
from jaxrl.mean_field import kernel, networks, noise
from jaxrl.mean_field.game import MeanFieldGame
from jaxrl.mean_field.policies import PopulationNetwork, PopulationPolicy
from jaxrl.mean_field.scoring import MAX_PATHS, score
from jaxrl.mean_field.validation import check_game, example_aggregate
from jaxrl.nn.networks import Params
from jaxrl.nn.optimizer_options import ScheduleOptions

Head = Literal["auto", "categorical", "beta"]
HEAD_DOC = "categorical, beta for ordered actions, or auto: beta if the actions are shares."
MEMORY_DOC = "Width of the GRU that reads the public observations."


class GameAlgorithm(Algorithm):
    """Seeks a policy from which no lone agent gains by deviating."""

    score_metric: ClassVar[str] = "eval/exploitability"
    minimizes_score: ClassVar[bool] = True

    def check(self, problem: MeanFieldGame) -> None:
        check_game(problem)

    @abc.abstractmethod
    def policy(self, state: Any) -> PopulationPolicy: ...

    def evaluation_paths(self, game: MeanFieldGame) -> noise.Paths:
        """The paths on which it is scored."""
        return noise.evaluation_paths(game, 1)

    def evaluation_cost(self, problem: MeanFieldGame) -> float:
        """Scoring passes over the horizon three times, and an iteration at least twice."""
        return 3 / 2

    def evaluate(self, key: jax.Array, problem: MeanFieldGame, state: Any) -> Metrics:
        scored, sound = score(self.policy(state), problem, self.evaluation_paths(problem))
        shares = scored.aggregates.distribution
        first_and_last = shares[:: max(len(shares) - 1, 1)]
        # A policy that diverged spoils the flow too, and that is not the game's fault.
        finite = jnp.isfinite(shares[:, 1:]).all(-1)
        unsound = (~sound & finite).any()
        return {
            **scored.metrics(),
            "eval/population": Snapshot(
                array=first_and_last.reshape(-1, problem.horizon + 1, *problem.state_shape)
            ),
            # Never logged, but it stops the run under this name.
            "eval/invalid_probability_index_or_reward": Mean(
                total=jnp.where(unsound, jnp.nan, 0), weight=unsound
            ),
        }


class NetworkLearner(GameAlgorithm, ScheduleOptions):
    """Trains a network against the population that the network itself generates."""

    decay_option: ClassVar[str] = "decay_iterations"

    num_envs: int = option(
        8, "Copies of the game, each on a noise path of its own.", minimum=1, maximum=MAX_PATHS
    )
    enumerate_noise: bool = option(True, "Use all paths if there are no more than `num_envs`.")
    learning_rate: float = option(3e-3, "The step size at the start.", minimum=0)
    decay_iterations: float = option(
        planned(200.0, iterations=200),
        "Iterations over which the rate falls; 0 keeps it.",
        minimum=0,
    )
    final_rate_fraction: float = option(
        0.1, "Share of the rate that remains after `decay_iterations`.", minimum=0, maximum=1
    )
    max_grad_norm: float = option(1.0, "Limit on the norm of a network's gradient.", above=0)
    embedding_size: int = option(64, "Width of the state's and the history's codes.", minimum=1)
    hidden_sizes: tuple[int, ...] = option((128, 128), "Width of each hidden layer.", minimum=1)
    eval_paths: int = option(
        32, "Fixed paths to score on, if not all are used.", minimum=1, maximum=MAX_PATHS
    )

    def validate(self) -> None:
        if not self.hidden_sizes:
            raise ConfigError("hidden_sizes=() needs at least one layer, such as (128,).")

    def evaluation_paths(self, game: MeanFieldGame) -> noise.Paths:
        return noise.evaluation_paths(game, self.eval_paths)

    def training_paths(self, key: jax.Array, game: MeanFieldGame) -> noise.Paths:
        """The paths of one iteration."""
        return noise.choose_paths(key, game, self.num_envs, self.num_envs * self.enumerate_noise)

    def count_training_paths(self, game: MeanFieldGame) -> int:
        """How many those are."""
        listed = noise.listed_paths(game) if self.enumerate_noise else None
        return min(len(listed.weights), self.num_envs) if listed else self.num_envs

    def new_network(self, key: jax.Array, game: MeanFieldGame, num_outputs: int) -> Params:
        """Untrained weights. They have a memory if the algorithm has a `memory_size`."""
        return networks.init(
            key,
            num_states=game.num_states,
            state_features=kernel.state_features(game),
            observation_size=_observation_size(game),
            embedding_size=self.embedding_size,
            memory_size=getattr(self, "memory_size", 0),
            hidden_sizes=self.hidden_sizes,
            num_outputs=num_outputs,
        )

    def new_policy(self, key: jax.Array, game: MeanFieldGame, head: Head) -> PopulationNetwork:
        """An untrained policy."""
        beta_head = game.actions_are_shares if head == "auto" else head == "beta"
        return PopulationNetwork(
            params=self.new_network(key, game, 2 if beta_head else game.num_actions),
            state_features=kernel.state_features(game),
            temperature=jnp.ones((), jnp.float32),
            num_states=int(game.num_states),
            num_actions=int(game.num_actions),
            observation_size=_observation_size(game),
            beta_head=bool(beta_head),
        )

    def policy(self, state: Any) -> PopulationNetwork:
        return state.policy

    def elapsed(self, iteration: jax.Array) -> jax.Array:
        """The rate follows iterations, however many steps each takes."""
        return iteration


def _observation_size(game: MeanFieldGame) -> int:
    return int(jax.eval_shape(lambda: kernel.observe(game, example_aggregate(game))).size)
