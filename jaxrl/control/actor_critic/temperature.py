"""The weight of entropy, tuned to hold the policy's entropy at a target."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core.record import Record
from jaxrl.nn.optimizer import Optimizer
from jaxrl.rl.update_loop import UpdateReport


class Temperature(Record):
    """Its one parameter is the logarithm."""

    params: jax.Array
    optimizer_state: Any

    @classmethod
    def create(cls, value: Any, optimizer: Optimizer) -> Self:
        """A temperature that starts at `value`."""
        log_value = jnp.log(jnp.asarray(value, jnp.float32))
        return cls(params=log_value, optimizer_state=optimizer.init(log_value))

    @property
    def value(self) -> jax.Array:
        """α."""
        return jnp.exp(self.params)

    def update(self, host: Any, entropy: jax.Array, action_size: int) -> tuple[Self, UpdateReport]:
        """Descends α (H - H*), if the host's options say to learn it."""
        values = {"policy/temperature": self.value, "policy/entropy": entropy}
        if not host.learn_temperature:
            return self, UpdateReport(values=values, skipped=jnp.array(False))
        excess = entropy - host.target_entropy_per_dim * action_size
        moved, state, _, skipped = host.make_optimizer().descend(
            lambda now: (now.value * excess, ()), self, self.optimizer_state
        )
        return moved.replace(optimizer_state=state), UpdateReport(values=values, skipped=skipped)
