"""One update of each host against its equations, and with regularisers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxrl
from jaxrl.control.actor_critic.td3 import smoothed_next_values
from jaxrl.nn.distributions import Gaussian
from tests.control.batches import random_batch, shaken
from tests.helpers import assert_trees_close, assert_trees_equal

KEY = jax.random.key(0)
BATCH = random_batch()
LAYERS = dict.fromkeys(("actor", "critic"), jaxrl.MLP(hidden_sizes=(8,), activation="silu"))
SAC = jaxrl.SAC(**LAYERS, learning_rate=0.01, polyak_rate=0.25, initial_temperature=0.3)
TD3 = jaxrl.TD3(**LAYERS, learning_rate=0.01, polyak_rate=0.25, target_noise_std=0)


@functools.cache
def start(host):
    box = jaxrl.Box(low=(-1, -1), high=(1, 1))
    learner = jax.jit(lambda: host.init_learner(KEY, jnp.zeros(3), box))()
    critics = learner.critics
    learner = learner.replace(
        actor=learner.actor.replace(params=shaken(learner.actor.params, 1)),
        critics=critics.replace(target_params=shaken(critics.target_params, 2)),
    )
    if host.name == "td3":
        return learner.replace(target_actor_params=shaken(learner.target_actor_params, 3))
    return learner


@jax.jit
def update(host, learner, count=1, batch=BATCH):
    return host.update(KEY, learner, batch, count)


def forward(params, *inputs):
    hidden, output = params["body"]["Dense_0"], params["output"]
    x = np.concatenate(inputs, axis=1) @ np.asarray(hidden["kernel"]) + np.asarray(hidden["bias"])
    return x / (1 + np.exp(-x)) @ np.asarray(output["kernel"]) + np.asarray(output["bias"])


def values(both, state, action):
    return np.array([forward(params, action, state)[:, 0] for params in both])


def squashed_sample(params, state, key):
    mean, log_std = np.split(forward(params, state), 2, axis=1)
    std = np.exp(log_std + params["log_std"])
    sample = mean + std * np.asarray(jax.random.normal(key, mean.shape))
    density = stats.norm.logpdf(sample, mean, std) + 2 * np.log(np.cosh(sample))
    return np.tanh(sample), density.sum(axis=1)


def squared_errors(learner, next_values):
    predicted = values(learner.critics.online.params, BATCH.critic_inputs, BATCH.action)
    return np.square(predicted - BATCH.reward - BATCH.discount * next_values).mean(axis=1).sum()


def moved(targets, online):
    return jax.tree.map(lambda old, new: 0.75 * old + 0.25 * new, targets, online)


def test_a_sac_update_follows_its_equations():
    before = start(SAC)
    after, report = update(SAC, before)
    next_key, _, sample_key, _ = jax.random.split(KEY, 4)
    action, log_prob = squashed_sample(before.actor.params, BATCH.next_actor_inputs, next_key)
    lower = values(before.critics.target_params, BATCH.next_critic_inputs, action).min(axis=0)
    critic_loss = squared_errors(before, lower - 0.3 * log_prob) / 2
    action, log_prob = squashed_sample(before.actor.params, BATCH.actor_inputs, sample_key)
    lower = values(after.critics.online.params, BATCH.critic_inputs, action).min(axis=0)
    expected = [critic_loss, np.mean(0.3 * log_prob - lower), -log_prob.mean()]
    logged = [report.values[name] for name in ("loss/critic", "loss/actor", "policy/entropy")]
    np.testing.assert_allclose(logged, expected, rtol=1e-4)
    targets = moved(before.critics.target_params, after.critics.online.params)
    assert_trees_close(after.critics.target_params, targets, atol=1e-6)


def test_the_temperature_moves_towards_the_target_entropy():
    entropy = float(update(SAC, start(SAC))[1].values["policy/entropy"])
    for margin in (-0.05, 0.05):
        after, _ = update(SAC.replace(target_entropy_per_dim=entropy / 2 + margin), start(SAC))
        np.testing.assert_allclose(after.temperature.value, 0.3 * np.exp(margin / 5), rtol=1e-5)
    fixed, _ = start(SAC).temperature.update(SAC.replace(learn_temperature=False), entropy, 2)
    np.testing.assert_allclose(fixed.value, 0.3, rtol=1e-6)


def test_a_squashed_sample_has_the_entropy_that_quadrature_gives():
    normal = stats.norm(0.5, 1.5)
    slope = integrate.quad(lambda x: -2 * np.log(np.cosh(x)) * normal.pdf(x), -20, 20)[0]
    means = jnp.full((200_000, 1), 0.5)
    _, log_probs = Gaussian(mean=means, log_std=jnp.log(1.5)).sample_squashed(KEY)
    np.testing.assert_allclose(-log_probs.mean(), normal.entropy() + slope, atol=0.01)
    assert np.isfinite(Gaussian(mean=100 * means, log_std=0.0).sample_squashed(KEY)[1]).all()


def test_a_td3_update_follows_its_equations():
    before = start(TD3)
    after, report = update(TD3, before)
    action = np.tanh(forward(before.target_actor_params, BATCH.next_actor_inputs))
    lower = values(before.critics.target_params, BATCH.next_critic_inputs, action).min(axis=0)
    action = np.tanh(forward(before.actor.params, BATCH.actor_inputs))
    first = values(after.critics.online.params, BATCH.critic_inputs, action)[0]
    logged = [report.values[name] for name in ("loss/critic", "loss/actor")]
    np.testing.assert_allclose(logged, [squared_errors(before, lower), -first.mean()], rtol=1e-4)
    targets = moved(
        (before.critics.target_params, before.target_actor_params),
        (after.critics.online.params, after.actor.params),
    )
    assert_trees_close((after.critics.target_params, after.target_actor_params), targets, 1e-6)


def test_td3s_actor_and_targets_wait_for_every_other_update():
    before, (after, report) = start(TD3), update(TD3, start(TD3), 2)
    for part in (lambda x: (x.actor, x.target_actor_params), lambda x: x.critics.target_params):
        assert_trees_equal(part(after), part(before))
    assert_trees_equal(after.critics.online, update(TD3, before, 3)[0].critics.online)
    assert np.isnan(report.values["loss/actor"]) and not report.skipped


def test_a_stuck_td3_actor_is_reported_between_its_updates_too():
    broken = BATCH.replace(actor_inputs=np.nan * BATCH.actor_inputs)
    learner, skipped = start(TD3), []
    for count, batch in enumerate([broken, broken, broken, BATCH, BATCH]):
        learner, report = update(TD3, learner, count, batch)
        skipped.append(bool(report.skipped))
    assert skipped == [False, True, True, False, False]


def test_td3s_target_noise_is_clipped_and_then_the_action():
    learner = start(TD3)
    noise = np.clip(0.7 * np.asarray(jax.random.normal(KEY, (32, 2))), -0.6, 0.6)
    action = np.tanh(forward(learner.target_actor_params, BATCH.next_actor_inputs)) + noise
    assert np.abs(action).max() > 1
    expected = values(learner.critics.target_params, BATCH.next_critic_inputs, action.clip(-1, 1))
    td3 = TD3.replace(target_noise_std=0.7, target_noise_clip=0.6)
    got = jax.jit(smoothed_next_values)(td3, KEY, learner, BATCH)
    np.testing.assert_allclose(got, expected.min(axis=0), atol=1e-5)


@pytest.mark.parametrize("host", [SAC, TD3], ids=["sac", "td3"])
def test_each_regulariser_touches_its_own_network_and_weight_zero_is_the_host(host):
    host, learner = host.replace(learning_rate=0), start(host)  # So the critics stay fixed.

    def gradients(algorithm):  # Adam's first moment is a tenth of the first gradient.
        after, _ = update(algorithm, learner)
        return 10 * after.actor_optimizer_state.mu, 10 * after.critics.optimizer_state.mu

    def changes(pave, caps):
        regularized = host.replace(
            critic_regularizer=jaxrl.PAVE(
                mixed_partial_weight=pave, consistency_weight=pave, curvature_weight=pave
            ),
            actor_regularizer=jaxrl.CAPS(temporal_weight=caps, spatial_weight=caps),
        )
        return [
            float(np.abs(ours - own).max())
            for ours, own in zip(gradients(regularized), gradients(host), strict=True)
        ]

    assert max(changes(pave=0, caps=0)) < 1e-6
    actor, critics = changes(pave=1, caps=0)
    assert actor < 1e-6 and critics > 0.01
    actor, critics = changes(pave=0, caps=1)
    assert actor > 0.01 and critics < 1e-6


def test_pave_sums_over_both_critics_with_shared_noise():
    pave, learner = jaxrl.PAVE(noise_std=0.5), start(TD3)
    key, critics = jax.random.split(KEY, 3)[1], learner.critics.online
    first, second = jax.jit(
        lambda: [pave.penalty(key, critics.scalar(k), BATCH)[1] for k in (0, 1)]
    )()
    both = TD3.replace(critic_regularizer=pave, actor_regularizer=jaxrl.CAPS())
    _, report = update(both, learner)
    for name in first:
        np.testing.assert_allclose(report.values[f"loss/{name}"], first[name] + second[name], 1e-4)
