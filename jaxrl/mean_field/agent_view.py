"""One agent among a population whose flow is fixed, as an ordinary environment."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Discrete, Environment, TimeStep, describe
from jaxrl.mean_field import kernel
from jaxrl.mean_field.game import Aggregate, MeanFieldGame


class AgentView(Environment):
    """Each episode draws one of the population's paths, and terminates at the horizon.

    The observation is the agent's `state` and the `public` vector.

    Args:
      game: The game that was played.
      aggregates: With the axes [path, time], as `evaluate` gives them.
      weights: The probability of each path.
    """

    def __init__(self, game: MeanFieldGame, aggregates: Aggregate, weights: jax.Array) -> None:
        expected = len(weights), game.horizon + 1, game.num_states
        if aggregates.distribution.shape != expected:
            raise ConfigError(
                f"The distributions must have the shape {expected} (path, time, state), not "
                f"{aggregates.distribution.shape}."
            )
        self.name = f"{game.name} (one agent)"
        self.action_space, self.episode_length = Discrete(size=game.num_actions), game.horizon
        self.observations = jax.vmap(jax.vmap(lambda now: kernel.observe(game, now)))(aggregates)
        self.gamma, self._game, self._aggregates = game.gamma, game, aggregates
        self._starts = weights[:, None] * aggregates.distribution[:, 0]

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        start = jax.random.choice(key, self._starts.size, p=self._starts.ravel())
        path, state = jnp.divmod(start, self._game.num_states)
        agent = {"state": state, "path": path, "time": jnp.zeros_like(path)}
        return agent, self._observe(agent)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, TimeStep]:
        game, own, path, time = self._game, state["state"], state["path"], state["time"]
        now, after = self._aggregate(path, time), self._aggregate(path, time + 1)
        successor = kernel.agent_successor(game, own, action, now, jax.random.uniform(key, (2,)))
        agent = {"state": successor, "path": path, "time": time + 1}
        return agent, TimeStep(
            observation=self._observe(agent),
            reward=kernel.agent_reward(game, own, action, now, after),
            terminated=time + 1 >= game.horizon,
        )

    def describe(self) -> dict[str, Any]:
        population = describe([self._starts, *jax.tree.leaves(self._aggregates)])
        return {"name": self.name, "game": self._game.describe(), "population": population}

    def _aggregate(self, path: jax.Array, time: jax.Array) -> Aggregate:
        return jax.tree.map(lambda x: x[path, time], self._aggregates)

    def _observe(self, agent: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {"state": agent["state"], "public": self.observations[agent["path"], agent["time"]]}


class IndexedView(AgentView):
    """Observes a `path` and a `time`, by which a learner looks up the public history so far."""

    def _observe(self, agent: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return agent
