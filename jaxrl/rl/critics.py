"""Critics: a state value, and action values with slowly following targets."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import Record
from jaxrl.nn import networks
from jaxrl.nn.networks import Network, Params
from jaxrl.nn.normalizer import Moments, ObservationNormalizer
from jaxrl.nn.optimizer import Optimizer

Online = TypeVar("Online", bound=Any)


class Critic(Record):
    """A state value. The network predicts it standardised, so the rewards' scale is immaterial."""

    network: Network
    params: Params
    normalizer: ObservationNormalizer
    target_moments: Moments

    @classmethod
    def create(
        cls, key: jax.Array, network: Network, normalizer: ObservationNormalizer, inputs: Any
    ) -> Self:
        """An untrained critic of inputs such as `normalizer(observation)`. Its values are zero."""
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
        standardized = self.standardized_value(self.normalizer(observation))
        return self.target_moments.denormalize(standardized)


class ActionValues(Record):
    """One or several networks Q, which take normalised observations and actions in [-1, 1]."""

    network: Network
    params: tuple[Params, ...]
    normalizer: ObservationNormalizer

    def outputs_of(self, index: int, inputs: Any, action: jax.Array) -> jax.Array:
        """The output vector of one network, for one example."""
        return networks.apply_with_output(self.network, self.params[index], _join(inputs, action))

    def scalar(self, index: int) -> Callable[[Any, jax.Array], jax.Array]:
        """Q_index(inputs, action), if the networks have one output."""
        return lambda inputs, action: self.outputs_of(index, inputs, action)[0]

    def batch_outputs(self, inputs: Any, actions: jax.Array) -> jax.Array:
        """The outputs of all, with the axes [network, row, output]."""
        apply = jax.vmap(self.outputs_of, (None, 0, 0))
        return jnp.stack([apply(index, inputs, actions) for index in range(len(self.params))])


class WithTargets(Generic[Online], Record):
    """Networks in training, with their slowly following targets and their optimiser."""

    online: Online
    target_params: Params
    optimizer_state: Any

    @property
    def target(self) -> Online:
        """The target networks."""
        return self.online.replace(params=self.target_params)

    def track(self, polyak_rate: Any) -> Self:
        """Moves the targets towards the online networks."""
        moved = optax.incremental_update(self.online.params, self.target_params, polyak_rate)
        return self.replace(target_params=moved)


class Critics(WithTargets[ActionValues]):
    """Action-value networks in training, with their targets and their optimiser."""

    @classmethod
    def create(
        cls,
        key: jax.Array,
        network: Network,
        normalizer: ObservationNormalizer,
        observation: Any,
        action_size: int,
        optimizer: Optimizer,
        count: int = 2,
        outputs: int = 1,
    ) -> Self:
        """Untrained critics, equal to their targets."""
        inputs = _join(normalizer(observation), jnp.zeros(action_size, jnp.float32))
        params = networks.init_several(
            lambda key: networks.init_with_output(network, key, inputs, outputs, 1.0), key, count
        )
        online = ActionValues(network=network, params=params, normalizer=normalizer)
        return cls(online=online, target_params=params, optimizer_state=optimizer.init(params))


def _join(inputs: Any, action: jax.Array) -> dict[str, Any]:
    return {"observation": inputs, "action": action}
