"""What one agent can earn against a flow that it cannot change, by backward induction."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Record
from jaxrl.mean_field import kernel
from jaxrl.mean_field.flow import Flow, discounts
from jaxrl.mean_field.game import Aggregate, MeanFieldGame


class Values(Record):
    """Of one agent against one flow."""

    expected_return: jax.Array
    """The mean of V_0 over the first distribution."""
    action_values: jax.Array
    """Q by time, state and action."""


def policy_values(game: MeanFieldGame, flow: Flow) -> Values:
    """Of an agent who acts by `flow.tables`. Gradients flow into those.

    Q_t = R_t + γ P_t V_{t+1}        V_t(s) = Σ_a π_t(a|s) Q_t(s,a)
    """
    return _induct(game, flow, lambda q, table: (table * q).sum(-1))


def best_response_values(game: MeanFieldGame, flow: Flow) -> Values:
    """Of the best agent who knows the whole flow, future noise included: V_t = max_a Q_t.

    The `argmax` of its action values is a best response.
    """
    return _induct(game, flow, lambda q, table: q.max(-1))


def logit_gradient(game: MeanFieldGame, flow: Flow, action_values: jax.Array) -> jax.Array:
    """The return's derivative by the logits of `flow.tables`, with the population held fixed.

    ∂J/∂l_t(s,a) = γ^t μ_t(s) π_t(a|s) (Q_t(s,a) - V_t(s))
    """
    advantages = action_values - (flow.tables * action_values).sum(-1, keepdims=True)
    visits = discounts(game)[:, None] * flow.aggregates.distribution[:-1]
    return visits[..., None] * flow.tables * advantages


def non_anticipating_return(game: MeanFieldGame, flows: Flow, weights: jax.Array) -> jax.Array:
    """The best return of an agent who knows the time and the noise so far, but not its future.

    `flows` has a first axis with all paths of the noise, whose probabilities are `weights`.
    """
    same_now = [
        (x[:, None] == x).reshape(len(x), *x.shape[:2], -1).all(-1)
        for x in jax.tree.leaves(flows.aggregates.noise)
    ]
    same_so_far = jnp.cumprod(jnp.stack(same_now).all(0), axis=-1)[..., :-1]
    beliefs = same_so_far * weights[:, None]
    beliefs /= beliefs.sum(1, keepdims=True)

    def step_back(later: jax.Array, time: jax.Array) -> tuple[jax.Array, None]:
        now, after = (
            jax.tree.map(lambda x, t=t: x[:, t], flows.aggregates) for t in (time, time + 1)
        )
        q = jax.vmap(lambda *x: _backup(game, *x))(now, after, later)
        return jnp.tensordot(beliefs[..., time], q, 1, precision="highest").max(-1), None

    first = flows.aggregates.distribution[:, 0]
    values, _ = jax.lax.scan(
        step_back, jnp.zeros_like(first), jnp.arange(game.horizon), reverse=True
    )
    return (weights[:, None] * first * values).sum()


def _backup(game: MeanFieldGame, now: Aggregate, after: Aggregate, later: jax.Array) -> jax.Array:
    return kernel.rewards(game, now, after) + game.gamma * kernel.expected_next(game, now, later)


def _induct(
    game: MeanFieldGame, flow: Flow, value_of: Callable[[jax.Array, jax.Array], jax.Array]
) -> Values:
    def step_back(later: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        now, after, table = inputs
        q = _backup(game, now, after, later)
        return value_of(q, table), q

    inputs = *flow.transitions(), flow.tables
    values, q = jax.lax.scan(step_back, jnp.zeros(game.num_states), inputs, reverse=True)
    return Values(expected_return=(flow.aggregates.distribution[0] * values).sum(), action_values=q)
