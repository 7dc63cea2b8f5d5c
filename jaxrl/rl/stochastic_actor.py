"""A stochastic actor and a state-value critic, each with its own input statistics."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core.environment import Box, Discrete
from jaxrl.core.policy import Decision, Policy
from jaxrl.core.record import Record, static
from jaxrl.nn import networks
from jaxrl.nn.distributions import Categorical, Gaussian
from jaxrl.nn.networks import Network, Params
from jaxrl.nn.normalizer import Moments, ObservationNormalizer

# Small first outputs start every state with the same, broad distribution.
_ACTOR_OUTPUT_GAIN = 0.01
_LOG_STD_RANGE = (-7.0, 2.0)


class Actor(Policy):
    """A categorical policy, or a Gaussian one whose samples tanh squashes into the bounds.

    Decisions carry the sample before squashing and its log-probability as `extras`.
    """

    network: Network
    params: Params
    normalizer: ObservationNormalizer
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
        initial_std: Any,
        state_dependent_std: bool,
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
        outputs = networks.apply_with_output(self.network, self.params, inputs)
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

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return self.normalizer.batch_shape(observation)


class Critic(Record):
    """A state value. The network predicts it standardised, so the rewards' scale is immaterial."""

    network: Network
    params: Params
    normalizer: ObservationNormalizer
    target_moments: Moments

    @classmethod
    def create(
        cls, key: jax.Array, network: Network, normalizer: ObservationNormalizer, observation: Any
    ) -> Self:
        """An untrained critic, whose values are all zero."""
        return cls.on_inputs(key, network, normalizer, normalizer(observation))

    @classmethod
    def on_inputs(
        cls, key: jax.Array, network: Network, normalizer: ObservationNormalizer, inputs: Any
    ) -> Self:
        """The same, for a network that sees more than the normalised observation."""
        params = networks.init_with_output(network, key, inputs, 1, gain=0.0)
        return cls(
            network=network, params=params, normalizer=normalizer, target_moments=Moments.create()
        )

    def observe(self, observations: Any, targets: jax.Array, valid: jax.Array) -> Self:
        """Adds the valid rows of a batch to the statistics of inputs and of values."""
        return self.replace(
            normalizer=self.normalizer.update(observations, valid),
            target_moments=self.target_moments.update(targets, valid),
        )

    def standardized_value(self, inputs: Any) -> jax.Array:
        """The network's output for one normalised observation."""
        return networks.apply_with_output(self.network, self.params, inputs)[0]

    def value(self, observation: Any) -> jax.Array:
        """The value of one raw observation, in the units of the reward."""
        return self.target_moments.denormalize(
            self.standardized_value(self.normalizer(observation))
        )
