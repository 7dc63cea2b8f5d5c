"""Independent PPO for mean-field games, with and without memory."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import Decision, Metrics, Record, option
from jaxrl.core.metrics import summed
from jaxrl.core.trees import merge_leading_axes
from jaxrl.mean_field import networks
from jaxrl.mean_field.agent_view import IndexedView
from jaxrl.mean_field.game import MeanFieldGame
from jaxrl.mean_field.learner import HEAD_DOC, MEMORY_DOC, Head
from jaxrl.mean_field.model_free import Behaviour, ModelFreeLearner, first_layer
from jaxrl.mean_field.policies import PopulationNetwork
from jaxrl.nn.distributions import Categorical
from jaxrl.nn.networks import Params
from jaxrl.nn.normalizer import Moments
from jaxrl.rl import collector
from jaxrl.rl.collector import EnvSlot, Transition
from jaxrl.rl.on_policy import check_minibatches, estimate_advantages, run_epochs
from jaxrl.rl.policy_gradient import clipped_surrogate_loss, masked_mean, standardize
from jaxrl.rl.updates import Loss, UpdateReport


class IPPOState(Record):
    """Everything that IPPO and recurrent IPPO need to continue."""

    policy: PopulationNetwork
    critic_params: Params
    target_moments: Moments
    """The critic predicts standardised values, as PPO's does."""
    actor_optimizer_state: Any
    critic_optimizer_state: Any


class AgentSamples(Record):
    """A rollout ready for the losses, one row per transition. Values are standardised."""

    observation: Any
    action: jax.Array
    log_prob: jax.Array
    advantage: jax.Array
    value: jax.Array
    value_target: jax.Array
    valid: jax.Array


class IPPO(ModelFreeLearner):
    """PPO for one agent, against a population that plays its policy of the iteration before."""

    name: ClassVar[str] = "ippo"

    head: Head = option("auto", HEAD_DOC)
    num_rollouts: int = option(4, "Rollouts against each frozen population.", minimum=1)
    unroll_length: int = option(32, "Steps of each agent in a rollout.", minimum=1)
    num_epochs: int = option(1, "Passes over each rollout.", minimum=1)
    batch_size: int = option(512, "Transitions in a minibatch; must divide a rollout.", minimum=1)
    gae_lambda: float = option(0.95, "Decay of the advantage trace.", minimum=0, maximum=1)
    clip_epsilon: float = option(0.2, "Half-width of the ratio's and the value's range.", above=0)
    entropy_weight: float = option(0.03, "Weight of the entropy bonus.", minimum=0)

    def validate(self) -> None:
        super().validate()
        check_minibatches(self.num_agents, self.unroll_length, self.batch_size, "num_agents")

    @property
    def steps_per_agent(self) -> int:
        return self.num_rollouts * self.unroll_length

    def init(self, key: jax.Array, problem: MeanFieldGame) -> IPPOState:
        actor_key, critic_key = jax.random.split(key)
        policy = self.new_policy(actor_key, problem, self.head)
        critic_params = self.new_network(critic_key, problem, 1)
        return IPPOState(
            policy=policy,
            critic_params=critic_params,
            target_moments=Moments.create(),
            actor_optimizer_state=self.make_optimizer().init(policy.params),
            critic_optimizer_state=self.make_optimizer().init(critic_params),
        )

    def learn(
        self,
        key: jax.Array,
        view: IndexedView,
        slots: EnvSlot,
        state: IPPOState,
        iteration: jax.Array,
    ) -> tuple[IPPOState, Metrics]:
        update = functools.partial(descend, self.scheduled(iteration), view)

        def improve(carry: tuple[IPPOState, EnvSlot], key: jax.Array) -> tuple[Any, Metrics]:
            (state, slots), (rollout_key, shuffle_key) = carry, jax.random.split(key)
            slots, rollout, rollout_metrics = collector.collect(
                rollout_key, view, behaviour(state.policy, view), slots, self.unroll_length
            )
            state, samples = prepare_samples(self, view, state, rollout)
            state, reports = run_epochs(
                shuffle_key, update, state, samples, self.num_epochs, self.batch_size
            )
            return (state, slots), {**rollout_metrics, **reports.metrics()}

        keys = jax.random.split(key, self.num_rollouts)
        (state, _), metrics = jax.lax.scan(improve, (state, slots), keys)
        return state, summed(metrics)


class RecurrentIPPO(IPPO):
    """IPPO whose actor and critic each remember the public observations."""

    name: ClassVar[str] = "rippo"

    memory_size: int = option(128, MEMORY_DOC, minimum=1)


def behaviour(policy: PopulationNetwork, view: IndexedView) -> Behaviour:
    """Samples the policy, and passes on the action's log-probability."""
    terms_of = first_layer(policy.params, policy, view)

    def decide(key: jax.Array, observation: Any) -> Decision:
        choice = Categorical(logits=policy.logits(terms_of(observation)))
        action = choice.sample(key)
        return Decision(action=action, extras=choice.log_prob(action))

    return Behaviour(decide=decide)


def prepare_samples(
    ippo: IPPO, view: IndexedView, state: IPPOState, rollout: Transition
) -> tuple[IPPOState, AgentSamples]:
    """Estimates advantages, and adds the value targets to their running statistics."""
    terms_of = first_layer(state.critic_params, state.policy, view)
    # A step leads to the next row's observation, unless its episode ends and needs no value.
    visited = jax.tree.map(
        lambda x, later: jnp.concatenate([x, later[-1:]]),
        rollout.observation,
        rollout.next_observation,
    )
    outputs = jax.lax.map(lambda x: networks.outputs(state.critic_params, terms_of(x)), visited)
    values = state.target_moments.denormalize(outputs[..., 0])
    rollout = rollout.replace(valid=rollout.valid & _successor_is_known(rollout))
    advantages, targets = estimate_advantages(
        rollout, values[:-1], values[1:], view.gamma, ippo.gae_lambda
    )
    samples = merge_leading_axes(
        AgentSamples(
            observation=rollout.observation,
            action=rollout.action,
            log_prob=rollout.extras,
            advantage=advantages,
            value=outputs[:-1, :, 0],
            value_target=targets,
            valid=rollout.valid,
        )
    )
    moments = state.target_moments.update(samples.value_target, samples.valid)
    samples = samples.replace(value_target=moments.normalize(samples.value_target))
    return state.replace(target_moments=moments), samples


def _successor_is_known(rollout: Transition) -> jax.Array:
    """The row of a dropped step is blank, so the step before it has no value to lean on."""
    next_is_valid = jnp.concatenate([rollout.valid[1:], jnp.ones_like(rollout.valid[:1])])
    return rollout.terminated | next_is_valid


def losses(
    ippo: IPPO,
    view: IndexedView,
    policy: PopulationNetwork,
    critic_params: Params,
    batch: AgentSamples,
) -> Loss:
    """The sum of the actor's and the critic's loss, which share no weights, and their parts."""
    actor_terms, critic_terms = (
        first_layer(params, policy, view)(batch.observation)
        for params in (policy.params, critic_params)
    )
    choice = Categorical(logits=policy.logits(actor_terms))
    values = networks.outputs(critic_params, critic_terms)[:, 0]
    clipped = batch.value + (values - batch.value).clip(-ippo.clip_epsilon, ippo.clip_epsilon)
    errors = jnp.maximum(abs(values - batch.value_target), abs(clipped - batch.value_target))
    per_sample = {
        "loss/policy": clipped_surrogate_loss(
            log_ratios=jnp.where(batch.valid, choice.log_prob(batch.action) - batch.log_prob, 0),
            advantages=standardize(batch.advantage, batch.valid),
            clip_epsilon=ippo.clip_epsilon,
        ),
        "loss/value": 0.5 * errors**2,
        "policy/entropy": choice.entropy(),
    }
    parts = {name: masked_mean(x, batch.valid) for name, x in per_sample.items()}
    total = parts["loss/policy"] - ippo.entropy_weight * parts["policy/entropy"]
    return total + parts["loss/value"], parts


def descend(
    ippo: IPPO, view: IndexedView, state: IPPOState, batch: AgentSamples
) -> tuple[IPPOState, UpdateReport]:
    """One step on both losses, each with its own optimiser."""
    policy, optimizer = state.policy, ippo.make_optimizer()
    (actor_gradients, critic_gradients), parts = jax.grad(
        lambda actor, critic: losses(ippo, view, policy.replace(params=actor), critic, batch),
        argnums=(0, 1),
        has_aux=True,
    )(policy.params, state.critic_params)
    actor, actor_optimizer_state, actor_skipped = optimizer.update(
        policy.params, actor_gradients, state.actor_optimizer_state
    )
    critic, critic_optimizer_state, critic_skipped = optimizer.update(
        state.critic_params, critic_gradients, state.critic_optimizer_state
    )
    state = state.replace(
        policy=policy.replace(params=actor),
        critic_params=critic,
        actor_optimizer_state=actor_optimizer_state,
        critic_optimizer_state=critic_optimizer_state,
    )
    return state, UpdateReport(values=parts, skipped=actor_skipped | critic_skipped)
