"""Fits the atoms of MFPO's critics to the task's returns, and measures what they clip."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.control.mfpo import updates
from jaxrl.control.mfpo.categorical_values import resample_logits
from jaxrl.control.mfpo.options import MFPOOptions
from jaxrl.control.mfpo.updates import MFPOLearner
from jaxrl.core import Environment, Metrics, trees
from jaxrl.rl import return_range
from jaxrl.rl.collector import Transition
from jaxrl.rl.off_policy import OffPolicyState
from jaxrl.rl.return_range import ReturnRange

# For each dimension of the action. The flow's noise has 1.42, and a trained policy far less.
_LARGEST_ENTROPY = 1.5
# The temperature changes at every update, and the atoms should not.
_SLACK, _WIDEST = 1.5, 2.0
# Untrained critics spread their mass evenly, which alone can push a few atoms past an end.
_STRAY_MASS, _STRAY_ATOMS = 0.05, 3


def support_for(mfpo: MFPOOptions, returns: ReturnRange, margin: jax.Array) -> jax.Array:
    """The lowest and the highest atom, with a margin for the entropy's part of the values."""
    low, high = returns.ends
    low = jnp.minimum(low, low if mfpo.max_value is None else mfpo.max_value) - margin
    high = jnp.maximum(high, high if mfpo.min_value is None else mfpo.min_value) + margin
    fixed = mfpo.min_value, mfpo.max_value
    ends = [x if own is None else own for x, own in zip((low, high), fixed, strict=True)]
    return jnp.array(ends, jnp.float32)


def follow_returns(
    mfpo: MFPOOptions,
    env: Environment,
    learner: MFPOLearner,
    rollout: Transition,
    iteration: jax.Array,
) -> MFPOLearner:
    """Moves the atoms to hold a rollout's returns, and keeps what the critics have learnt."""
    if learner.returns is None or (old := learner.support) is None:
        return learner
    critics, has_learnt = learner.critics, iteration >= max(mfpo.warmup_iterations, 1)
    if mfpo.starts_trained:
        has_learnt |= learner.returns.reach.any()
    q = jax.vmap(jax.vmap(updates.values_of(mfpo, learner, critics.online)))
    # Repeating the last action stands in for sampling the next.
    values = q(critics.online.normalizer(rollout.next_observation), rollout.extras)
    horizon = return_range.horizon_of(mfpo.gamma, env.episode_length)
    returns = learner.returns.update(rollout, jnp.where(has_learnt, values, 0), mfpo.gamma, horizon)
    margin = learner.temperature.value * _LARGEST_ENTROPY * env.action_space.size * horizon
    needed, new = (support_for(mfpo, returns, x) for x in (margin, _SLACK * margin))
    is_due = (needed[0] < old[0]) | (needed[1] > old[1]) | (jnp.ptp(old) > _WIDEST * jnp.ptp(new))
    atoms = [updates.atoms_of(mfpo, learner.replace(support=x)) for x in (old, new)]

    def resampled(weights: Any) -> Any:
        return tuple(
            tuple(x | {"output": resample_logits(x["output"], *atoms)} for x in pair)
            for pair in weights
        )

    weights = critics.online.params, critics.target_params
    online, target = return_range.changed_if(is_due & has_learnt, resampled, weights)
    return learner.replace(
        critics=critics.replace(online=critics.online.replace(params=online), target_params=target),
        returns=returns,
        support=trees.select(is_due, new, old),
    )


def metrics(mfpo: MFPOOptions, key: jax.Array, state: OffPolicyState) -> Metrics:
    """The support's ends, and an estimate of how far each biases the values."""
    batch_key, action_key = jax.random.split(key)
    learner, atoms = state.learner, updates.atoms_of(mfpo, state.learner)
    batch = mfpo.minibatch(batch_key, learner, state.replay, return_range.CHECKED_ROWS)
    rows = updates.backup_rows(action_key, learner, batch)
    shares = jax.nn.softmax(rows["next_logits"]).mean(axis=1)
    values = atoms + rows["entropy_bonus"][:, None]
    values = batch.reward[:, None] + batch.discount[:, None] * values
    found = {"eval/min_value": atoms[0], "eval/max_value": atoms[-1]}
    for side, excess in {"below": atoms[0] - values, "above": values - atoms[-1]}.items():
        piles_up = (shares * (excess > 0)).sum(1).mean() > _STRAY_MASS + _STRAY_ATOMS / len(atoms)
        lost = jnp.where(piles_up, (shares * excess.clip(0)).sum(1), (shares * excess).sum(1))
        bias = return_range.clipping_bias(lost.clip(0), batch.discount)
        found[f"eval/clipped_{side}"] = jnp.where(state.replay.size > 0, bias, 0)
    return found
