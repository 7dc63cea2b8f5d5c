"""The weight of entropy, tuned to hold the policy's entropy at a target."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Record, option
from jaxrl.nn.optimizer import Optimizer
from jaxrl.nn.optimizer_options import OptimizerOptions
from jaxrl.rl.updates import UpdateReport


class TemperatureOptions(OptimizerOptions):
    """The options of a maximum-entropy method."""

    initial_temperature: float = option(1.0, "The first weight of entropy.", above=0)
    learn_temperature: bool = option(True, "Tune the weight of entropy to meet its target.")
    target_entropy_per_dim: float = option(
        -1.0, "Target entropy per dimension of an action in [-1, 1].", maximum=math.log(2)
    )


class Temperature(Record):
    """The weight of entropy. Its one parameter is the logarithm."""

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

    def update(
        self, options: TemperatureOptions, entropy: jax.Array, action_size: int
    ) -> tuple[Self, UpdateReport]:
        """Descends α (H - H*), if the options say to learn it."""
        values = {"policy/temperature": self.value, "policy/entropy": entropy}
        if not options.learn_temperature:
            return self, UpdateReport(values=values, skipped=jnp.array(False))
        excess = entropy - options.target_entropy_per_dim * action_size
        moved, state, _, skipped = options.make_optimizer().descend(
            lambda now: (now.value * excess, ()), self, self.optimizer_state
        )
        return moved.replace(optimizer_state=state), UpdateReport(values=values, skipped=skipped)
