"""The slots through which a plug-in adds to the losses of SAC and TD3."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from jaxrl.core import Config
from jaxrl.rl.experience import Minibatch
from jaxrl.rl.updates import Loss

QFunction = Callable[[Any, jax.Array], jax.Array]
"""One observation, as a network takes it, and one action in [-1, 1], to a scalar."""


class CriticRegularizer(Config, abc.ABC):
    """Adds to the loss of each critic."""

    name: ClassVar[str]

    @abc.abstractmethod
    def check(self, q: QFunction, inputs: Any, action: jax.Array) -> None:
        """Raises `ConfigError` if it cannot work on this critic. It is called while tracing."""

    @abc.abstractmethod
    def penalty(self, key: jax.Array, q: QFunction, batch: Minibatch) -> Loss:
        """The penalty on one critic, and its unweighted terms. Both get the same key."""


class ActorRegularizer(Config, abc.ABC):
    """Adds to the loss of the actor."""

    name: ClassVar[str]

    @abc.abstractmethod
    def penalty(self, key: jax.Array, act: Callable[[Any], jax.Array], batch: Minibatch) -> Loss:
        """`act` maps one observation to the deterministic action in [-1, 1]."""
