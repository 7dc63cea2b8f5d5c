"""The model-free learners, and the tabular solvers beyond their reference curves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, mean_field
from jaxrl.mean_field import IPPO, MOMD, RecurrentIPPO, ippo, momd, networks
from jaxrl.mean_field.agent_view import IndexedView
from jaxrl.mean_field.model_free import first_layer
from jaxrl.mean_field.tabular import greedy
from jaxrl.nn.normalizer import Moments
from jaxrl.rl import collector
from jaxrl.rl.off_policy import OffPolicyState
from tests.helpers import assert_trees_equal
from tests.mean_field.helpers import TINY_NETWORK, at, small

KEY = jax.random.key(0)
SIZES = {**TINY_NETWORK, "population_size": 200, "num_agents": 16, "batch_size": 32}
TINY_IPPO = IPPO(**SIZES, entropy_weight=0.01, num_rollouts=2, unroll_length=4)
TINY_RIPPO = RecurrentIPPO(**vars(TINY_IPPO), memory_size=6)
TINY_MOMD = MOMD(**SIZES, num_updates=4, unroll_length=2, warmup_steps=64, target_period=3)
GAME = small("LinearQuadratic")


def frozen(algorithm, game=GAME):
    state = jax.jit(lambda: algorithm.init(KEY, game))()
    exact = mean_field.evaluate(state.policy, game)
    return state, IndexedView(game, exact.aggregates, exact.weights), exact


def rollout_of(behaviour, view, agents, steps):
    def run():
        slots = collector.init_slots(KEY, view, behaviour, agents, stagger=False)
        return collector.collect(KEY, view, behaviour, slots, steps)[1]

    return jax.jit(run)()


@pytest.mark.slow(optimized=False)
def test_the_population_samples_the_scored_policy_and_does_not_play_its_mode():
    algorithm = TINY_IPPO.replace(population_size=40_000)
    state, _, exact = frozen(algorithm)
    seen = jax.jit(lambda: algorithm._freeze_population(KEY, GAME, state).observations)()
    np.testing.assert_allclose(21 * seen[..., 0], exact.aggregates.summary["mean"], atol=0.12)
    tables = mean_field.roll_out(state.policy, GAME, noise=GAME.noise_path(1)).tables
    modes = mean_field.evaluate(greedy(tables), GAME).aggregates.summary["mean"]
    assert abs(modes - exact.aggregates.summary["mean"]).max() > 1


@pytest.mark.slow(optimized=False)
def test_agents_act_on_the_memory_of_their_whole_episode_across_restarts():
    state, view, exact = frozen(TINY_RIPPO)
    rollout = rollout_of(ippo.behaviour(state.policy, view), view, 16, 15)
    tables = np.stack(
        [mean_field.roll_out(state.policy, GAME, noise=z).tables for z in exact.aggregates.noise]
    )
    path, time, own = (rollout.observation[name] for name in ("path", "time", "state"))
    assert time[:, 0].tolist() == [*range(6), *range(6), *range(3)] and path.std() > 0.4
    np.testing.assert_allclose(
        np.exp(rollout.extras), tables[path, time, own, rollout.action], 1e-5
    )


def test_ippos_targets_are_returns_that_stop_at_the_horizon_and_lean_on_the_last_value():
    algorithm = TINY_IPPO.replace(gae_lambda=1)
    state, view, _ = frozen(algorithm)
    moments = Moments(count=jnp.float32(1e12), mean=jnp.float32(-50), variance=jnp.float32(100))
    state = state.replace(target_moments=moments)
    rollout = rollout_of(ippo.behaviour(state.policy, view), view, 4, 8)
    _, samples = jax.jit(lambda: ippo.prepare_samples(algorithm, view, state, rollout))()
    terms = first_layer(state.critic_params, state.policy, view)(at(rollout.next_observation, -1))
    last_value = -50 + 10 * networks.outputs(state.critic_params, terms)[:, 0]
    targets, rewards = -50 + 10 * samples.value_target.reshape(8, 4), np.asarray(rollout.reward)
    np.testing.assert_allclose(targets[0], 0.99 ** np.arange(6) @ rewards[:6], 1e-5)
    np.testing.assert_allclose(targets[7], rewards[7] + 0.99 * last_value, 1e-5)


def test_ippos_losses_by_hand():
    state, view, _ = frozen(TINY_IPPO)
    critic = jax.tree.map(jnp.zeros_like, state.critic_params)
    batch = ippo.AgentSamples(
        observation=dict.fromkeys(("state", "path", "time"), jnp.zeros(3, int)),
        action=jnp.array([0, 1, 2]),
        log_prob=-jnp.log(7 * jnp.array([1.5, 1.1, 9])),
        advantage=jnp.array([10.0, 4, 99]),
        value=jnp.array([-1.0, 0.1, 99]),
        value_target=jnp.array([1.0, 2, 99]),
        valid=jnp.array([True, True, False]),
    )
    uniform = state.policy.replace(params=jax.tree.map(jnp.zeros_like, state.policy.params))
    total, _ = ippo.losses(TINY_IPPO, view, uniform, critic, batch)
    policy_loss, value_loss = -(1.2 - 1.1) / 2, 0.5 * (1.8**2 + 2**2) / 2
    assert total == pytest.approx(policy_loss + value_loss - 0.01 * np.log(7), rel=1e-5)


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize("algorithm", [TINY_IPPO, TINY_MOMD], ids=["ippo", "momd"])
def test_the_rate_follows_iterations_and_not_gradient_steps(algorithm):
    state, _, _ = frozen(algorithm)
    step = jax.jit(lambda one, iteration: one.step(KEY, GAME, state, iteration)[0].policy.params)
    if isinstance(algorithm, MOMD):
        algorithm = algorithm.replace(exploration_iterations=0, target_period=4)
    falling = algorithm.replace(learning_rate=2**-6, decay_iterations=2, final_rate_fraction=0)
    halved = algorithm.replace(learning_rate=2**-7, decay_iterations=0)
    assert_trees_equal(step(falling, 1), step(halved, 1))
    assert_trees_equal(step(falling, 2), state.policy.params)
    assert (step(falling, 1)["public"]["bias"] != 0).all()


def test_munchausens_target_by_hand():
    targets = momd.munchausen_targets(
        rewards=jnp.array([1.0, 2.0]),
        discounts=jnp.array([0.9, 0]),
        probabilities=jnp.array([0.5, 0.0]),
        next_probabilities=jnp.array([[0.25, 0.75, 0]] * 2),
        next_action_values=jnp.array([[4.0, 8.0, 99.0]] * 2),
        temperature=2.0,
        munchausen_weight=0.5,
    )
    entropy = -0.25 * np.log(0.25) - 0.75 * np.log(0.75)
    expected = [1 + np.log(0.5) + 0.9 * (7 + 2 * entropy), 2 + np.log(1e-6)]
    np.testing.assert_allclose(targets, expected, 1e-6)


@pytest.mark.slow(optimized=False)
def test_momds_exploration_and_its_targets_period():
    algorithm = TINY_MOMD.replace(exploration_iterations=10)
    state, view, _ = frozen(algorithm)
    loops = [momd.MirrorDescentStep(algorithm, view, state.policy, i) for i in (0, 5, 10, 99)]
    np.testing.assert_allclose([x.epsilon for x in loops], [1, 0.55, 0.1, 0.1], 1e-6)
    explorer = loops[1].explorer(view, OffPolicyState(learner=state, replay=(), slots=()), 0)
    rollout = rollout_of(explorer, view, 2000, 1)
    terms = first_layer(state.policy.params, state.policy, view)(rollout.observation)
    is_greedy = rollout.action == state.policy.logits(terms).argmax(-1)
    assert is_greedy.mean() == pytest.approx(0.45 + 0.55 / 7, abs=0.03)

    step, copied = jax.jit(lambda state, i: algorithm.step(KEY, GAME, state, i)), []
    for iteration in range(3):
        state, metrics = step(state, iteration)
        copied.append(
            (state.target_params["public"]["bias"] == state.policy.params["public"]["bias"]).all()
        )
    assert copied == [False, False, True]  # After 4, 8 and 12 updates, with a period of 3.
    assert metrics["nonfinite/updates"].attempts == 4
    assert metrics["nonfinite/transitions"].attempts == algorithm.steps_on(GAME) == 5 * 32


class OneChoice(mean_field.MeanFieldGame):
    num_states, num_actions, horizon = 1, 3, 1

    def move(self, state, action, now):
        return state

    def reward(self, state, action, now, after):
        return jnp.array([0.0, 1.0, 0.5])[action]


@pytest.mark.slow(optimized=False)
def test_each_iteration_of_momd_is_a_step_of_mirror_descent():
    algorithm = TINY_MOMD.replace(
        num_updates=400, learning_rate=0.02, temperature=2, munchausen_weight=1, reward_scale=0.5
    )
    game = OneChoice()
    state = jax.jit(lambda: algorithm.init(KEY, game))()
    after = jax.jit(lambda: algorithm.step(KEY, game, state, 0)[0])()
    old, new = (x.policy.table((), jnp.zeros(1))[1][0] for x in (state, after))
    expected = jax.nn.softmax(np.log(old) + 0.5 * np.array([0, 1, 0.5]) / 2)
    np.testing.assert_allclose(new, expected, atol=4e-3)


def test_ties_are_shared_even_when_rounding_splits_them():
    values = jnp.array([[-3.0, np.nextafter(np.float32(-3), 0), -3.001], [0, 0, 0]])
    np.testing.assert_allclose(greedy(values), [[0.5, 0.5, 0], [1 / 3] * 3])


@pytest.mark.slow(optimized=False)
def test_fictitious_play_with_a_constant_weight_and_in_float32():
    solver = mean_field.FictitiousPlay(learning_rate=0.4, decay_power=0)
    state = solver.init(None, OneChoice())
    for iteration in range(2):
        state, _ = solver.step(None, OneChoice(), state, iteration)
    np.testing.assert_allclose(state["probabilities"][0, 0], [0.12, 0.76, 0.12], 1e-6)
    result = jaxrl.train(mean_field.FictitiousPlay(), envs.ClassicBeachBar(), iterations=30)
    assert result.runs[0].final["eval/exploitability"] == pytest.approx(0.080034794, rel=1e-3)
    assert result.runs[0].steps == 30 * 2 * 11
