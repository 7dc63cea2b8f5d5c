"""The slots through which a plug-in adds to the losses of SAC and TD3."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import jax

from jaxrl.control.actor_critic.off_policy import Minibatch
from jaxrl.core.config import Config

QFunction = Callable[[Any, jax.Array], jax.Array]
"""One observation, as a network takes it, and one action in [-1, 1], to a scalar."""
Penalty = tuple[jax.Array, dict[str, jax.Array]]
"""What is added to a loss, and the unweighted terms to log."""


class CriticRegularizer(Config, abc.ABC):
    """Adds to the loss of each critic."""

    name: ClassVar[str]

    @abc.abstractmethod
    def check(self, q: QFunction, inputs: Any, action: jax.Array) -> None:
        """Raises `ConfigError` if it cannot work on this critic. It is called while tracing."""

    @abc.abstractmethod
    def penalty(self, key: jax.Array, q: QFunction, batch: Minibatch) -> Penalty:
        """The penalty on one critic. Both get the same key."""


class ActorRegularizer(Config, abc.ABC):
    """Adds to the loss of the actor."""

    name: ClassVar[str]

    @abc.abstractmethod
    def penalty(self, key: jax.Array, act: Callable[[Any], jax.Array], batch: Minibatch) -> Penalty:
        """`act` maps one observation to the deterministic action in [-1, 1]."""
