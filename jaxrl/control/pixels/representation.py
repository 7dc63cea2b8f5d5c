"""The slot through which a plug-in trains the encoder of `PixelSAC`."""

import abc
from typing import ClassVar

import jax

from jaxrl.core import Config, Record
from jaxrl.nn.networks import Params
from jaxrl.rl.updates import Loss


class Latents(Record):
    """A minibatch as the encoders see it. Gradients flow through `now` alone."""

    now: jax.Array
    """φ(o), with the axes [row, latent]."""
    next: jax.Array
    """φ(o')."""
    slow_now: jax.Array
    """The same two from a copy of φ that lags behind."""
    slow_next: jax.Array
    action: jax.Array
    reward: jax.Array


class Representation(Config, abc.ABC):
    """A loss on latents, with weights of its own."""

    name: ClassVar[str]
    unit_latents: ClassVar[bool] = False
    """Whether the encoder ends by dividing by the length, instead of with LayerNorm."""

    @property
    def label(self) -> str:
        """The name in files and reports."""
        return self.name

    @property
    def critic_weight(self) -> float | None:
        """The critics' weight, if this loss joins their step and has none of its own."""
        return None

    @property
    def copy_period(self) -> int | None:
        """Updates between copies of φ, if the slow encoder is not the critics' target."""
        return None

    @abc.abstractmethod
    def init(self, key: jax.Array, latent_size: int, action_size: int) -> Params:
        """Draws weights."""

    @abc.abstractmethod
    def loss(self, key: jax.Array, params: Params, batch: Latents, gamma: float) -> Loss:
        """The weighted loss, and its unweighted terms."""
