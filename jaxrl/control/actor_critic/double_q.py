"""What SAC and TD3 share: clipped double Q-learning, and the slots for regularisers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.control.actor_critic.critic_geometry import geometry_metrics
from jaxrl.control.actor_critic.regularizers import ActorRegularizer, CriticRegularizer
from jaxrl.core import Metrics, extrema, option, warning_log
from jaxrl.core.environment import abstract_key
from jaxrl.rl.actor_critic import ActorCritic, OffPolicyActorCritic
from jaxrl.rl.algorithm import blank_observation
from jaxrl.rl.critics import ActionValues
from jaxrl.rl.evaluation import EpisodeResult
from jaxrl.rl.experience import Minibatch
from jaxrl.rl.updates import Loss, UpdateReport

Learner = TypeVar("Learner", bound=ActorCritic)


class DoubleQ(OffPolicyActorCritic):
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
            observation = blank_observation(problem)
            critics = self.init_critics(key, observation, problem.action_space.size).online
            action = jnp.zeros(problem.action_space.size, jnp.float32)
            regularizer.check(critics.scalar(0), critics.normalizer(observation), action)

        jax.eval_shape(check_critic, abstract_key())

    def check_start(self, problem: Any, policy: Any, options: Mapping[str, Any]) -> None:
        if not options:
            warning_log.show(
                f"A policy holds no critics, and the actor of {self.label} follows its new ones, "
                "so its score may fall until they are accurate. Start from the run if you have it."
            )

    def diagnose(
        self, keys: jax.Array, problem: Any, learner: ActorCritic, episodes: EpisodeResult
    ) -> Metrics:
        critics = learner.critics.online
        inputs = critics.normalizer(episodes.trace.observation)
        actions = problem.action_space.to_unit(episodes.trace.action)
        return geometry_metrics(critics.scalar(0), inputs, actions, episodes.valid_steps)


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
) -> Loss:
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
    learner: Learner,
    batch: Minibatch,
    next_values: jax.Array,
    error_weight: float,
) -> tuple[Learner, UpdateReport]:
    """Descends `critic_loss`."""
    loss = functools.partial(critic_loss, host, key, batch, next_values, error_weight)
    return learner.descend_critics(loss, host.make_optimizer())


def update_actor(
    host: DoubleQ,
    key: jax.Array,
    learner: Learner,
    batch: Minibatch,
    own_loss: Callable[[Any], Loss],
) -> tuple[Learner, UpdateReport]:
    """Descends the host's loss of an actor, with the regulariser's."""

    def loss(actor: Any) -> Loss:
        total, parts = own_loss(actor)
        parts = {**parts, "loss/actor": total}
        if regularizer := host.actor_regularizer:
            penalty, terms = regularizer.penalty(key, actor.unit_action, batch)
            total, parts = total + penalty, parts | as_losses(terms)
        return total, parts

    return learner.descend_actor(loss, host.make_optimizer())


def as_losses(terms: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A plug-in's terms, under their names in the log."""
    return {f"loss/{name}": value for name, value in terms.items()}
