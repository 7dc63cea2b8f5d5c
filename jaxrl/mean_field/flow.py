"""Plays a population through an episode, on one path of the common noise."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Record, trees
from jaxrl.core.random_streams import fast_keys
from jaxrl.mean_field import kernel
from jaxrl.mean_field.game import Aggregate, MeanFieldGame, aggregate_of
from jaxrl.mean_field.policies import PopulationPolicy


class Flow(Record):
    """An episode of the whole population. Time is the first axis."""

    aggregates: Aggregate
    """At the times 0 to `horizon`. The last is the true successor, never a new start."""
    observations: jax.Array
    """At the same times."""
    tables: jax.Array
    """The policy at the times before `horizon`, by state and action."""

    def transitions(self) -> tuple[Aggregate, Aggregate]:
        """The aggregates before and after each step."""
        return (
            jax.tree.map(lambda x: x[:-1], self.aggregates),
            jax.tree.map(lambda x: x[1:], self.aggregates),
        )


def exact_flow(policy: PopulationPolicy, game: MeanFieldGame, noise: Any) -> Flow:
    """The flow of infinitely many agents. Gradients reach the tables, but never the population."""

    def advance(now: Aggregate, table: jax.Array, agents: None, _: None) -> tuple[Any, Any, Any]:
        shares = kernel.push_forward(game, now, table)
        # Where moves follow the shares themselves, a rounding error in the total would compound.
        return shares / shares.sum(), None, None

    start = game.initial_distribution(_entry(noise, 0))
    return _play(policy, game, noise, start, advance, None, None)[0]


def sampled_flow(
    key: jax.Array, policy: PopulationPolicy, game: MeanFieldGame, noise: Any, population_size: int
) -> tuple[Flow, jax.Array]:
    """The flow of so many agents, who draw their own actions and noise, and each one's return."""

    def advance(
        now: Aggregate, table: jax.Array, states: jax.Array, key: jax.Array
    ) -> tuple[Any, Any, Any]:
        actions, successors = step_agents(key, game, now, table, states)
        return histogram(game, successors), successors, (states, actions)

    start_key, step_key = jax.random.split(key)
    shares = jnp.asarray(game.initial_distribution(_entry(noise, 0)), float)
    states = jax.random.choice(start_key, game.num_states, (population_size,), p=shares)
    keys = fast_keys(step_key, (game.horizon,))
    flow, (states, actions) = _play(
        policy, game, noise, histogram(game, states), advance, states, keys
    )
    of_agents = jax.vmap(lambda *x: kernel.agent_reward(game, *x), (0, 0, None, None))
    rewards = jax.vmap(of_agents)(states, actions, *flow.transitions())
    return flow, (discounts(game)[:, None] * rewards).sum(0)


def step_agents(
    key: jax.Array, game: MeanFieldGame, now: Aggregate, table: jax.Array, states: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each agent's action and next state."""
    cumulative = jnp.cumsum(table, axis=-1)

    def step(state: jax.Array, uniforms: jax.Array) -> tuple[jax.Array, jax.Array]:
        action = kernel.invert_cumulative(cumulative[state], uniforms[0])
        return action, kernel.agent_successor(game, state, action, now, uniforms[1:])

    return jax.vmap(step, (0, 1))(states, jax.random.uniform(key, (3, len(states))))


def histogram(game: MeanFieldGame, states: jax.Array) -> jax.Array:
    """The agents' share in each state."""
    return jnp.bincount(states, length=game.num_states) / len(states)


def discounts(game: MeanFieldGame) -> jax.Array:
    """γ^t for each step."""
    return jnp.asarray(game.gamma, float) ** jnp.arange(game.horizon)


def _play(
    policy: PopulationPolicy,
    game: MeanFieldGame,
    noise: Any,
    first_distribution: Any,
    advance: Callable[..., tuple[Any, Any, Any]],
    agents: Any,
    keys: jax.Array | None,
) -> tuple[Flow, Any]:
    """`advance(now, table, agents, key)` gives the next distribution and agents, and a record."""
    tabulate = policy.tabulator()

    def step(carry: tuple[Aggregate, Any, Any], inputs: Any) -> tuple[Any, Any]:
        (now, memory, agents), (next_noise, key) = carry, inputs
        memory, table = tabulate(memory, kernel.observe(game, now))
        distribution, agents, record = advance(now, jax.lax.stop_gradient(table), agents, key)
        after = aggregate_of(game, now.time + 1, distribution, next_noise)
        return trees.strongly_typed((after, memory, agents)), (after, table, record)

    first = aggregate_of(game, jnp.zeros((), int), first_distribution, _entry(noise, 0))
    start = trees.strongly_typed((first, policy.initial_carry(), agents))
    inputs = _entry(noise, slice(1, None)), keys
    _, (later, tables, records) = jax.lax.scan(step, start, inputs, length=game.horizon)
    aggregates = jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest]), first, later)
    observations = jax.vmap(lambda now: kernel.observe(game, now))(aggregates)
    return Flow(aggregates=aggregates, observations=observations, tables=tables), records


def _entry(noise: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x)[index], noise)
