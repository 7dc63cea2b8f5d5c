"""MFPO's steps, with networks whose values are known."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxrl
from jaxrl.control.mfpo import updates as updates
from jaxrl.control.mfpo.categorical_values import expected_value, resample_logits
from jaxrl.core.random_streams import fast_keys
from jaxrl.rl.off_policy import OffPolicyState
from jaxrl.runner.compile.xla_options import compiler_options
from tests.control.batches import random_batch, shaken
from tests.helpers import assert_trees_close
from tests.toys import UNIT_BOX, Featureless

KEY = jax.random.key(0)
FLOOR = -30.0


def quickly(function):
    return jax.jit(function, compiler_options=compiler_options(runs_once=True))


def bumps(action, peaks):
    return jax.nn.logsumexp(-jnp.square(action - jnp.array(peaks)) / (2 * 0.12**2), axis=-1)


class Bumps(jaxrl.Network):
    """Logits over the atoms FLOOR and 1, with the mean `bumps` wherever that is above the floor."""

    peaks: tuple[float, ...] = (-0.5, 0.5)

    def init(self, key, inputs):
        return ()

    def apply(self, params, inputs):
        share = (bumps(inputs["action"], self.peaks).clip(min=FLOOR + 0.1) - FLOOR) / (1 - FLOOR)
        return jnp.log(jnp.array([1 - share, share]))


SMALL = jaxrl.MFPO(
    actor=jaxrl.MLP(hidden_sizes=(8,)),
    critic=Bumps(),
    time_features=4,
    num_atoms=2,
    min_value=FLOOR,
    max_value=1,
    initial_temperature=1,
    learn_temperature=False,
)


def learner_of(mfpo):
    learner = quickly(lambda: mfpo.init_learner(KEY, jnp.zeros(3), UNIT_BOX))()
    exact = ({"body": (), "output": {"kernel": np.eye(2), "bias": np.zeros(2)}},) * 2
    online = learner.critics.online.replace(params=exact)
    return learner.replace(critics=learner.critics.replace(online=online, target_params=exact))


def test_times_are_ordered_logit_normal_pairs_and_the_first_rows_do_not_jump():
    actions = jnp.full((20_001, 1), 0.5)
    query = jax.device_get(updates.draw_queries(SMALL, KEY, actions))
    assert list(np.flatnonzero(query.h > 0)) == list(range(15_000, 20_001))
    ends = np.concatenate([query.t[15_000:], (query.t - query.h)[15_000:]])
    assert stats.kstest(special.logit(ends), stats.norm(-0.4).cdf).pvalue > 0.001
    noise = (query.x[:, 0] - (1 - query.t) * 0.5) / query.t
    assert stats.kstest(noise, "norm").pvalue > 0.001
    assert not updates.draw_queries(SMALL.replace(average_velocity=False), KEY, actions).h.any()


@pytest.mark.parametrize("proposal", ["both", "policy", "gaussian"])
def test_the_target_velocity_is_that_of_the_tempered_critic(proposal):
    mfpo = SMALL.replace(
        critic=Bumps(peaks=(0.3,)),
        initial_temperature=2,
        proposal=proposal,
        gaussian_samples=20_000,
    )
    own = 0.5 * jax.random.normal(KEY, (8, 20_000, 1))
    log_probs = stats.norm(0, 0.5).logpdf(np.asarray(own[..., 0]))
    targets = quickly(updates.velocity_targets)(
        mfpo, KEY, learner_of(mfpo), random_batch(8), own.at[:, 0].set(0.3), log_probs
    )
    x, t, spread = targets.query.x[:, 0], targets.query.t, 2 * 0.12**2
    exact = -0.3 + (t - (1 - t) * spread) * (x - (1 - t) * 0.3) / ((1 - t) ** 2 * spread + t**2)
    np.testing.assert_allclose(targets.velocity[:, 0], exact, atol=0.02)
    assert set(targets.sample_sizes) == (
        {"policy", "gaussian"} if proposal == "both" else {proposal}
    )


def test_the_critics_descend_the_cross_entropy_to_the_soft_target_of_the_target_networks():
    mfpo, batch = (
        SMALL.replace(initial_temperature=0.5, polyak_rate=0.25),
        random_batch(action_size=1),
    )
    learner = learner_of(mfpo)
    online = learner.critics.online.replace(params=shaken(learner.critics.online.params, 0))
    learner = learner.replace(critics=learner.critics.replace(online=online))
    after, report = quickly(updates.update_critics)(mfpo, KEY, learner, batch)
    actions, log_probs = quickly(
        lambda: updates.sample_actions(KEY, learner, batch.next_actor_inputs, 1)
    )()
    upper = (np.maximum(bumps(actions[:, 0], (-0.5, 0.5)), FLOOR + 0.1) - FLOOR) / (1 - FLOOR)
    moved = batch.reward + batch.discount * (np.array([[FLOOR], [1]]) - 0.5 * log_probs[:, 0])
    target = np.sum([1 - upper, upper] * (np.clip(moved, FLOOR, 1) - FLOOR), axis=0) / (1 - FLOOR)
    predicted = special.log_softmax(online.batch_outputs(batch.critic_inputs, batch.action), axis=2)
    entropies = -(1 - target) * predicted[..., 0] - target * predicted[..., 1]
    np.testing.assert_allclose(report.values["loss/critic"], entropies.mean(1).sum(), rtol=1e-4)
    followed = jax.tree.map(
        lambda old, new: 0.75 * old + 0.25 * new,
        learner.critics.target_params,
        after.critics.online.params,
    )
    assert_trees_close(after.critics.target_params, followed, atol=1e-6)


@pytest.mark.slow(optimized=False)
def test_evaluation_plays_the_candidate_that_the_target_critics_like_best():
    mfpo = SMALL.replace(critic=Bumps(peaks=(0.3,)))
    learner = learner_of(mfpo)
    online = learner.critics.online
    reversed_online = online.replace(params=jax.tree.map(np.negative, online.params))
    learner = learner.replace(critics=learner.critics.replace(online=reversed_online))
    policy = mfpo.policy(OffPolicyState(learner=learner, replay=None, slots=None))
    observations = 1e-4 * jax.random.normal(KEY, (2000, 3))
    candidates = jax.jit(jax.vmap(lambda x: policy.actor.candidates(None, x, 10)))(observations)
    candidates = np.asarray(candidates[..., 0])
    best = np.abs(candidates - 0.3).min(axis=1)
    np.testing.assert_allclose(np.abs(policy(observations)[:, 0] - 0.3), best, atol=1e-3)
    # Nearly equal observations draw unrelated candidates, which are distributed as samples are.
    assert (
        stats.ks_2samp(candidates[:, 0], np.asarray(policy(observations, KEY)[:, 0])).pvalue > 0.001
    )
    np.testing.assert_array_equal(policy([0.0, 1, 0]), policy([-0.0, 1, 0]))


def test_flow_matching_takes_euler_steps_without_jumps():
    learner = learner_of(SMALL.replace(average_velocity=False, learn_divergence=False))
    u, noise = jax.jit(learner.actor.velocity(jnp.ones(3))), jnp.array([0.2])
    halfway = noise - 0.5 * u(noise, 1.0, 0.0)
    action, log_density = learner.actor.sample(jnp.ones(3), noise, learner.divergence)
    np.testing.assert_allclose(action, halfway - 0.5 * u(halfway, 0.5, 0.0), atol=1e-6)
    np.testing.assert_allclose(log_density, stats.norm.logpdf(0.2), rtol=1e-6)


def test_resampled_logits_keep_a_distribution_and_its_mean():
    atoms = jnp.linspace(-2, 2, 41)
    output = {"kernel": jnp.stack([atoms, 0 * atoms]), "bias": -jnp.square(atoms) / (2 * 0.3**2)}
    features = jnp.array([5.0, 1.0])  # N(5 × 0.3², 0.3²)
    for new in (jnp.linspace(-2, 3, 41), jnp.linspace(-5, 4, 41), jnp.linspace(-1, 2, 41)):
        moved = resample_logits(output, atoms, new)
        mean = expected_value(features @ moved["kernel"] + moved["bias"], new)
        assert mean == pytest.approx(0.45, abs=0.01)


@pytest.mark.slow
def test_two_steps_fit_a_boltzmann_distribution_with_two_peaks():
    mfpo = SMALL.replace(
        actor=jaxrl.LayerNormMLP(hidden_sizes=(32, 32)),
        time_features=8,
        policy_samples=8,
        gaussian_samples=16,
    )
    batch, iterations = jax.tree.map(np.zeros_like, random_batch(128, action_size=1)), 10_000

    def fit(learner, inputs):
        (sample_key, target_key, divergence_key), rate = inputs
        now = mfpo.replace(learning_rate=rate)
        actions, log_probs = updates.sample_actions(sample_key, learner, batch.actor_inputs, 8)
        targets = updates.velocity_targets(now, target_key, learner, batch, actions, log_probs)
        learner, _ = updates.update_actor(now, learner, batch, targets)
        return updates.update_divergence(now, divergence_key, learner, batch, actions[:, 0])[0], ()

    # At a high rate the mass swings between the peaks, so the fit ends with a long, slow tail.
    schedule = fast_keys(KEY, (iterations, 3)), 3e-3 * jnp.linspace(1, 0, iterations) ** 3
    learner, _ = jax.lax.scan(fit, learner_of(mfpo), schedule)
    actions, log_probs = jax.jit(
        lambda: updates.sample_actions(KEY, learner, jnp.zeros((1, 3)), 20_000)
    )()
    shares = [np.mean(np.abs(actions - peak) < 0.3) for peak in (-0.5, 0.5)]
    print(shares, -log_probs.mean())
    assert min(shares) > 0.4 and max(shares) < 0.6
    grid = np.linspace(-1, 1, 2001)
    density = np.exp(bumps(grid[:, None], (-0.5, 0.5)))
    entropy = integrate.trapezoid(special.entr(density / integrate.trapezoid(density, grid)), grid)
    np.testing.assert_allclose(-log_probs.mean(), entropy, atol=0.15)


def learning(**options):
    layers = dict.fromkeys(("actor", "critic"), jaxrl.LayerNormMLP(hidden_sizes=(16,)))
    mfpo = jaxrl.MFPO(**layers, time_features=4, batch_size=32, warmup_steps=0, replay_size=1000)
    mfpo = mfpo.replace(gamma=0.9, polyak_rate=0.1, learning_rate=3e-3, num_atoms=21)
    return mfpo.replace(initial_temperature=1e-3, learn_temperature=False, **options)


@pytest.mark.slow
def test_the_value_passes_a_time_limit_and_a_support_that_is_too_low_fails_its_run():
    sweep = {"max_value": [5, 15]}
    clipped, whole = jaxrl.train(
        learning(min_value=-5), Featureless(), steps=2000, sweep=sweep
    ).runs
    assert whole.status == "ok" and whole.final["critic/value"] == pytest.approx(10, 0.02)
    assert clipped.status != "ok" and "max_value=5 clips" in clipped.error
    assert float(re.search(r"off by about ([\d.]+)\. ", clipped.error)[1]) == pytest.approx(5, 0.05)


@dataclasses.dataclass
class Paid(Featureless):
    """Pays `wage` a step, or by `chance` ends with a `prize`."""

    wage: float = 0.0
    prize: float = 0.0
    chance: float = 0.0

    def step(self, key, state, action):
        won = jax.random.uniform(key) < self.chance
        reward = jnp.where(won, self.prize, self.wage)
        return state, jaxrl.TimeStep(observation=jnp.ones(1), reward=reward, terminated=won)


@pytest.mark.slow
@pytest.mark.parametrize("wage", [1000.0, -1000.0])
def test_by_default_the_support_follows_returns_of_any_size(wage):
    (run,) = jaxrl.train(learning(), Paid(wage=wage), steps=2000).runs
    assert run.status == "ok" and run.final["critic/value"] == pytest.approx(10 * wage, 0.02)
    assert run.final["eval/max_value"] - run.final["eval/min_value"] < 12.6 * abs(wage)


@pytest.mark.slow
def test_a_rare_prize_beyond_the_support_fails_the_run_though_little_mass_is_clipped():
    task, mfpo = Paid(prize=1000.0, chance=0.03), learning(min_value=-5, num_envs=8)
    sweep = {"max_value": [20, None]}
    clipped, whole = jaxrl.train(
        mfpo.replace(replay_size=16_000), task, steps=16_000, sweep=sweep
    ).runs
    assert "max_value=20 clips" in clipped.error
    assert whole.final["critic/value"] == pytest.approx(30 / (1 - 0.9 * 0.97), 0.15)
