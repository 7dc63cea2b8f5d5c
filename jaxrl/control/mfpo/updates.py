"""The steps of one MFPO update."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl.control.flows.paths import estimate_divergence, interpolate, mean_flow_residual
from jaxrl.control.mfpo.boltzmann import blended_velocity, gaussian_proposal, policy_log_weights
from jaxrl.control.mfpo.categorical_values import expected_value, soft_target
from jaxrl.control.mfpo.flow_policy import CategoricalValues, DivergenceNetwork, FlowActor
from jaxrl.control.mfpo.options import MFPOOptions
from jaxrl.core import Record
from jaxrl.core.batching import map_in_pieces
from jaxrl.core.random_streams import normal
from jaxrl.rl.actor_critic import ActorCritic
from jaxrl.rl.critics import ActionValues
from jaxrl.rl.experience import Minibatch
from jaxrl.rl.return_range import ReturnRange
from jaxrl.rl.temperature import Temperature
from jaxrl.rl.updates import Loss, UpdateReport

_TIME_LOGIT_MEAN = -0.4
# The estimators divide by t and by 1 - t.
_TIME_MARGIN = 1e-3


class MFPOLearner(ActorCritic):
    """MFPO's networks and optimisers."""

    divergence: DivergenceNetwork | None
    divergence_optimizer_state: Any
    temperature: Temperature
    returns: ReturnRange | None = None
    """What the support follows, unless both of its ends are fixed."""
    support: jax.Array | None = None
    """Its lowest and highest atom, in that case."""


class FlowQuery(Record):
    """Where a row trains a field: the point x at time t, and a jump of length h."""

    x: jax.Array
    t: jax.Array
    h: jax.Array


class VelocityTargets(Record):
    """The velocity that the actor should have at each query."""

    query: FlowQuery
    velocity: jax.Array
    sample_sizes: dict[str, jax.Array]
    """The effective sample size of each proposal."""


def atoms_of(mfpo: MFPOOptions, learner: MFPOLearner) -> jax.Array:
    """The returns that the critics' outputs stand for."""
    ends: Any = (mfpo.min_value, mfpo.max_value) if learner.support is None else learner.support
    return jnp.linspace(ends[0], ends[1], mfpo.num_atoms, dtype=jnp.float32)


def values_of(mfpo: MFPOOptions, learner: MFPOLearner, critics: ActionValues) -> CategoricalValues:
    """Q, as the options define it."""
    atoms = atoms_of(mfpo, learner)
    return CategoricalValues(critics=critics, atoms=atoms, take_lower=mfpo.clipped_double_q)


def sample_actions(
    key: jax.Array, learner: MFPOLearner, inputs: Any, count: int
) -> tuple[jax.Array, jax.Array]:
    """Actions and their log-densities, with the axes [row, sample]."""
    shape = (len(jax.tree.leaves(inputs)[0]), count, learner.actor.action_space.size)
    sample = functools.partial(learner.actor.sample, divergence=learner.divergence)
    noise = normal(key, shape, jnp.float32)
    actions, log_probs = map_in_pieces(
        jax.vmap(sample, (None, 0)), inputs, noise, examples_per_row=count
    )
    return actions, log_probs


def backup_rows(key: jax.Array, learner: MFPOLearner, batch: Minibatch) -> dict[str, jax.Array]:
    """What `soft_target` takes of each row."""
    actions, log_probs = sample_actions(key, learner, batch.next_actor_inputs, 1)
    next_logits = learner.critics.target.batch_outputs(batch.next_critic_inputs, actions[:, 0])
    return {
        "next_logits": next_logits.swapaxes(0, 1),
        "reward": batch.reward,
        "discount": batch.discount,
        "entropy_bonus": -learner.temperature.value * log_probs[:, 0],
    }


def update_critics(
    mfpo: MFPOOptions, key: jax.Array, learner: MFPOLearner, batch: Minibatch
) -> tuple[MFPOLearner, UpdateReport]:
    """A cross-entropy step towards the soft target, after which the targets move."""
    atoms, rows = atoms_of(mfpo, learner), backup_rows(key, learner, batch)
    targets, outside = jax.vmap(
        lambda row: soft_target(**row, atoms=atoms, take_lower=mfpo.clipped_double_q)
    )(rows)
    below, above = outside.mean(axis=0)

    def loss(critics: ActionValues) -> Loss:
        logits = critics.batch_outputs(batch.critic_inputs, batch.action)
        total = optax.softmax_cross_entropy(logits, targets).mean(axis=1).sum()
        return total, {
            "loss/critic": total,
            "critic/value": expected_value(logits, atoms).mean(),
            "critic/mass_below_support": below,
            "critic/mass_above_support": above,
        }

    learner, report = learner.descend_critics(loss, mfpo.make_optimizer())
    return learner.track_critics(mfpo.polyak_rate), report


def draw_queries(mfpo: MFPOOptions, key: jax.Array, actions: jax.Array) -> FlowQuery:
    """A logit-normal pair of times for each action, and the action noised to the later one."""
    time_key, noise_key = jax.random.split(key)
    logits = _TIME_LOGIT_MEAN + normal(time_key, (2, len(actions)), actions.dtype)
    times = jax.nn.sigmoid(logits).clip(_TIME_MARGIN, 1 - _TIME_MARGIN)
    t, end = times.max(axis=0), times.min(axis=0)
    jumps = jnp.arange(len(t)) >= jnp.floor(mfpo.instantaneous_share * len(t))
    noise = normal(noise_key, actions.shape, actions.dtype)
    h = jnp.where(jumps & mfpo.average_velocity, t - end, 0)
    return FlowQuery(x=interpolate(actions, noise, t[:, None]), t=t, h=h)


def velocity_targets(
    mfpo: MFPOOptions,
    key: jax.Array,
    learner: MFPOLearner,
    batch: Minibatch,
    actions: jax.Array,
    log_probs: jax.Array,
) -> VelocityTargets:
    """Estimates the velocity towards exp(Q / α), given the policy's [row, sample] actions."""
    query_key, proposal_key = jax.random.split(key)
    query = draw_queries(mfpo, query_key, actions[:, 0])
    q = jax.vmap(values_of(mfpo, learner, learner.critics.online), (None, 0))
    names = ["policy", "gaussian"] if mfpo.proposal == "both" else [mfpo.proposal]

    def estimate(key: jax.Array, inputs: Any, query: FlowQuery, own: Any) -> tuple[Any, Any]:
        x, t = query.x, query.t
        drawn = gaussian_proposal(key, x=x, t=t, count=mfpo.gaussian_samples)
        samples = [own[0] if name == "policy" else drawn for name in names]
        scaled_values = q(inputs, jnp.concatenate(samples)) / learner.temperature.value
        log_weights = jnp.split(scaled_values, [len(one) for one in samples[:-1]])
        if "policy" in names:
            log_weights[0] = policy_log_weights(
                x=x, t=t, actions=own[0], scaled_values=log_weights[0], log_probs=own[1]
            )
        velocity, sizes = blended_velocity(x=x, t=t, actions=samples, log_weights=log_weights)
        return velocity, dict(zip(names, sizes, strict=True))

    keys = jax.random.split(proposal_key, len(actions))
    rows = keys, batch.critic_inputs, query, (actions, log_probs)
    samples_per_row = actions.shape[1] + mfpo.gaussian_samples
    velocity, sizes = map_in_pieces(estimate, *rows, examples_per_row=samples_per_row)
    return VelocityTargets(query=query, velocity=velocity, sample_sizes=sizes)


def update_actor(
    mfpo: MFPOOptions, learner: MFPOLearner, batch: Minibatch, targets: VelocityTargets
) -> tuple[MFPOLearner, UpdateReport]:
    """Regresses the average velocity by the MeanFlow identity."""
    sizes = {f"proposal/{name}_ess": x.mean() for name, x in targets.sample_sizes.items()}

    def loss(actor: FlowActor) -> Loss:
        def residual(inputs: Any, query: FlowQuery, velocity: jax.Array) -> jax.Array:
            return mean_flow_residual(
                actor.velocity(inputs), **vars(query), velocity=velocity, instantaneous=velocity
            )

        residuals = jax.vmap(residual)(batch.actor_inputs, targets.query, targets.velocity)
        total = jnp.square(residuals).mean()
        return total, {**sizes, "loss/actor": total}

    return learner.descend_actor(loss, mfpo.make_optimizer())


def update_divergence(
    mfpo: MFPOOptions, key: jax.Array, learner: MFPOLearner, batch: Minibatch, actions: jax.Array
) -> tuple[MFPOLearner, UpdateReport]:
    """Regresses the average divergence of the actor's own velocity, by the same identity."""
    if learner.divergence is None:
        return learner, UpdateReport(values={}, skipped=jnp.array(False))
    query_key, probe_key = jax.random.split(key)
    queries = draw_queries(mfpo, query_key, actions)
    shape = (len(actions), mfpo.divergence_probes, actions.shape[1])
    probes = normal(probe_key, shape, actions.dtype)

    def loss(network: DivergenceNetwork) -> tuple[jax.Array, jax.Array]:
        def residual(inputs: Any, query: FlowQuery, probes: jax.Array) -> jax.Array:
            u, no_jump = learner.actor.velocity(inputs), jnp.zeros_like(query.t)
            velocity, trace = estimate_divergence(lambda x: u(x, query.t, no_jump), query.x, probes)
            return mean_flow_residual(
                network.field(inputs), **vars(query), velocity=velocity, instantaneous=trace
            )

        return (jnp.square(jax.vmap(residual)(batch.actor_inputs, queries, probes)).mean(),) * 2

    divergence, state, total, skipped = mfpo.make_optimizer().descend(
        loss, learner.divergence, learner.divergence_optimizer_state
    )
    learner = learner.replace(divergence=divergence, divergence_optimizer_state=state)
    return learner, UpdateReport(values={"loss/divergence": total}, skipped=skipped)
