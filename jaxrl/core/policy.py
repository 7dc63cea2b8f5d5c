"""The interface of a trained policy."""

import abc
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import archive
from jaxrl.core.errors import ConfigError, StorageError
from jaxrl.core.files import PathLike
from jaxrl.core.record import Record


class Decision(Record):
    """An action, and what the policy passes on with it."""

    action: jax.Array
    carry: Any = ()
    """The policy's memory, for its next call."""
    extras: Any = ()
    """What the policy's trainer needs later, such as a log-probability."""


class Policy(Record, abc.ABC):
    """Raw observations in, actions in the task's units out. It is a pytree, so `jit` takes it."""

    @abc.abstractmethod
    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        """Decides on one observation, given the previous reward (0 at an episode's start).

        Samples with a key, and acts deterministically without one.
        """

    @abc.abstractmethod
    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        """The batch axes of an observation. Raises `ConfigError` if it is of another task."""

    def initial_carry(self) -> Any:
        """The memory at an episode's start."""
        return ()

    def observed(self, observation: Any) -> Any:
        """An observation without the entries that the policy does not read. It may be abstract."""
        return observation

    def example_observation(self) -> Any:
        """Arrays in the shapes and dtypes of what it observes, or None if only its task knows them.

        A policy that knows them can be exported without its task.
        """
        return None

    def with_alpha(self, alpha: float) -> Self:
        """The policy for another share of the worst episodes, if it has one."""
        raise ConfigError(f"alpha={alpha} applies only to a CVaR policy, and this is none.")

    def _own_gamma(self) -> Any:
        """The discount, if the policy is judged by discounted returns."""
        return None

    def _check_task(self, env: Any) -> None:
        """Refuses another task whose observations and actions look like those of its own."""
        return

    def _for_changed_task(self) -> Self:
        """The policy for a task that the user has changed on purpose, which it must not refuse."""
        return self

    def _export(self, folder: Path) -> None:
        """Writes a new folder for other libraries, if they have a format for this policy."""
        return

    def __call__(self, observation: Any, key: jax.Array | None = None) -> jax.Array:
        """The action for an observation or a batch of them; sampled if a key is given."""
        if jax.tree.leaves(self.initial_carry()):
            raise ConfigError("This policy has a memory. Call `act`, and pass its carry along.")
        observation = self.observed(observation)
        observation = jax.tree.map(jnp.asarray, observation, is_leaf=_is_list_of_numbers)
        action: jax.Array = _act_on_batch(self, observation, key)
        return action

    def save(self, path: PathLike) -> None:
        """Writes the policy to one file, which `jaxrl.load_policy` reads."""
        archive.save(Path(path).expanduser(), self)


def load_policy(path: PathLike, *, alpha: float | None = None) -> Policy:
    """Reads a policy file, such as `runs/a/policies/run_0.npz`. Needs no trainer or environment.

    A CVaR policy takes any `alpha`, and otherwise keeps the one that it was saved with.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise StorageError(f"{path} is a directory. Name a file, such as policies/run_0.npz in it.")
    policy = archive.load(path)
    if not isinstance(policy, Policy):
        raise StorageError(f"{path} holds no policy.")
    return policy if alpha is None else policy.with_alpha(alpha)


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(isinstance(x, int | float) for x in jax.tree.leaves(node))


@jax.jit
def _act_on_batch(policy: Policy, observation: Any, key: jax.Array | None) -> jax.Array:
    def act(key: jax.Array | None, observation: Any) -> jax.Array:
        return policy.act(key, policy.initial_carry(), observation, jnp.zeros(())).action

    batch_shape = policy.batch_shape(observation)
    for _ in batch_shape:
        act = jax.vmap(act)
    return act(None if key is None else jax.random.split(key, batch_shape), observation)
