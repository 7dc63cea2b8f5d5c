"""Short-horizon actor-critic (Xu et al., 2022)."""

from typing import Any, ClassVar

import jax

from jaxrl.control.diffsim.short_horizon import ShortHorizon
from jaxrl.core import Box, option
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.rl.actors import Actor


class SHAC(ShortHorizon):
    """A Gaussian policy, squashed by tanh, that follows the simulator's gradient."""

    name: ClassVar[str] = "shac"

    initial_std: float = option(
        0.37, "Standard deviation of the first Gaussian policy.", minimum=1e-3, maximum=7
    )

    def init_actor(
        self, key: jax.Array, normalizer: ObservationNormalizer, observation: Any, space: Box
    ) -> Actor:
        std = self.initial_std
        return Actor.create(key, self.actor, normalizer, observation, space, initial_std=std)

    def constrain(self, actor: Actor) -> Actor:
        return actor.within_bounds()
