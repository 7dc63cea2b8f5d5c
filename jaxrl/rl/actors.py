"""Actors: policies that are one network of the normalised observation."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Box, Decision, Discrete, Policy, static
from jaxrl.core.random_streams import normal
from jaxrl.nn import networks
from jaxrl.nn.distributions import Categorical, Gaussian
from jaxrl.nn.networks import Network, Params
from jaxrl.nn.normalizer import ObservationNormalizer

# Small first outputs start every state with the same, broad distribution, and keep tanh away from
# its flat ends.
_ACTOR_OUTPUT_GAIN = 0.01
_LOG_STD_RANGE = (-7.0, 2.0)


class NetworkPolicy(Policy):
    """A policy that is one network, with the statistics of its inputs."""

    network: Network
    params: Params
    normalizer: ObservationNormalizer

    def outputs(self, inputs: Any) -> jax.Array:
        """The network's, for one normalised observation."""
        return networks.apply_with_output(self.network, self.params, inputs)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return self.normalizer.batch_shape(observation)

    def example_observation(self) -> Any:
        return self.normalizer.example()

    def observed(self, observation: Any) -> Any:
        return self.normalizer.observed(observation)


class Actor(NetworkPolicy):
    """A categorical policy, or a Gaussian one whose samples tanh squashes into the bounds.

    Decisions carry the sample before squashing and its log-probability as `extras`.
    """

    action_space: Box | Discrete
    state_dependent_std: bool = static()

    @classmethod
    def create(
        cls,
        key: jax.Array,
        network: Network,
        normalizer: ObservationNormalizer,
        observation: Any,
        action_space: Box | Discrete,
        *,
        initial_std: Any = 1.0,
        state_dependent_std: bool = False,
    ) -> Self:
        """An untrained actor."""
        is_gaussian = isinstance(action_space, Box)
        outputs = action_space.size * (2 if is_gaussian and state_dependent_std else 1)
        inputs = normalizer(observation)
        params = networks.init_with_output(network, key, inputs, outputs, _ACTOR_OUTPUT_GAIN)
        if is_gaussian:
            params["log_std"] = jnp.full(action_space.size, jnp.log(initial_std), jnp.float32)
        return cls(
            network=network,
            params=params,
            normalizer=normalizer,
            action_space=action_space,
            state_dependent_std=state_dependent_std,
        )

    def within_bounds(self) -> Self:
        """Brings `log_std` back into its range, outside which it would get no gradient again."""
        if "log_std" not in self.params:
            return self
        log_std = self.params["log_std"].clip(*_LOG_STD_RANGE)
        return self.replace(params={**self.params, "log_std": log_std})

    def distribution(self, inputs: Any) -> Gaussian | Categorical:
        """The distribution before squashing, for one normalised observation."""
        outputs = self.outputs(inputs)
        if isinstance(self.action_space, Discrete):
            return Categorical(logits=outputs)
        size, log_std = self.action_space.size, self.params["log_std"]
        if self.state_dependent_std:
            log_std = log_std + outputs[size:]
        return Gaussian(mean=outputs[:size], log_std=log_std.clip(*_LOG_STD_RANGE))

    def unit_action(self, inputs: Any) -> jax.Array:
        """The deterministic continuous action in [-1, 1] for one normalised observation."""
        return jnp.tanh(self.distribution(inputs).mode())

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        return self.decide(key, self.normalizer(observation))

    def decide(self, key: jax.Array | None, inputs: Any) -> Decision:
        """Acts on the network's inputs."""
        distribution = self.distribution(inputs)
        action = sample = distribution.mode() if key is None else distribution.sample(key)
        if isinstance(self.action_space, Box):
            action = self.action_space.from_unit(jnp.tanh(sample))
        extras = {"sample": sample, "log_prob": distribution.log_prob(sample)}
        return Decision(action=action, extras=extras)


class DeterministicActor(NetworkPolicy):
    """tanh of a network's outputs. Sampling adds Gaussian noise, and clips to the bounds."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("noise_std",)

    action_space: Box
    noise_std: jax.Array

    @classmethod
    def create(
        cls,
        key: jax.Array,
        network: Network,
        normalizer: ObservationNormalizer,
        observation: Any,
        action_space: Box,
        *,
        noise_std: Any,
    ) -> Self:
        """An untrained actor."""
        inputs, size = normalizer(observation), action_space.size
        return cls(
            network=network,
            params=networks.init_with_output(network, key, inputs, size, _ACTOR_OUTPUT_GAIN),
            normalizer=normalizer,
            action_space=action_space,
            noise_std=jnp.asarray(noise_std, jnp.float32),
        )

    def unit_action(self, inputs: Any) -> jax.Array:
        """The action in [-1, 1] for one normalised observation."""
        return jnp.tanh(self.outputs(inputs))

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        action = self.unit_action(self.normalizer(observation))
        if key is not None:
            action += self.noise_std * normal(key, action.shape, action.dtype)
        return Decision(action=self.action_space.from_unit(action.clip(-1, 1)))
