import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl.control import sample_flow
from jaxrl.control.diffsim import short_horizon
from jaxrl.control.diffsim.rfo import ChunkTargets, matching_loss, uniform_chunks
from jaxrl.control.flows.paths import timed_field
from jaxrl.core import trees
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.nn.optimizer import Optimizer
from jaxrl.rl import collector
from tests.control.diffsim.test_short_horizon import TINY
from tests.helpers import assert_trees_equal, cpu_only, saved_arrays
from tests.toys import UNIT_BOX, Clock, Integrator

KEY, ORIGIN = jax.random.key(0), jnp.zeros(1)
RFO = jaxrl.RFO(**TINY, past_weight=0.2, uniform_weight=0.2)


def new_actor(rfo=RFO, output_scale=1.0):
    actor = rfo.init_actor(KEY, ObservationNormalizer.create(ORIGIN, None, True), ORIGIN, UNIT_BOX)
    output = jax.tree.map(lambda x: output_scale * x, actor.params["output"])
    return actor.replace(params=actor.params | {"output": output})


def at_origin(chunks):
    rows = len(chunks)
    return ChunkTargets(
        observation=jnp.zeros((rows, 1)), chunk=chunks, decided=jnp.ones(rows, bool)
    )


def test_a_zero_field_plays_tanh_of_the_noise():
    actor = new_actor(output_scale=0)
    np.testing.assert_allclose(
        actor.act(KEY, (), ORIGIN, 0).action, np.tanh(jax.random.normal(KEY, (1,))), rtol=1e-6
    )
    assert actor.act(None, (), ORIGIN, 0).action == 0


def test_the_gradient_runs_through_every_euler_step():
    def sample(w):  # Our time runs from noise at 1, so the paper's v is minus our velocity.
        return sample_flow(lambda x, t, h: -w * x, jnp.array([0.8]), steps=4)[0][0]

    np.testing.assert_allclose(
        jax.value_and_grad(sample)(0.6), [1.15**4 * 0.8, 1.15**3 * 0.8], rtol=1e-6
    )


def test_the_action_depends_differentiably_on_the_observation():
    def action(s):
        return new_actor(output_scale=100).act(KEY, (), s * jnp.ones(1), 0).action[0]

    slope = jax.grad(action)(0.3)
    assert abs(slope) > 0.01
    np.testing.assert_allclose(slope, (action(0.31) - action(0.29)) / 0.02, rtol=0.01)


def test_uniform_targets_are_uniform_after_tanh():
    chunks = np.asarray(uniform_chunks(KEY, (400_000, 2)))
    np.testing.assert_allclose(chunks.var(axis=0), np.pi**2 / 12, rtol=0.01)
    assert stats.kstest(np.tanh(chunks[:, 0]), stats.uniform(-1, 2).cdf).pvalue > 0.01


def test_with_a_zero_field_the_loss_is_the_targets_square_plus_one():
    actor = new_actor(RFO.replace(chunk_length=2), output_scale=0)
    loss = functools.partial(matching_loss, jax.random.key(1), actor=actor)
    twos = at_origin(jnp.full((200_000, 2), 2.0))
    np.testing.assert_allclose(loss(twos), 5, rtol=0.01)
    np.testing.assert_allclose(loss(at_origin(uniform_chunks(KEY, (200_000, 2)))), 1.822, rtol=0.01)
    inside_chunks = twos.replace(
        chunk=twos.chunk.at[::2].set(9), decided=jnp.arange(200_000) % 2 > 0
    )
    np.testing.assert_allclose(loss(inside_chunks), 5, rtol=0.01)


@pytest.mark.slow(optimized=False)
def test_the_uniform_term_alone_gives_uniform_actions_up_to_eulers_error():
    @jax.jit
    def train(actor):
        def descend(carry, inputs):
            (target_key, key), rate = inputs
            targets = at_origin(uniform_chunks(target_key, (256, 1)))
            loss = lambda actor: (matching_loss(key, targets, actor), ())  # noqa: E731
            return Optimizer(learning_rate=rate).descend(loss, *carry)[:2], None

        schedule = jax.random.split(KEY, (3000, 2)), jnp.linspace(1e-2, 0, 3000)
        return jax.lax.scan(
            descend, (actor, Optimizer(learning_rate=0).init(actor.params)), schedule
        )[0][0]

    actor = train(new_actor(RFO.replace(actor=jaxrl.MLP(hidden_sizes=(32, 32), activation="silu"))))
    coarse, fine = (
        np.asarray(actor.replace(sampling_steps=steps)(jnp.zeros((20_000, 1)), KEY))[:, 0]
        for steps in (4, 100)
    )
    assert 0.62 < np.arctanh(coarse).std() < 0.67 and 0.45 < coarse.std() < 0.48
    assert stats.kstest(fine, stats.uniform(-1, 2).cdf).statistic < 0.025


def test_the_regularisers_send_no_gradient_into_the_simulator():
    actor, recent = new_actor(output_scale=100), RFO.init_recent(ORIGIN, UNIT_BOX)

    @jax.jit
    @jax.jacrev
    def slopes(spread):
        env = Integrator(start_spread=spread)
        slots = collector.init_slots(KEY, env, actor, RFO.num_envs, stagger=False)
        steps = trees.merge_leading_axes(collector.collect(KEY, env, actor, slots, 4)[1])
        terms = RFO.regularize(KEY, recent, steps)[1]
        return {"reward": steps.reward.sum(), **{name: x[1](actor) for name, x in terms.items()}}

    found = slopes(0.5)
    assert found["past"] == found["uniform"] == 0 != found["reward"]


@pytest.mark.slow(optimized=False)
def test_the_buffer_holds_the_last_two_windows_and_each_term_has_its_weight():
    env, rfo = Clock(episode_length=100), RFO.replace(stagger_resets=False, chunk_length=2)
    step = jax.jit(lambda rfo, state: rfo.step(KEY, env, state, 0))
    state = rfo.init(KEY, env)
    for iteration in range(4):
        state, _ = step(rfo, state)
        rows = state.recent.rows
        ages = range(max(4 * iteration - 4, 0), 4 * iteration + 4, 2)
        assert sorted(rows.observation[rows.decided, 0]) == sorted([*ages] * rfo.num_envs)

    weighted = (rfo, rfo.replace(past_weight=0.6, uniform_weight=0.0))
    (first, plain), (second, changed) = (step(one, state) for one in weighted)
    plain, changed = (to_numbers(as_tallies(x)) for x in (plain, changed))
    np.testing.assert_allclose(changed["gradient_norm/past"], 3 * plain["gradient_norm/past"], 1e-5)
    assert changed["gradient_norm/uniform"] == 0 < plain["gradient_norm/uniform"]
    assert not np.allclose(*(x.actor.params["output"]["bias"] for x in (first, second)), 0, 1e-5)


@pytest.mark.slow(optimized=False)
def test_each_regulariser_has_its_own_targets_and_is_descended():
    rfo, actor = RFO.replace(num_envs=4096, batch_size=16), new_actor(output_scale=0)
    recent, rows = rfo.init_recent(ORIGIN, UNIT_BOX), rfo.steps_per_iteration
    for y in (9.0, 1.0, 3.0):
        extras = {"chunk": jnp.full((rows, 1), y), "decided": jnp.ones(rows, bool)}
        steps = types.SimpleNamespace(observation=jnp.zeros((rows, 1)), extras=extras)
        recent, terms = rfo.regularize(KEY, recent, steps)
    losses = [terms[name][1](actor) for name in ("past", "uniform")]
    np.testing.assert_allclose(losses, [(1 + 9) / 2 + 1, 1.822], rtol=0.03)

    blank = {field.name: None for field in dataclasses.fields(short_horizon.ShortHorizonState)}
    state = short_horizon.ShortHorizonState(**blank).replace(
        actor=actor, actor_optimizer_state=rfo.make_optimizer().init(actor.params)
    )
    no_return = jnp.zeros(()), trees.zeros_like(actor.params)
    for name, term in terms.items():
        moved = short_horizon.update_actor(rfo, state, no_return, {name: term})[0].actor
        assert term[1](moved) < term[1](actor)


@pytest.mark.slow
@cpu_only
def test_a_run_with_chunks_resumes_and_its_export_keeps_its_plan(tmp_path):
    rfo, env = RFO.replace(chunk_length=4), Integrator()
    whole = jaxrl.train(rfo, env, iterations=4, workdir=tmp_path / "whole")
    for iterations in (1, 4):
        jaxrl.train(rfo, env, iterations=iterations, workdir=tmp_path / "parts")
    assert_trees_equal(saved_arrays(tmp_path / "parts"), saved_arrays(whole.workdir))
    live, observations = jaxrl.train(rfo, env, iterations=4).policy(), jnp.arange(8.0)[:, None]
    np.testing.assert_array_equal(played(whole.policy(), observations), played(live, observations))
    with pytest.raises(jaxrl.ConfigError, match="has a memory"):
        live(ORIGIN)


def test_chunks_of_one_are_the_plain_flow_policy():
    actor, observation = new_actor(output_scale=100), jnp.array([0.4])
    field = timed_field(actor.network, actor.params, actor.normalizer(observation))
    x = jax.random.normal(KEY, (1,))
    for t in (1.0, 0.75, 0.5, 0.25):
        x -= field(x, t, 0) / 4
    decision = actor.act(KEY, actor.initial_carry(), observation, 0)
    np.testing.assert_allclose(decision.action, np.tanh(x), rtol=1e-5)
    assert decision.carry == () and decision.extras["decided"]


def played(actor, observations):
    def act(carry, observation):
        decision = actor.act(KEY, carry, observation, 0)
        return decision.carry, decision.action[0]

    return jax.lax.scan(act, actor.initial_carry(), observations)[1]


@pytest.mark.slow(optimized=False)
def test_a_chunk_is_played_open_loop_and_every_block_of_it_gets_a_gradient():
    actor = new_actor(RFO.replace(chunk_length=4), output_scale=100)
    plain, changed = (played(actor, x) for x in (jnp.zeros((8, 1)), jnp.arange(8.0)[:, None]))
    np.testing.assert_array_equal(changed[:4], plain[:4])
    assert len(set(plain.tolist())) == 4 and np.all(changed[4:] != plain[4:])

    rfo, env = RFO.replace(chunk_length=4), Integrator()

    @jax.jit
    def gradient():
        state = rfo.init(KEY, env)
        loss = jax.grad(short_horizon.window_loss, has_aux=True)
        return loss(state.actor.params, rfo, KEY, env, state)[0]

    assert np.all(abs(gradient()["output"]["bias"]) > 1e-3)


def test_a_reset_and_a_new_window_each_begin_a_new_chunk():
    rfo = RFO.replace(num_envs=2, unroll_length=8, chunk_length=4, stagger_resets=False)
    env = Integrator(episode_length=5)

    @jax.jit
    def decisions(state):
        window = short_horizon.window_loss(state.actor.params, rfo, KEY, env, state)[1]
        return state.replace(slots=window.slots), window.rollout.extras["decided"][:, 0]

    state, first = decisions(rfo.init(KEY, env))
    assert list(np.flatnonzero(first)) == [0, 4, 5]
    assert list(np.flatnonzero(decisions(state)[1])) == [0, 2, 6, 7]


def test_the_spread_is_that_of_the_actions_in_the_unit_box():
    actor = new_actor(output_scale=0).replace(action_space=jaxrl.Box(low=(10,), high=(30,)))
    expected = np.sqrt(stats.norm.expect(lambda x: np.tanh(x) ** 2))
    spread = short_horizon.action_spread(KEY, actor, jnp.zeros((500, 1)))
    np.testing.assert_allclose(spread, expected, rtol=0.02)


def test_a_chunk_must_divide_the_horizon():
    with pytest.raises(jaxrl.ConfigError, match="chunk_length=3 must divide unroll_length=32"):
        jaxrl.RFO(chunk_length=3)
