"""The off-policy loop for discrete actions, with one network Q and ε-greedy exploration."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Decision, Policy, option, planned
from jaxrl.nn.networks import MLP, Network
from jaxrl.nn.optimizer import Optimizer
from jaxrl.nn.optimizer_options import falling_share
from jaxrl.rl.critics import WithTargets
from jaxrl.rl.off_policy import OffPolicy
from jaxrl.rl.updates import Loss, UpdateReport


class QNetworks(WithTargets[Any]):
    """What updates change. `online` is the greedy policy, with Q's `params` and `normalizer`."""

    @classmethod
    def create(cls, online: Any, optimizer: Optimizer) -> Self:
        """With a target that equals the online network."""
        state = optimizer.init(online.params)
        return cls(online=online, target_params=online.params, optimizer_state=state)

    @property
    def actor(self) -> Any:
        """The online network acts."""
        return self.online

    def inputs(self, observations: Any) -> tuple[Any, Any]:
        """A batch of observations as Q takes them, once as the actor and once as the critic."""
        return (self.online.normalizer(observations),) * 2

    def descend(
        self, loss: Callable[[Any], Loss], optimizer: Optimizer
    ) -> tuple[Self, UpdateReport]:
        """One step on a loss of the online network. A skipped step logs no loss."""
        online, state, values, skipped = optimizer.descend(loss, self.online, self.optimizer_state)
        values = {name: jnp.where(skipped, jnp.nan, value) for name, value in values.items()}
        report = UpdateReport(values=values, skipped=skipped)
        return self.replace(online=online, optimizer_state=state), report


class QLearning(OffPolicy):
    """The options and the schedule of exploration that `DQN` and `CVaRDQN` share."""

    num_envs: int = 16
    batch_size: int = 128
    replay_size: int = 200_000
    warmup_steps: int = 5000
    exploration_steps: float = option(
        planned(1e5, steps=4e5),
        "Steps over which the share of random actions falls from 1.",
        minimum=0,
    )
    final_epsilon: float = option(0.1, "The final share of random actions.", minimum=0, maximum=1)
    polyak_rate: float = option(0.02, "How fast the target follows.", above=0, maximum=1)
    critic: Network = option(MLP(hidden_sizes=(64, 64), activation="relu"), "Q's hidden layers.")
    critic_keys: tuple[str, ...] | None = option(
        None, "Observation entries for Q, and so the policy; or all but the task's privileged ones."
    )

    @property
    def acting_options(self) -> tuple[str, ...]:
        return ("critic_keys",)

    def epsilon(self, iteration: jax.Array) -> jax.Array:
        """The share of random actions."""
        if self.starts_trained:
            return jnp.asarray(self.final_epsilon)
        share = falling_share(self.elapsed(iteration), self.exploration_steps, self.final_epsilon)
        return jnp.where(iteration < self.warmup_iterations, 1.0, share)


class EpsilonGreedy(Policy):
    """Explores around a greedy policy. Decisions carry the action as `extras` too."""

    greedy: Any
    epsilon: jax.Array

    def act(self, key: Any, carry: Any, observation: Any, reward: Any) -> Decision:
        best = self.greedy.act(None, carry, observation, reward).action
        draws = jax.random.uniform(key, (2,))
        action = epsilon_greedy(draws, best, self.greedy.action_space.size, self.epsilon)
        return Decision(action=action, extras=action)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return tuple(self.greedy.batch_shape(observation))


def epsilon_greedy(draws: jax.Array, greedy: jax.Array, count: int, epsilon: Any) -> jax.Array:
    """With probability ε any of `count` actions, and else `greedy`, given two uniform draws."""
    coin, die = draws
    return jnp.where(coin < epsilon, (die * count).astype(greedy.dtype), greedy)


def of_action(table: jax.Array, action: jax.Array) -> jax.Array:
    """Each row's entry for its action. Unlike indexing, its gradient needs no scatter."""
    return table.sum(-1, where=jax.nn.one_hot(action, table.shape[-1], dtype=bool))
