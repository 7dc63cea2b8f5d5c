import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.control.gorl import algorithm as gorl_module, latent_learners
from jaxrl.core import trees
from jaxrl.core.config import override
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.nn.distributions import Gaussian
from jaxrl.runner.plan.sweep import Sweep
from tests.control.gorl.test_decoders import OPTIONS
from tests.control.ppo.test_ppo import SMALL, final_state
from tests.helpers import assert_trees_close, assert_trees_equal, cpu_only, saved_arrays
from tests.toys import Aim, Featureless, Integrator

KEY, ENV = jax.random.key(0), Integrator()
DECODER = jaxrl.ActionDecoder(network=SMALL.actor, batch_size=32, num_epochs=2, learning_rate=0.01)
# Iterations 0 and 1 learn, 2 and 3 collect, 4 and 5 learn, 6 and 7 collect.
STAGES = {"decoder": DECODER, "stage_starts": (256, 700), "refit_steps": 200}
GORL = jaxrl.GoRL(learner=SMALL.replace(initial_std=0.5, state_dependent_std=True), **STAGES)
SAC = jaxrl.SAC(
    num_envs=16,
    unroll_length=8,
    num_updates=2,
    batch_size=16,
    warmup_steps=0,
    replay_size=1000,
    actor=SMALL.actor,
    critic=SMALL.critic,
)
LEARNERS = {"ppo": GORL, "sac": GORL.replace(learner=SAC)}


@functools.cache
def history(name):
    """The state after each number of iterations, and each iteration's metrics."""
    gorl = LEARNERS[name]
    step = jax.jit(lambda state, i: gorl.step(jax.random.fold_in(KEY, i), ENV, state, i))
    states, logs = [jax.jit(lambda: gorl.init(KEY, ENV))()], []
    for iteration in range(9):
        state, metrics = step(states[-1], jnp.int32(iteration))
        states.append(state)
        logs.append(to_numbers(as_tallies(metrics)))
    return states, logs


def differ(first, second):
    return not jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.mark.slow
def test_stage_zero_without_the_penalty_is_ppo():
    gorl = jaxrl.GoRL(learner=SMALL, decoder=DECODER, latent_penalty=0)
    ours, plain = final_state(gorl, Aim(), 3).learner, final_state(SMALL, Aim(), 3)
    assert_trees_close((ours.actor, ours.critic), (plain.actor, plain.critic), atol=1e-5)


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.slow
def test_each_iteration_learns_or_collects_and_a_refit_ends_the_collecting(name):
    states, logs = history(name)
    policies = [LEARNERS[name].policy(state) for state in states]

    def changes(part):
        return [i for i in range(9) if differ(*(getattr(x, part) for x in policies[i : i + 2]))]

    assert changes("decoder") == [3, 7]
    assert changes("encoder") == [0, 1, 3, 4, 5, 7, 8]
    assert [int(state.pairs.size) for state in states] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 0]
    assert [log["train/stage"] for log in logs] == [0, 0, 1, 1, 1, 1, 2, 2, 2]
    assert [i for i, log in enumerate(logs) if "loss/decoder" in log] == [3, 7]
    assert [i for i, log in enumerate(logs) if "policy/entropy" in log] == [0, 1, 4, 5, 8]


def test_a_learners_schedule_starts_again_in_each_stage():
    ages = [gorl_module.position_in_schedule(GORL, jnp.int32(i))[1] for i in range(10)]
    assert ages == [0, 1, -2, -1, 0, 1, -2, -1, 0, 1]


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize("name", LEARNERS)
def test_a_reset_gives_the_standard_normal_everywhere_and_restarts_all_but_the_episodes(name):
    before, after = history(name)[0][3:5]
    encoder = LEARNERS[name].policy(after).encoder
    latents = jax.vmap(encoder.distribution)(jnp.linspace(-9, 9, 7)[:, None])
    assert not np.any(latents.mean) and not np.any(latents.log_std)
    for path, leaf in trees.named_leaves(after.learner).items():
        if path.endswith("count"):
            assert leaf == 0, path
    ages = (state.learner.slots.episode.length for state in (before, after))
    assert np.all((next(ages) + 8) % ENV.episode_length == next(ages))


def test_the_pairs_are_the_old_decoders_outputs_before_tanh():
    state = history("ppo")[0][7]
    pairs = jax.tree.map(lambda x: x[:128], state.pairs.rows)
    expected = jax.vmap(state.decoder)(pairs.observation, pairs.latent)
    np.testing.assert_allclose(pairs.decoded, expected, atol=1e-5)
    assert abs(pairs.decoded).max() > 1 and abs(pairs.decoded - pairs.latent).max() > 0.05


@pytest.mark.parametrize("reset", [True, False])
@pytest.mark.slow(optimized=False)
def test_sac_replays_latents_and_forgets_them_at_a_boundary(reset):
    states = history("sac")[0]
    assert [int(x.learner.replay.size) for x in states] == [
        0,
        128,
        256,
        256,
        0,
        128,
        256,
        256,
        0,
        128,
    ]
    rows = jax.tree.map(lambda x: x[:256], states[6].learner.replay.rows)
    decoded = jax.vmap(states[6].decoder)(rows.observation, jnp.arctanh(rows.action))
    np.testing.assert_allclose(
        rows.next_observation - rows.observation, np.tanh(decoded), atol=1e-4
    )

    begun = latent_learners.begin_stage(SAC, KEY, ENV, states[6].learner, reset=reset)
    assert begun.replay.size == 0 and differ(begun.learner, states[6].learner.learner) == reset


def test_the_update_on_a_batch_ignores_the_decoder_and_the_penalty_is_the_second_moment():
    state = history("ppo")[0][6]
    rollout = jaxrl.rl.collector.collect(KEY, ENV, GORL.policy(state), state.learner.slots, 8)[1]
    other = rollout.replace(action=-rollout.action, extras=rollout.extras | {"decoded": None})

    @jax.jit
    def update(ppo, rollout, weight):
        return latent_learners.learn(ppo, KEY, ENV, state.learner, rollout, 0, weight)

    def learn(rollout, rate, weight=0.3):
        ppo = GORL.learner.replace(learning_rate=rate)
        return update(ppo, rollout, weight)

    assert_trees_equal(learn(rollout, 0.01)[0].actor, learn(other, 0.01)[0].actor)
    held, free = (learn(rollout, 0.01, weight)[0].actor.params["log_std"] for weight in (99.0, 0.0))
    assert held < state.learner.actor.params["log_std"] - 0.05 and held < free
    wide = Gaussian(mean=jnp.array([[1.0, 3.0]]), log_std=jnp.log(jnp.array([[2.0, 4.0]])))
    np.testing.assert_allclose(latent_learners._second_moment(2, wide), [2 * (5 + 10)], rtol=1e-6)
    after, metrics = learn(rollout, 0.0)
    inputs = after.actor.normalizer(rollout.observation.reshape(-1, 1))
    latents = jax.vmap(after.actor.distribution)(inputs)
    expected = 0.3 * (np.mean(latents.mean**2) + np.mean(np.exp(latents.log_std) ** 2))
    np.testing.assert_allclose(to_numbers(as_tallies(metrics))["loss/penalty"], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "mean", "std"),
    [
        ({}, 2, 0.43),
        pytest.param({"fixed_prior": False}, 0, 1, marks=pytest.mark.slow),
        pytest.param({"reset_encoder": False}, 2.86, 0.215, marks=pytest.mark.slow),
    ],
)
def test_a_refit_and_a_reset_move_the_encoders_behaviour_into_the_decoder(changes, mean, std):
    learner = SMALL.replace(num_envs=512, initial_std=0.5)
    options = OPTIONS.replace(learning_rate=1e-3)
    gorl = jaxrl.GoRL(learner=learner, decoder=options, stage_starts=(1,), refit_steps=1, **changes)
    env = Featureless()

    @jax.jit
    def decoded():
        state = gorl.init(KEY, env)
        state.learner.actor.params["output"] = {
            "kernel": jnp.zeros((8, 1)),
            "bias": jnp.full(1, 2.0),
        }
        policy = gorl.policy(gorl.step(KEY, env, state, jnp.int32(1))[0])
        act = lambda key: policy.act(key, (), jnp.ones(1), 0).extras["decoded"]  # noqa: E731
        return jax.vmap(act)(jax.random.split(KEY, 8000))

    samples = decoded()
    np.testing.assert_allclose([samples.mean(), samples.std()], [mean, std], atol=0.05)


@cpu_only
@pytest.mark.slow
def test_a_run_resumes_anywhere_in_the_schedule_and_exports_both_parts(tmp_path):
    whole = jaxrl.train(GORL, ENV, iterations=9, eval_every=1, workdir=tmp_path / "whole")
    for iterations in range(1, 10):
        jaxrl.train(GORL, ENV, iterations=iterations, eval_every=1, workdir=tmp_path / "parts")
    assert_trees_equal(saved_arrays(tmp_path / "parts"), saved_arrays(whole.workdir))
    assert whole.runs[0].steps == 9 * 128

    policy, observation = whole.policy(), jnp.array([0.3])
    latent = policy.encoder.distribution(policy.encoder.normalizer(observation)).mean
    decoded = policy.decoder.sample(policy.decoder.normalizer(observation), latent)
    assert abs(decoded - latent) > 0.01
    np.testing.assert_allclose(policy(observation), np.tanh(decoded), atol=1e-6)


def test_the_learners_options_go_by_their_own_names_too():
    changed = override(GORL, {"gamma": 0.5, "actor.hidden_sizes": (3,), "decoder.batch_size": 7})
    learner = GORL.learner.replace(gamma=0.5, actor=jaxrl.MLP(hidden_sizes=(3,)))
    assert changed == GORL.replace(learner=learner, decoder=DECODER.replace(batch_size=7))
    assert Sweep.create(GORL, Aim(), [0], {"gamma": [0, 1]}).grid == {"gamma": [0.0, 1.0]}
    with pytest.raises(jaxrl.ConfigError, match="same option"):
        override(GORL, {"gamma": 0.5, "learner.gamma": 0.6})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"stage_starts": (700, 256)}, "must rise"),
        ({"stage_starts": (256, 500)}, "no steps to learn in"),
        ({"learner": SAC.replace(warmup_steps=300)}, "warmup_steps"),
        ({"learner": SAC.replace(actor_regularizer=jaxrl.CAPS())}, "smooth the latents"),
        ({"learner": jaxrl.TD3()}, "must be a .*PPO.*SAC"),
        ({"fixed_prior": False, "decoder.kind": "gaussian"}, "flow or diffusion"),
        ({"decoder.kind": "diffusion", "decoder.sampling_steps": 1}, "at least 2"),
    ],
)
def test_options_that_cannot_work_are_refused(changes, cause):
    with pytest.raises(jaxrl.ConfigError, match=cause):
        override(GORL, changes)


@pytest.mark.slow(optimized=False)
def test_discrete_actions_are_refused_and_a_budget_that_ends_badly_warns(caplog):
    with pytest.raises(jaxrl.ConfigError, match="GoRL needs continuous actions"):
        jaxrl.train(GORL, jaxrl.envs.make("CartPole-v1"), steps=1)
    assert [i for i in range(1, 11) if GORL.budget_warning(i)] == [1, 2, 3, 4, 8]
    assert "just after a refit" in GORL.budget_warning(8)
    with caplog.at_level(logging.WARNING):
        jaxrl.train(GORL, ENV, iterations=3)
    assert "before the first refit" in caplog.text
