"""Two action-value networks with slowly following targets, as every off-policy method has."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jaxrl.core.record import Record
from jaxrl.nn import networks
from jaxrl.nn.networks import Network, Params
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.nn.optimizer import Optimizer


class ActionValues(Record):
    """The two networks. They take normalised observations, and actions in [-1, 1]."""

    network: Network
    params: tuple[Params, Params]
    normalizer: ObservationNormalizer

    def outputs_of(self, index: int, inputs: Any, action: jax.Array) -> jax.Array:
        """The output vector of one network, for one example."""
        return networks.apply_with_output(self.network, self.params[index], _join(inputs, action))

    def scalar(self, index: int) -> Callable[[Any, jax.Array], jax.Array]:
        """Q_index(inputs, action), if the networks have one output."""
        return lambda inputs, action: self.outputs_of(index, inputs, action)[0]

    def batch_outputs(self, inputs: Any, actions: jax.Array) -> jax.Array:
        """The outputs of both, with the axes [network, row, output]."""
        apply = jax.vmap(self.outputs_of, (None, 0, 0))
        return jnp.stack([apply(index, inputs, actions) for index in range(2)])


class Critics(Record):
    """The networks in training, with their targets and their optimiser."""

    online: ActionValues
    target_params: tuple[Params, Params]
    optimizer_state: Any

    @classmethod
    def create(
        cls,
        key: jax.Array,
        network: Network,
        normalizer: ObservationNormalizer,
        observation: Any,
        action_size: int,
        optimizer: Optimizer,
        outputs: int = 1,
    ) -> Self:
        """Untrained critics, equal to their targets."""
        inputs = _join(normalizer(observation), jnp.zeros(action_size, jnp.float32))
        params = networks.init_several(
            lambda key: networks.init_with_output(network, key, inputs, outputs, gain=1.0), key, 2
        )
        online = ActionValues(network=network, params=params, normalizer=normalizer)
        return cls(online=online, target_params=params, optimizer_state=optimizer.init(params))

    @property
    def target(self) -> ActionValues:
        """The target networks."""
        return self.online.replace(params=self.target_params)

    def descend(
        self, loss: Callable[[ActionValues], tuple[jax.Array, Any]], optimizer: Optimizer
    ) -> tuple[Self, Any, jax.Array]:
        """One step on `loss`. Also returns the loss's second output, and whether it was skipped."""
        online, state, parts, skipped = optimizer.descend(loss, self.online, self.optimizer_state)
        return self.replace(online=online, optimizer_state=state), parts, skipped

    def track(self, polyak_rate: Any) -> Self:
        """Moves the targets towards the online networks."""
        moved = optax.incremental_update(self.online.params, self.target_params, polyak_rate)
        return self.replace(target_params=moved)


def _join(inputs: Any, action: jax.Array) -> dict[str, Any]:
    return {"observation": inputs, "action": action}
