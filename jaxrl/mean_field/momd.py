"""Deep Munchausen online mirror descent (Laurière et al., 2022)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import host_waits, trees
from jaxrl.core.config import option, planned
from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Faults, Metrics, finite_mean, summed
from jaxrl.core.policy import Decision
from jaxrl.core.record import Record
from jaxrl.mean_field import networks
from jaxrl.mean_field.agent_view import IndexedView
from jaxrl.mean_field.game import MeanFieldGame
from jaxrl.mean_field.model_free import Behaviour, ModelFreeLearner, first_layer
from jaxrl.mean_field.policies import PopulationNetwork
from jaxrl.nn.networks import Params
from jaxrl.nn.optimizer_options import falling_share
from jaxrl.rl import collector
from jaxrl.rl.collector import EnvSlot, Transition
from jaxrl.rl.policy_gradient import masked_mean
from jaxrl.rl.replay import Replay

_MIN_PROBABILITY = 1e-6


class MOMDState(Record):
    """Everything that M-OMD needs to continue. Its replay lasts for one iteration only."""

    policy: PopulationNetwork
    """Its network is Q."""
    target_params: Params
    optimizer_state: Any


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
    final_epsilon: float = option(0.1, "That share afterwards.", minimum=0, maximum=1)

    def validate(self) -> None:
        super().validate()
        if self.replay_size < (rollout := self.num_agents * self.unroll_length):
            raise ConfigError(
                f"replay_size={self.replay_size} must hold num_agents * unroll_length = {rollout}."
            )

    @property
    def _warmup_rollouts(self) -> int:
        """The rollouts that come before the one that the first update follows."""
        return max(self.warmup_steps - 1, 0) // (self.num_agents * self.unroll_length)

    @property
    def steps_per_agent(self) -> int:
        return (self._warmup_rollouts + self.num_updates) * self.unroll_length

    def budget_warning(self, iterations: int) -> str | None:
        if iterations >= self.exploration_iterations:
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
        last_policy, epsilon = state.policy, exploration_share(self, iteration)

        def collect(key: jax.Array, policy: PopulationNetwork, slots: EnvSlot) -> tuple[Any, ...]:
            explorer = epsilon_greedy(policy, view, epsilon)
            slots, rollout, metrics = collector.collect(
                key, view, explorer, slots, self.unroll_length
            )
            return slots, trees.merge_leading_axes(rollout), metrics

        def act_and_learn(carry: Any, inputs: Any) -> tuple[Any, Metrics]:
            (state, slots, replay), (key, index) = carry, inputs
            rollout_key, batch_key = jax.random.split(key)
            slots, rows, rollout_metrics = collect(rollout_key, state.policy, slots)
            replay = replay.add(rows, rows.valid)
            batch = replay.sample(batch_key, self.batch_size)
            branches = (
                lambda: update(self, view, state, last_policy, batch, iteration, index),
                lambda: (state, _update_metrics(jnp.zeros(0), jnp.zeros(0, bool))),
            )
            if host_waits.branches_wait():  # The GPU's preset warms up for 1 rollout of 51.
                state, update_metrics = trees.select(index >= 0, *(x() for x in branches))
            else:
                state, update_metrics = jax.lax.cond(index >= 0, *branches)
            return (state, slots, replay), {**rollout_metrics, **update_metrics}

        rows = jax.eval_shape(collect, key, last_policy, slots)[1]
        example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)
        replay = Replay.create(example, min(self.replay_size, self.steps_per_iteration))
        indices = jnp.arange(-self._warmup_rollouts, self.num_updates)
        (state, _, _), metrics = jax.lax.scan(
            act_and_learn, (state, slots, replay), (jax.random.split(key, len(indices)), indices)
        )
        return state, summed(metrics)

    def policy(self, state: MOMDState) -> PopulationNetwork:
        return state.policy


def munchausen_targets(
    *,
    rewards: jax.Array,
    terminated: jax.Array,
    probabilities: jax.Array,
    next_probabilities: jax.Array,
    next_action_values: jax.Array,
    gamma: Any,
    temperature: Any,
    munchausen_weight: Any,
) -> jax.Array:
    """With the last policy's probabilities of the action taken, and of every next action:

    y = r + α τ log π(a|s) + γ (1 - terminated) Σ_a' π(a'|s') [Q(s',a') - τ log π(a'|s')]
    """

    def scaled_log(probabilities: jax.Array) -> jax.Array:
        return jnp.log(jnp.maximum(probabilities, _MIN_PROBABILITY)) * temperature

    later = (next_probabilities * (next_action_values - scaled_log(next_probabilities))).sum(-1)
    bonus = munchausen_weight * scaled_log(probabilities)
    return jax.lax.stop_gradient(rewards + bonus + gamma * jnp.where(terminated, 0.0, later))


def exploration_share(momd: MOMD, iteration: jax.Array) -> jax.Array:
    """The probability of a random action."""
    return falling_share(iteration, momd.exploration_iterations, momd.final_epsilon)


def epsilon_greedy(policy: PopulationNetwork, view: IndexedView, epsilon: jax.Array) -> Behaviour:
    """Mostly the action of the highest value."""
    terms_of = first_layer(policy.params, policy, view)

    def decide(key: jax.Array, observation: Any) -> Decision:
        coin, die = jax.random.uniform(key, (2,))
        greedy = policy.logits(terms_of(observation)).argmax()
        random = (die * policy.num_actions).astype(greedy.dtype)
        return Decision(action=jnp.where(coin < epsilon, random, greedy))

    return Behaviour(decide=decide)


def update(
    momd: MOMD,
    view: IndexedView,
    state: MOMDState,
    last_policy: PopulationNetwork,
    batch: Transition,
    iteration: jax.Array,
    index: jax.Array,
) -> tuple[MOMDState, Metrics]:
    """An iteration's gradient step number `index`, and the target's copy if it is due."""

    def action_values(params: Params, observation: Any) -> jax.Array:
        return networks.outputs(params, first_layer(params, last_policy, view)(observation))

    def last_probabilities(observation: Any) -> jax.Array:
        return jax.nn.softmax(action_values(last_policy.params, observation) / momd.temperature)

    def of_action(table: jax.Array) -> jax.Array:
        return table.sum(-1, where=jax.nn.one_hot(batch.action, table.shape[-1], dtype=bool))

    targets = munchausen_targets(
        rewards=momd.reward_scale * batch.reward,
        terminated=batch.terminated,
        probabilities=of_action(last_probabilities(batch.observation)),
        next_probabilities=last_probabilities(batch.next_observation),
        next_action_values=action_values(state.target_params, batch.next_observation),
        gamma=view.gamma,
        temperature=momd.temperature,
        munchausen_weight=momd.munchausen_weight,
    )

    def loss(params: Params) -> jax.Array:
        errors = of_action(action_values(params, batch.observation)) - targets
        return masked_mean(errors**2, batch.valid)

    error, gradients = jax.value_and_grad(loss)(state.policy.params)
    params, optimizer_state, skipped = momd.descend(
        state.policy.params, gradients, state.optimizer_state, iteration
    )
    period = momd.target_period
    is_due = (iteration % period * (momd.num_updates % period) + index + 1) % period == 0
    state = MOMDState(
        policy=state.policy.replace(params=params),
        target_params=trees.select(is_due, params, state.target_params),
        optimizer_state=optimizer_state,
    )
    return state, _update_metrics(error[None], skipped[None])


def _update_metrics(errors: jax.Array, skipped: jax.Array) -> Metrics:
    return {
        "loss/value": finite_mean(errors),
        "nonfinite/updates": Faults(count=skipped.sum(), attempts=jnp.asarray(skipped.size)),
    }
