"""Policies that a whole population shares: functions of one's state and the public history."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Decision, Policy, static
from jaxrl.mean_field import networks
from jaxrl.nn.distributions import Categorical
from jaxrl.nn.networks import Params

Tabulate = Callable[[Any, jax.Array], tuple[Any, jax.Array]]


class PopulationPolicy(Policy):
    """Its carry holds only what is public, so that one carry serves every agent.

    One agent observes `{"state": index, "public": vector}`, and its action is an index. Without a
    key it takes its likeliest action, which is not the policy that exploitability scores.
    """

    @abc.abstractmethod
    def table(self, carry: Any, public: jax.Array) -> tuple[Any, jax.Array]:
        """The next carry, and the probability of every action in every state."""

    def tabulator(self) -> Tabulate:
        """`table`, with the work that all times share done beforehand."""
        return self.table

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        carry, table = self.table(carry, jnp.asarray(observation["public"]))
        return _decide(key, jnp.log(table[_checked_states(observation, len(table))]), carry)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        if not (isinstance(observation, Mapping) and {"state", "public"} <= observation.keys()):
            raise ConfigError('This policy observes {"state": index, "public": vector}.')
        return jnp.shape(observation["state"])

    def example_observation(self) -> Any:
        public = np.zeros(getattr(self, "observation_size", 0), np.float32)
        return {"state": np.int32(0), "public": public}


class PopulationTable(PopulationPolicy):
    """Probabilities by time, state and action. Its carry is the time."""

    probabilities: jax.Array

    def initial_carry(self) -> jax.Array:
        return jnp.zeros((), jnp.int32)

    def table(self, carry: Any, public: jax.Array) -> tuple[Any, jax.Array]:
        return carry + 1, jnp.asarray(self.probabilities).at[carry].get(mode="clip")


class PopulationNetwork(PopulationPolicy):
    """A softmax of a network's outputs over a temperature, or a Beta density on a grid."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("state_features", "temperature")

    params: Params
    state_features: jax.Array | None
    temperature: jax.Array
    num_states: int = static()
    num_actions: int = static()
    observation_size: int = static()
    beta_head: bool = static()

    def initial_carry(self) -> Any:
        return networks.empty_memory(self.params)

    def logits(self, terms: jax.Array) -> jax.Array:
        """The logits, from sums of the network's state term and public term."""
        raw = networks.outputs(self.params, terms)
        if self.beta_head:
            return networks.beta_logits(raw, self.num_actions)
        return raw / self.temperature

    def table(self, carry: Any, public: jax.Array) -> tuple[Any, jax.Array]:
        return self.tabulator()(carry, public)

    def tabulator(self) -> Tabulate:
        state_terms = networks.state_terms(self.params, self.state_features)

        def table(carry: Any, public: jax.Array) -> tuple[Any, jax.Array]:
            carry, public_term = self._read(carry, public)
            return carry, jax.nn.softmax(self.logits(state_terms + public_term))

        return table

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        carry, public_term = self._read(carry, observation["public"])
        state = _checked_states(observation, self.num_states)
        state_term = networks.state_terms(self.params, self.state_features, state)
        return _decide(key, self.logits(state_term + public_term), carry)

    def __call__(self, observation: Any, key: jax.Array | None = None) -> jax.Array:
        _checked_states(observation, self.num_states)
        return super().__call__(observation, key)

    def _read(self, carry: Any, public: Any) -> tuple[Any, jax.Array]:
        public = jnp.asarray(public, float)
        if public.shape != (self.observation_size,):
            raise ConfigError(
                f"The policy expects a public observation of shape ({self.observation_size},), "
                f"but got {public.shape}."
            )
        carry, known = networks.remember(self.params, carry, public)
        return carry, networks.public_term(self.params, known)


def _decide(key: jax.Array | None, logits: jax.Array, carry: Any) -> Decision:
    choice = Categorical(logits=logits)
    return Decision(action=choice.mode() if key is None else choice.sample(key), carry=carry)


def _checked_states(observation: Any, num_states: int) -> Any:
    """JAX would read another state's row in place of one that does not exist."""
    if not (isinstance(observation, Mapping) and "state" in observation):
        raise ConfigError('This policy observes {"state": index, "public": vector}.')
    states = observation["state"]
    if not isinstance(states, jax.core.Tracer):
        given = np.asarray(states)
        if given.dtype.kind not in "iu" or ((given < 0) | (given >= num_states)).any():
            raise ConfigError(f"A state must be an index from 0 to {num_states - 1}, not {states}.")
    return states
