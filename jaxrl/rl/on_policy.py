"""The loop of every on-policy method: collect, estimate advantages, and pass over the rollout."""

import abc
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Environment, Metrics, option
from jaxrl.nn.networks import MLP, Network
from jaxrl.rl import collector
from jaxrl.rl.algorithm import RolloutAlgorithm, check_observed
from jaxrl.rl.collector import Transition
from jaxrl.rl.policy_gradient import generalized_advantages
from jaxrl.rl.updates import UpdateReport

Learner = TypeVar("Learner")
_MAX_INDEX_BITS = 16
_MAX_ROLLOUT = 2**31 - 1


class OnPolicyOptions(RolloutAlgorithm):
    """The options of an actor and a critic that learn in passes over each rollout."""

    num_epochs: int = option(4, "Passes over each rollout.", minimum=1)
    batch_size: int = option(512, "Transitions in a minibatch; must divide the rollout.", minimum=1)
    gae_lambda: float = option(0.95, "Decay of the advantage trace.", minimum=0, maximum=1)
    max_grad_norm: float = option(1.0, "Limit on the norm of the whole gradient.", above=0)
    actor: Network = option(MLP(), "The policy's hidden layers.")
    critic: Network = option(MLP(), "The value function's hidden layers.")
    actor_keys: tuple[str, ...] | None = option(
        None, "Observation entries for the actor; or all but the task's privileged ones."
    )
    critic_keys: tuple[str, ...] | None = option(
        None, "Observation entries for the critic; or all."
    )

    def validate(self) -> None:
        check_minibatches(self.num_envs, self.unroll_length, self.batch_size)

    def check(self, problem: Environment) -> None:
        check_observed(problem, self.actor_keys, self.critic_keys)


class OnPolicy(OnPolicyOptions):
    """The base of PPO. A method writes `init`, `learn` and `policy`, and its state has `slots`."""

    @abc.abstractmethod
    def learn(self, key: jax.Array, state: Any, rollout: Transition) -> tuple[Any, Metrics]:
        """Updates on a [time, slot] rollout, given the state in which that began."""

    def step(
        self, key: jax.Array, problem: Environment, state: Any, iteration: jax.Array
    ) -> tuple[Any, Metrics]:
        rollout_key, update_key = jax.random.split(key)
        slots, rollout, rollout_metrics = collector.collect(
            rollout_key, problem, self.policy(state), state.slots, self.unroll_length
        )
        state, update_metrics = self.scheduled(iteration).learn(update_key, state, rollout)
        return state.replace(slots=slots), {**rollout_metrics, **update_metrics}


def estimate_advantages(
    rollout: Transition, values: jax.Array, next_values: jax.Array, gamma: Any, gae_lambda: Any
) -> tuple[jax.Array, jax.Array]:
    """A rollout's advantages and value targets, from the values of its states and successors."""
    advantages = generalized_advantages(
        **rollout.outcomes(),
        values=values,
        next_values=next_values,
        gamma=gamma,
        gae_lambda=gae_lambda,
    )
    return advantages, values + advantages


def run_epochs(
    key: jax.Array,
    update: Callable[[Learner, Any], tuple[Learner, UpdateReport]],
    learner: Learner,
    samples: Any,
    num_epochs: int,
    batch_size: int,
) -> tuple[Learner, UpdateReport]:
    """Calls `update(learner, minibatch)` in shuffled passes over the rows of a pytree.

    Returns the last learner, and the reports of all updates, stacked.
    """

    def update_on(learner: Learner, rows: jax.Array) -> tuple[Learner, UpdateReport]:
        return update(learner, jax.tree.map(lambda x: x[rows], samples))

    orders = permutations(key, num_epochs, len(jax.tree.leaves(samples)[0]))
    return jax.lax.scan(update_on, learner, orders.reshape(-1, batch_size))


def check_minibatches(
    num_envs: int, unroll_length: int, batch_size: int, envs_option: str = "num_envs"
) -> None:
    """Refuses a rollout that cannot be dealt into whole minibatches."""
    rollout = num_envs * unroll_length
    sizes = f"{envs_option} * unroll_length = {num_envs} * {unroll_length} = {rollout}"
    if rollout > _MAX_ROLLOUT:
        raise ConfigError(f"{sizes} is too large: the limit is {_MAX_ROLLOUT}.")
    if rollout % batch_size:
        divisors = [rollout // parts for parts in range(1, 1025) if rollout % parts == 0]
        nearest = min(divisors, key=lambda size: abs(size - batch_size))
        raise ConfigError(f"batch_size={batch_size} must divide {sizes}. Try batch_size={nearest}.")


def permutations(key: jax.Array, count: int, size: int) -> jax.Array:
    """`count` independent random orders of `range(size)`, one in each row."""
    index_bits = size.bit_length()
    if index_bits > _MAX_INDEX_BITS:
        return jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(key, count))
    # A CPU sorts one array of integers many times faster than `jax.random.permutation` sorts keys
    # with values. So each index rides in the low bits of a random number; rare ties stay in order.
    ranks = jax.random.bits(key, (count, size), jnp.uint32) << index_bits
    packed = jax.lax.sort(ranks | jnp.arange(size, dtype=jnp.uint32), is_stable=False)
    return (packed & (2**index_bits - 1)).astype(jnp.int32)
