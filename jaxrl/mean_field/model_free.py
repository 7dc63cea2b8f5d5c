"""The outer loop of the model-free baselines: sample a population, freeze it, learn against it."""

import abc
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.core import ConfigError, Decision, Metrics, Policy, option, static
from jaxrl.core.batching import map_in_pieces
from jaxrl.mean_field import networks
from jaxrl.mean_field.agent_view import IndexedView
from jaxrl.mean_field.flow import sampled_flow
from jaxrl.mean_field.game import Aggregate, MeanFieldGame
from jaxrl.mean_field.learner import NetworkLearner
from jaxrl.mean_field.policies import PopulationNetwork
from jaxrl.mean_field.scoring import MAX_POPULATION
from jaxrl.nn.networks import Params
from jaxrl.rl import collector
from jaxrl.rl.collector import EnvSlot


class ModelFreeLearner(NetworkLearner):
    """Learns from single agents' samples alone."""

    population_size: int = option(
        10_000, "Agents who make up the population on each path.", minimum=1, maximum=MAX_POPULATION
    )
    num_agents: int = option(128, "Agents who learn, on all paths together.", minimum=1)

    @property
    @abc.abstractmethod
    def steps_per_agent(self) -> int:
        """The steps that each learning agent takes in an iteration."""

    @abc.abstractmethod
    def learn(
        self, key: jax.Array, view: IndexedView, slots: EnvSlot, state: Any, iteration: jax.Array
    ) -> tuple[Any, Metrics]:
        """Single-agent learning against the frozen population, from agents at their start."""

    @property
    def steps_per_iteration(self) -> int:
        return self.num_agents * self.steps_per_agent

    def check(self, problem: MeanFieldGame) -> None:
        super().check(problem)
        if self.steps_per_agent < problem.horizon:
            raise ConfigError(
                f"Each agent takes {self.steps_per_agent} steps in an iteration, and would never "
                f"reach the horizon of {problem.horizon}. Raise unroll_length."
            )

    def step(
        self, key: jax.Array, problem: MeanFieldGame, state: Any, iteration: jax.Array
    ) -> tuple[Any, Metrics]:
        population_key, start_key, learning_key = jax.random.split(key, 3)
        view = self._freeze_population(population_key, problem, state)
        slots = collector.init_slots(
            start_key, view, Behaviour(decide=None), self.num_agents, stagger=False
        )
        return self.learn(learning_key, view, slots, state, iteration)

    def _freeze_population(self, key: jax.Array, game: MeanFieldGame, state: Any) -> IndexedView:
        """A sampled population that plays the policy that is scored, and not its mode."""
        noise_key, agents_key = jax.random.split(key)
        paths, policy = self.training_paths(noise_key, game), self.policy(state)

        def play(key: jax.Array, noise: Any) -> Aggregate:
            return sampled_flow(key, policy, game, noise, self.population_size)[0].aggregates

        keys = jax.random.split(agents_key, len(paths.weights))
        aggregates = map_in_pieces(play, keys, paths.noise, examples_per_row=game.num_states)
        return IndexedView(game, aggregates, paths.weights)


class Behaviour(Policy):
    """Lets the collector call a function `(key, observation) -> Decision`."""

    decide: Any = static()

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        return self.decide(key, observation)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return tuple(observation["state"].shape)


def first_layer(
    params: Params, policy: PopulationNetwork, view: IndexedView
) -> Callable[[Any], jax.Array]:
    """From agents' observations in a view to the input of a network's first hidden layer.

    The memory is public, so it is computed once for each path, from time 0 and with these weights.
    No agent carries one that could go stale.
    """
    state_terms = networks.state_terms(params, policy.state_features)
    public_terms = networks.public_terms(params, view.observations)
    return lambda agents: (
        state_terms[agents["state"]] + public_terms[agents["path"], agents["time"]]
    )
