"""Deep Q-learning (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016)."""

from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import ConfigError, Decision, Discrete, Environment, Policy, option
from jaxrl.nn import networks
from jaxrl.rl.actors import NetworkPolicy
from jaxrl.rl.algorithm import check_observed
from jaxrl.rl.experience import Minibatch
from jaxrl.rl.off_policy import OffPolicyState
from jaxrl.rl.q_learning import EpsilonGreedy, QLearning, QNetworks, of_action
from jaxrl.rl.updates import Loss, UpdateReport

_LOSSES = {"huber": optax.huber_loss, "squared": optax.l2_loss}


class QPolicy(NetworkPolicy):
    """Takes the action of the highest value. It never samples."""

    action_space: Discrete

    def q_values(self, inputs: Any) -> jax.Array:
        """The value of each action, for one normalised observation."""
        return self.outputs(inputs)

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        values = self.q_values(self.normalizer(observation))
        return Decision(action=values.argmax().astype(jnp.int32))


class DQN(QLearning):
    """Q-learning with a network, replay and a target network, for discrete actions."""

    name: ClassVar[str] = "dqn"

    double_q: bool = option(
        True, "The online network picks the next action that the target values."
    )
    loss: Literal["huber", "squared"] = option(
        "squared", "Of the TD error: squared, or huber, which is linear beyond 1."
    )
    target_period: int = option(
        1, "Updates between moves of the target. With polyak_rate=1, a move is a copy.", minimum=1
    )
    max_grad_norm: float = option(10.0, "Limit on the norm of the whole gradient.", above=0)

    def check(self, problem: Environment) -> None:
        check_observed(problem, self.critic_keys)
        if not isinstance(problem.action_space, Discrete):
            raise ConfigError(
                f"DQN needs discrete actions, and those of {problem.name} are continuous. "
                "SAC, TD3 and PPO take those."
            )

    def init_learner(self, key: jax.Array, observation: Any, action_space: Discrete) -> QNetworks:
        normalizer = self.normalizer(observation, self.critic_keys)
        inputs, size = normalizer(observation), action_space.size
        online = QPolicy(
            network=self.critic,
            params=networks.init_with_output(self.critic, key, inputs, size, gain=0.1),
            normalizer=normalizer,
            action_space=action_space,
        )
        return QNetworks.create(online, self.make_optimizer())

    def explorer(self, problem: Environment, state: OffPolicyState, iteration: jax.Array) -> Policy:
        return EpsilonGreedy(greedy=state.learner.online, epsilon=self.epsilon(iteration))

    def update(
        self, key: jax.Array, learner: QNetworks, batch: Minibatch, count: jax.Array
    ) -> tuple[QNetworks, UpdateReport]:
        targets = self.td_targets(learner, batch)

        def loss(online: QPolicy) -> Loss:
            values = of_action(jax.vmap(online.q_values)(batch.critic_inputs), batch.action)
            total = jnp.mean(_LOSSES[self.loss](values, targets))
            return total, {"loss/critic": total, "critic/value": values.mean()}

        learner, report = learner.descend(loss, self.make_optimizer())
        rate = jnp.where((count + 1) % self.target_period == 0, self.polyak_rate, 0)
        return learner.track(rate), report

    def td_targets(self, learner: QNetworks, batch: Minibatch) -> jax.Array:
        """r + γ (1 - terminated) Q̄(s', a*), where a* is greedy in Q, or without `double_q` in Q̄."""
        valued = jax.vmap(learner.target.q_values)(batch.next_critic_inputs)
        ranked = valued
        if self.double_q:
            ranked = jax.vmap(learner.online.q_values)(batch.next_critic_inputs)
        return batch.reward + batch.discount * of_action(valued, ranked.argmax(axis=1))
