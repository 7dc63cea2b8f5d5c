"""Deep Munchausen online mirror descent (Laurière et al., 2022)."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Decision, Metrics, Record, option, planned, trees
from jaxrl.core.metrics import summed
from jaxrl.mean_field import networks
from jaxrl.mean_field.agent_view import IndexedView
from jaxrl.mean_field.game import MeanFieldGame
from jaxrl.mean_field.model_free import Behaviour, ModelFreeLearner, first_layer
from jaxrl.mean_field.policies import PopulationNetwork
from jaxrl.nn.networks import Params
from jaxrl.nn.optimizer_options import falling_share
from jaxrl.rl.collector import EnvSlot
from jaxrl.rl.experience import Experience, Minibatch
from jaxrl.rl.off_policy import OffPolicyLoop, OffPolicyState
from jaxrl.rl.q_learning import epsilon_greedy, of_action
from jaxrl.rl.replay import Replay
from jaxrl.rl.updates import Loss, UpdateReport

_MIN_PROBABILITY = 1e-6


class MOMDState(Record):
    """Everything that M-OMD needs to continue. Its replay lasts for one iteration only."""

    policy: PopulationNetwork
    """Its network is Q."""
    target_params: Params
    optimizer_state: Any

    def inputs(self, observations: Any) -> tuple[Any, Any]:
        """Q takes an agent's observations as they are."""
        return observations, observations


class MOMD(ModelFreeLearner):
    """Q-learning whose softmax takes one step of mirror descent in each iteration."""

    name: ClassVar[str] = "momd"

    num_updates: int = option(32, "Gradient steps against each frozen population.", minimum=1)
    unroll_length: int = option(4, "Steps of each agent between gradient steps.", minimum=1)
    batch_size: int = option(512, "Transitions in a minibatch.", minimum=1)
    replay_size: int = option(300_000, "The most transitions to keep.", minimum=1)
    warmup_steps: int = option(2048, "Transitions before an iteration's first update.", minimum=0)
    target_period: int = option(8, "Gradient steps between copies to the target.", minimum=1)
    temperature: float = option(0.01, "τ: the policy is softmax(Q / τ).", above=0)
    munchausen_weight: float = option(
        0.9, "α: weight of the last policy's log-probability.", minimum=0, maximum=1
    )
    reward_scale: float = option(1.0, "Multiplies the rewards that Q learns from.", above=0)
    exploration_iterations: float = option(
        planned(100.0, iterations=200),
        "Iterations over which the share of random actions falls from 1.",
        minimum=0,
    )
    final_epsilon: float = option(0.1, "The final share of random actions.", minimum=0, maximum=1)
    starts_trained: bool = option(
        False, "Explore with `final_epsilon` from the start. `init_from` sets it."
    )

    def validate(self) -> None:
        super().validate()
        if self.replay_size < (rollout := self.num_agents * self.unroll_length):
            raise ConfigError(
                f"replay_size={self.replay_size} must hold num_agents * unroll_length = {rollout}."
            )

    @property
    def warmup_rollouts(self) -> int:
        """The rollouts that come before the one that the first update follows."""
        return max(self.warmup_steps - 1, 0) // (self.num_agents * self.unroll_length)

    @property
    def steps_per_agent(self) -> int:
        return (self.warmup_rollouts + self.num_updates) * self.unroll_length

    def for_fine_tuning(self) -> Self:
        return self.replace(starts_trained=True)

    def budget_warning(self, iterations: int) -> str | None:
        if self.starts_trained or iterations >= self.exploration_iterations:
            return None
        return "The budget ends before exploration_iterations, so many actions stay random."

    def init(self, key: jax.Array, problem: MeanFieldGame) -> MOMDState:
        policy = self.new_policy(key, problem, "categorical")
        return MOMDState(
            policy=policy.replace(temperature=jnp.asarray(self.temperature, jnp.float32)),
            target_params=policy.params,
            optimizer_state=self.make_optimizer().init(policy.params),
        )

    def learn(
        self,
        key: jax.Array,
        view: IndexedView,
        slots: EnvSlot,
        state: MOMDState,
        iteration: jax.Array,
    ) -> tuple[MOMDState, Metrics]:
        loop = MirrorDescentStep(self, view, state.policy, iteration)
        agent = jax.tree.map(lambda x: x[0], slots.episode.observation)
        capacity = min(self.replay_size, self.steps_per_iteration)
        replay = Replay.create(Experience.blank(agent, view.action_space), capacity)
        rollouts = self.warmup_rollouts + self.num_updates
        end, metrics = jax.lax.scan(
            lambda inner, now: loop.step(now[0], view, inner, now[1]),
            OffPolicyState(learner=state, replay=replay, slots=slots),
            (jax.random.split(key, rollouts), jnp.arange(rollouts, dtype=jnp.int32)),
        )
        return end.learner, summed(metrics)


class MirrorDescentStep(OffPolicyLoop):
    """One iteration of M-OMD: Q-learning against a frozen population, tied to the last policy."""

    warms_up_briefly: ClassVar[bool] = True  # The GPU's preset warms up for 1 rollout of 51.

    def __init__(
        self, momd: MOMD, view: IndexedView, last_policy: PopulationNetwork, iteration: jax.Array
    ) -> None:
        self.momd, self.view, self.last_policy = momd.scheduled(iteration), view, last_policy
        self.unroll_length, self.batch_size = momd.unroll_length, momd.batch_size
        self.num_updates, self.gamma = 1, view.gamma
        span = 0.0 if momd.starts_trained else momd.exploration_iterations
        self.epsilon = falling_share(iteration, span, momd.final_epsilon)
        # The updates of earlier iterations, modulo the period, so that no count overflows.
        period = momd.target_period
        self.earlier_updates = iteration % period * (momd.num_updates % period)

    @property
    def warmup_iterations(self) -> int:
        return self.momd.warmup_rollouts + 1

    def update_keys(self, key: jax.Array) -> jax.Array:
        return key[None, None]

    def explorer(self, problem: Any, state: OffPolicyState, iteration: jax.Array) -> Behaviour:
        policy = state.learner.policy
        terms_of = first_layer(policy.params, policy, self.view)

        def decide(key: jax.Array, observation: Any) -> Decision:
            draws = jax.random.uniform(key, (2,))
            best = policy.logits(terms_of(observation)).argmax()
            action = epsilon_greedy(draws, best, policy.num_actions, self.epsilon)
            return Decision(action=action, extras=action.astype(jnp.int32))

        return Behaviour(decide=decide)

    def update(
        self, key: jax.Array, learner: MOMDState, batch: Minibatch, count: jax.Array
    ) -> tuple[MOMDState, UpdateReport]:
        momd, now, after = self.momd, batch.critic_inputs, batch.next_critic_inputs
        targets = munchausen_targets(
            rewards=momd.reward_scale * batch.reward,
            discounts=batch.discount,
            probabilities=of_action(self._last_probabilities(now), batch.action),
            next_probabilities=self._last_probabilities(after),
            next_action_values=self._action_values(learner.target_params, after),
            temperature=momd.temperature,
            munchausen_weight=momd.munchausen_weight,
        )

        def loss(policy: PopulationNetwork) -> Loss:
            values = of_action(self._action_values(policy.params, now), batch.action)
            error = jnp.square(values - targets).mean()
            return error, {"loss/value": error}

        policy, optimizer_state, values, skipped = momd.make_optimizer().descend(
            loss, learner.policy, learner.optimizer_state
        )
        is_due = (self.earlier_updates + count + 1) % momd.target_period == 0
        target = trees.select(is_due, policy.params, learner.target_params)
        learner = MOMDState(policy=policy, target_params=target, optimizer_state=optimizer_state)
        return learner, UpdateReport(values=values, skipped=skipped)

    def _action_values(self, params: Params, agents: Any) -> jax.Array:
        return networks.outputs(params, first_layer(params, self.last_policy, self.view)(agents))

    def _last_probabilities(self, agents: Any) -> jax.Array:
        values = self._action_values(self.last_policy.params, agents)
        return jax.nn.softmax(values / self.momd.temperature)


def munchausen_targets(
    *,
    rewards: jax.Array,
    discounts: jax.Array,
    probabilities: jax.Array,
    next_probabilities: jax.Array,
    next_action_values: jax.Array,
    temperature: Any,
    munchausen_weight: Any,
) -> jax.Array:
    """With the last policy's probabilities of the action taken, and of every next action:

    y = r + α τ log π(a|s) + discount Σ_a' π(a'|s') [Q(s',a') - τ log π(a'|s')]
    """

    def scaled_log(probabilities: jax.Array) -> jax.Array:
        return jnp.log(jnp.maximum(probabilities, _MIN_PROBABILITY)) * temperature

    later = (next_probabilities * (next_action_values - scaled_log(next_probabilities))).sum(-1)
    bonus = munchausen_weight * scaled_log(probabilities)
    return jax.lax.stop_gradient(rewards + bonus + discounts * later)
