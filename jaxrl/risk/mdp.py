"""A Markov decision process given as tables."""

import hashlib
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Discrete, Environment, TimeStep, checked
from jaxrl.risk import outcomes as tables, toy_text
from jaxrl.risk.outcomes import TabularOutcomes

# By default an episode lasts until the discount has fallen to this.
_NEGLIGIBLE_DISCOUNT = 1e-6
# Budgets are float32 when a policy runs.
_SMALLEST_LIMIT, _LARGEST_LIMIT = 1e-20, 1e30


class TabularMDP(Environment):
    """Finite states and actions with known probabilities. The observation is the state's number.

    Args:
      transitions: Probabilities, with the axes [state, action, next state]. A state that no action
        leaves, and in which none pays, is terminal.
      rewards: With the axes [state, action], or [state, action, next state].
      gamma: The discount, between 0 and 1.
      start: A state, or a probability for each.
      episode_length: Where sampled episodes are truncated. By default, once γᵗ is 10⁻⁶.
        Solvers and their bounds know of no such limit.
      name: Shown in reports.
    """

    action_space: Discrete

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        gamma: float,
        start: Any = 0,
        *,
        episode_length: int | None = None,
        name: str = "TabularMDP",
    ) -> None:
        self._set_up(tables.from_arrays(transitions, rewards), gamma, start, episode_length, name)

    @classmethod
    def from_gymnasium(cls, env: Any, *, gamma: float, episode_length: int | None = None) -> Self:
        """Reads the table of a toy-text environment, such as `gymnasium.make("FrozenLake-v1")`.

        Gymnasium's time limit is not part of the table.
        """
        name, bare = toy_text.unwrap(env)
        mdp, start = object.__new__(cls), bare.initial_state_distrib
        mdp._set_up(tables.from_lists(bare.P), gamma, start, episode_length, name)
        return mdp

    def _set_up(
        self, outcomes: TabularOutcomes, gamma: float, start: Any, length: int | None, name: str
    ) -> None:
        if not 0 < checked("gamma", gamma, float) < 1:
            raise ConfigError(f"gamma={gamma!r} must be above 0 and below 1.")
        self._outcomes, self._gamma = outcomes, float(gamma)
        self._start = tables.start_distribution(start, self.num_states)
        if self.return_limit > _LARGEST_LIMIT:
            raise ConfigError(
                f"With these rewards a return could reach {self.return_limit:.3g}, and the limit "
                f"is {_LARGEST_LIMIT:g}. Scale them down."
            )
        if length is None:
            length = math.ceil(math.log(_NEGLIGIBLE_DISCOUNT, gamma))
        self.episode_length = checked("episode_length", length, int, minimum=1)
        self.action_space = Discrete(size=outcomes.rewards.shape[1])
        self.name = checked("name", name, str)
        checksum = hashlib.sha256()
        for array in (self._start, *jax.tree.leaves(outcomes)):
            array.setflags(write=False)
            checksum.update(array.tobytes())
        self._checksum = checksum.hexdigest()[:16]

    @property
    def gamma(self) -> float:
        """The discount."""
        return self._gamma

    @property
    def start(self) -> np.ndarray:
        """The probability of starting in each state."""
        return self._start

    @property
    def outcomes(self) -> TabularOutcomes:
        """The tables, in a sparse form."""
        return self._outcomes

    @property
    def num_states(self) -> int:
        """The states are 0 to `num_states - 1`."""
        return len(self._outcomes.rewards)

    @property
    def return_limit(self) -> float:
        """max |r| / (1 - γ), which no discounted return exceeds in size."""
        return max(float(abs(self._outcomes.rewards).max()) / (1 - self._gamma), _SMALLEST_LIMIT)

    @property
    def _shared_identity(self) -> Any:
        """Equal tables share compiled programs. A user's subclass may depend on anything."""
        return TabularMDP if type(self) is TabularMDP else self

    def describe(self) -> dict[str, Any]:
        sizes = {"gamma": self._gamma, "num_states": self.num_states, "tables": self._checksum}
        return {**super().describe(), "family": "tabular", **sizes}

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = _draw(key, jnp.asarray(_thresholds(self._start)))
        return state, state

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, TimeStep]:
        thresholds = jnp.asarray(_thresholds(self._outcomes.probabilities))
        drawn = _draw(key, thresholds[state, action])
        outcome = jax.tree.map(lambda x: jnp.asarray(x)[state, action, drawn], self._outcomes)
        return outcome.next_states, TimeStep(
            observation=outcome.next_states, reward=outcome.rewards, terminated=outcome.terminated
        )


def _thresholds(probabilities: np.ndarray) -> np.ndarray:
    """Cumulative probabilities, which are exactly 1 from the last possible outcome on."""
    cumulative = probabilities.cumsum(axis=-1)
    return np.asarray(cumulative / cumulative[..., -1:], np.float32)


def _draw(key: jax.Array, thresholds: jax.Array) -> jax.Array:
    return (jax.random.uniform(key, dtype=jnp.float32) >= thresholds).sum(dtype=jnp.int32)


def check_tabular(problem: Any, method: str) -> None:
    """Refuses other problems on behalf of a method."""
    if not isinstance(problem, TabularMDP):
        raise ConfigError(
            f"{method} needs a jaxrl.envs.TabularMDP, and {getattr(problem, 'name', problem)!r} is "
            "none. CVaRDQN takes other environments."
        )


def follows_tables(mdp: TabularMDP) -> bool:
    """A subclass with steps of its own may pay what its tables do not list."""
    return type(mdp).step is TabularMDP.step and type(mdp).reset is TabularMDP.reset
