"""What SAC and TD3 share: clipped double Q-learning, and the slots for regularisers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.control.actor_critic.critic_geometry import geometry_metrics
from jaxrl.control.actor_critic.critics import ActionValues, Critics
from jaxrl.control.actor_critic.off_policy import Learner, Minibatch, OffPolicy
from jaxrl.control.actor_critic.regularizers import ActorRegularizer, CriticRegularizer, Penalty
from jaxrl.core import extrema, trees
from jaxrl.core.config import option
from jaxrl.core.environment import abstract_key
from jaxrl.core.metrics import Metrics
from jaxrl.rl.evaluation import EpisodeResult
from jaxrl.rl.update_loop import UpdateReport


class DoubleQ(OffPolicy):
    """An off-policy method whose actor climbs the gradient of scalar critics."""

    critic_regularizer: CriticRegularizer | None = option(
        None, "PAVE(), as in sac_pave and td3_pave."
    )
    actor_regularizer: ActorRegularizer | None = option(
        None, "CAPS(), as in sac_caps and td3_caps."
    )

    @property
    def label(self) -> str:
        parts = (self, self.critic_regularizer, self.actor_regularizer)
        return "_".join(part.name for part in parts if part is not None)

    def check(self, problem: Any) -> None:
        super().check(problem)
        if (regularizer := self.critic_regularizer) is None:
            return

        def check_critic(key: jax.Array) -> None:
            observation = trees.zeros_like(jax.eval_shape(problem.reset, key)[1])
            critics = self.init_critics(key, observation, problem.action_space.size).online
            action = jnp.zeros(problem.action_space.size, jnp.float32)
            regularizer.check(critics.scalar(0), critics.normalizer(observation), action)

        jax.eval_shape(check_critic, abstract_key())

    def init_critics(self, key: jax.Array, observation: Any, action_size: int) -> Critics:
        """Untrained critics."""
        normalizer = self.normalizer(observation, self.critic_keys)
        optimizer = self.make_optimizer()
        return Critics.create(key, self.critic, normalizer, observation, action_size, optimizer)

    def diagnose(
        self, keys: jax.Array, problem: Any, learner: Learner, played: EpisodeResult
    ) -> Metrics:
        critics = learner.critics.online
        inputs = critics.normalizer(played.trace.observation)
        actions = problem.action_space.to_unit(played.trace.action)
        return geometry_metrics(critics.scalar(0), inputs, actions, played.valid_steps)


def lower_value(critics: ActionValues, inputs: Any, actions: jax.Array) -> jax.Array:
    """min_k Q_k, for a batch."""
    return extrema.lower(*critics.batch_outputs(inputs, actions)[..., 0])


def critic_loss(
    host: DoubleQ,
    key: jax.Array,
    batch: Minibatch,
    next_values: jax.Array,
    error_weight: float,
    critics: ActionValues,
) -> Penalty:
    """error_weight · Σ_k mean (Q_k(s, a) - y)², with y = r + γ (1 - terminated) V(s')."""
    targets = batch.reward + batch.discount * next_values
    values = critics.batch_outputs(batch.critic_inputs, batch.action)[..., 0]
    total = error_weight * jnp.square(values - targets).mean(axis=1).sum()
    parts = {"loss/critic": total, "critic/value": values.mean()}
    if regularizer := host.critic_regularizer:
        penalties = [regularizer.penalty(key, critics.scalar(k), batch) for k in range(2)]
        penalty, terms = jax.tree.map(jnp.add, *penalties)
        total, parts = total + penalty, parts | as_losses(terms)
    return total, parts


def update_critics(
    host: DoubleQ,
    key: jax.Array,
    learner: Any,
    batch: Minibatch,
    next_values: jax.Array,
    error_weight: float,
) -> tuple[Any, UpdateReport]:
    """Descends `critic_loss`."""
    loss = functools.partial(critic_loss, host, key, batch, next_values, error_weight)
    critics, parts, skipped = learner.critics.descend(loss, host.make_optimizer())
    return learner.replace(critics=critics), UpdateReport(values=parts, skipped=skipped)


def update_actor(
    host: DoubleQ,
    key: jax.Array,
    learner: Any,
    batch: Minibatch,
    own_loss: Callable[[Any], Penalty],
) -> tuple[Any, UpdateReport]:
    """Descends the host's loss of an actor, with the regulariser's."""

    def loss(actor: Any) -> Penalty:
        total, parts = own_loss(actor)
        parts = {**parts, "loss/actor": total}
        if regularizer := host.actor_regularizer:
            penalty, terms = regularizer.penalty(key, actor.unit_action, batch)
            total, parts = total + penalty, parts | as_losses(terms)
        return total, parts

    actor, state, parts, skipped = host.make_optimizer().descend(
        loss, learner.actor, learner.actor_optimizer_state
    )
    learner = learner.replace(actor=actor, actor_optimizer_state=state)
    return learner, UpdateReport(values=parts, skipped=skipped)


def as_losses(terms: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A plug-in's terms, under their names in the log."""
    return {f"loss/{name}": value for name, value in terms.items()}
