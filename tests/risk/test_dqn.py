import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, risk
from jaxrl.experiments import preset
from jaxrl.risk import dqn
from jaxrl.risk.budgets import InterpolatedBudgetGrid
from jaxrl.risk.network_policy import action_grid, count_actions
from jaxrl.rl.experience import Minibatch
from jaxrl.rl.q_learning import QNetworks
from tests.risk import exact
from tests.toys import Clock

KEY = jax.random.key(0)
LINEAR = jaxrl.CVaRDQN(
    critic=jaxrl.MLP(hidden_sizes=()),
    gamma=0.8,
    min_value=-7,
    max_value=3,
    grid_size=5,
    normalize_observations=False,
)


def random_networks(algorithm):
    online = jax.jit(algorithm.init_learner)(KEY, jnp.zeros(2), Clock.action_space).online
    random = np.random.default_rng(0)
    params, target = (
        jax.tree.map(lambda x: random.normal(size=x.shape).astype(np.float32), online.params)
        for _ in range(2)
    )
    return QNetworks(
        online=online.replace(params=params),
        target_params=target,
        optimizer_state=LINEAR.make_optimizer().init(params),
    )


def linear_q_values(params, observation):
    """With a grid 10 wide, an output is worth 1."""
    outputs = (observation @ params["output"]["kernel"] + params["output"]["bias"]).reshape(4, -1)
    return outputs[0] + outputs[1:]


def step_with(reward, terminated=False):
    return Minibatch(
        actor_inputs=(),
        next_actor_inputs=(),
        critic_inputs=np.array([0.3, -1.0], np.float32),
        next_critic_inputs=np.array([1.0, 0.5], np.float32),
        action=np.int32(2),
        reward=np.float32(reward),
        discount=np.float32(0.8 * (not terminated)),
    )


def test_targets_are_double_q_values_read_at_the_next_budgets():
    networks, budgets = random_networks(LINEAR), np.linspace(-3, 7, 5)
    for reward, terminated in [(-1.3, False), (2.1, False), (-1.3, True)]:
        step = step_with(reward, terminated)
        chosen = linear_q_values(networks.online.params, step.next_critic_inputs).argmax(axis=0)
        values = linear_q_values(networks.target_params, step.next_critic_inputs)[chosen, range(5)]
        shortfalls = np.maximum(np.maximum(-budgets, 0) - values, 0)
        moved = ((reward + budgets) / 0.8).clip(-3, 7)
        following = np.maximum(-moved, 0) - np.interp(moved, budgets, shortfalls)
        paid = np.maximum(-budgets, 0) - np.maximum(-reward - budgets, 0)
        expected = paid + 0.8 * following * (not terminated)
        np.testing.assert_allclose(jax.jit(dqn.td_targets)(networks, step), expected, atol=1e-5)


def test_an_update_descends_the_squared_error_of_the_action_taken():
    networks, step = random_networks(LINEAR), step_with(-1.3)
    batch = jax.tree.map(lambda x: x[None], step)
    after, report = jax.jit(LINEAR.replace(learning_rate=0.1).update)(KEY, networks, batch, 0)
    residual = linear_q_values(networks.online.params, step.critic_inputs)[2]
    residual -= jax.jit(dqn.td_targets)(networks, step)
    assert report.values["loss/critic"] == pytest.approx(float(np.mean(residual**2)), rel=1e-5)
    old, new, target, new_target = (
        params["output"]["bias"].reshape(4, 5)
        for params in (
            *(networks.online.params, after.online.params),
            *(networks.target_params, after.target_params),
        )
    )
    np.testing.assert_allclose(
        new - old, np.outer([1, 0, 0, 1], -0.1 * np.sign(residual)), atol=1e-5
    )
    np.testing.assert_allclose(new_target, 0.98 * target + 0.02 * new, atol=1e-6)


def test_one_budget_gives_ordinary_double_q_learning():
    networks, step = (
        random_networks(LINEAR.replace(grid_size=1, min_value=0, max_value=10)),
        step_with(1.5),
    )
    chosen = linear_q_values(networks.online.params, step.next_critic_inputs).argmax()
    value = linear_q_values(networks.target_params, step.next_critic_inputs)[chosen]
    np.testing.assert_allclose(jax.jit(dqn.td_targets)(networks, step), 1.5 + 0.8 * value, 1e-5)


@pytest.mark.parametrize(("alpha", "expected"), [(0.09, -1), (0.11, 0)])
def test_actions_maximise_cvar_plus_a_share_of_the_mean(alpha, expected):
    """The second action has a shortfall of 0.1 more, and a mean of 5 more."""
    online = random_networks(LINEAR).online
    bias = np.array([[0] * 5, [-6, -1, -1, -1, -1], [-1, -1, -1.1, -1, -1], [-9] * 5])
    output = {"kernel": np.zeros((2, 20)), "bias": bias.ravel()}
    policy = online.replace(params=online.params | {"output": output}, alpha=alpha)
    carry = policy.initial_carry().replace(position=2.0)
    assert jax.jit(lambda: policy.act(None, carry, jnp.zeros(2), 0.0))().action == expected


def test_the_budget_between_points_follows_its_recursion():
    grid = InterpolatedBudgetGrid(lowest=-3.0, highest=7.0, gamma=0.8, size=5)
    assert grid.budget_at(grid.advance(1.5, 0.45)) == pytest.approx((0.75 + 0.45) / 0.8)
    assert grid.advance(jnp.array([0.0, 4.0]), 0).tolist() == [0, 4]


def test_action_grids_span_the_box():
    box = jaxrl.Box(low=(0, -4), high=(2, 4))
    assert action_grid(box, 2, "full").tolist() == [[0, -4], [0, 4], [2, -4], [2, 4]]
    assert action_grid(box, 3, "axes").tolist() == [[1, 0], [0, 0], [2, 0], [1, -4], [1, 4]]
    for bins in range(2, 8):
        for layout in ("full", "axes"):
            actions = action_grid(box, bins, layout)
            assert (
                len(np.unique(actions, axis=0)) == len(actions) == count_actions(box, bins, layout)
            )


def test_random_actions_fall_after_the_warm_up():
    algorithm = jaxrl.CVaRDQN(num_envs=10, warmup_steps=20, exploration_steps=100)
    np.testing.assert_allclose(
        algorithm.epsilon(jnp.array([1, 2, 5, 99])), [1, 0.82, 0.55, 0.1], 1e-5
    )


class OneHot(jaxrl.Environment):
    def __init__(self, mdp):
        self._mdp, self.action_space, self.episode_length = mdp, mdp.action_space, 10

    def reset(self, key):
        state, _ = self._mdp.reset(key)
        return state, jax.nn.one_hot(state, self._mdp.num_states)

    def step(self, key, state, action):
        state, outcome = self._mdp.step(key, state, action)
        return state, outcome.replace(observation=jax.nn.one_hot(state, self._mdp.num_states))


@pytest.mark.slow
def test_on_a_reference_mdp_it_beats_every_markov_policy():
    case = exact.REFERENCES[0]
    mdp = exact.as_mdp(case)
    algorithm = jaxrl.CVaRDQN(
        gamma=0.9,
        min_value=-13,
        max_value=0,
        grid_size=131,
        mean_weight=0.1,
        decay_steps=1e5,
        final_rate_fraction=0.02,
        final_epsilon=1,
        batch_size=256,
    )
    policy = jaxrl.train(algorithm, OneHot(mdp), steps=100_000, eval_every=100_000).policy()
    for alpha, optimum in [(0.1, case["optimal_cvar"][1]), (1, case["optimal_cvar"][-1])]:
        played = jaxrl.evaluate(policy.with_alpha(alpha), OneHot(mdp), episodes=50_000)
        # The best Markov policy is 0.42 short at the first α.
        assert risk.cvar(played.discounted_returns, alpha) == pytest.approx(optimum, abs=0.15)
        assert policy.with_alpha(alpha).predicted_cvar == pytest.approx(optimum, abs=0.3)


@pytest.mark.slow
def test_on_thin_ice_it_gives_up_some_mean_for_a_better_tail():
    found, env = preset("cvar_dqn", "ThinIce", hardware="cpu"), envs.make("ThinIce", physics="c")
    policy = jaxrl.train(found.algorithm, env, steps=found.steps, eval_every=found.steps).policy()
    averse, neutral = (
        jaxrl.evaluate(policy.with_alpha(alpha), env, episodes=2048).discounted_returns
        for alpha in (0.1, 1)
    )
    assert risk.cvar(averse, 0.1) > risk.cvar(neutral, 0.1) + 4 and neutral.mean() > averse.mean()


@pytest.mark.slow
@pytest.mark.parametrize("task", envs.names())
def test_its_preset_traces_on_every_task(task):
    env, key = envs.make(task, physics="c"), jax.random.key(0)
    algorithm = preset("cvar_dqn", task, hardware="cpu").algorithm
    algorithm.check(env)

    def use():
        state, _ = algorithm.step(key, env, algorithm.init(key, env), jnp.int32(0))
        return algorithm.evaluate(key, env, state), algorithm.policy(state).actions

    metrics, actions = jax.eval_shape(use)
    assert metrics["eval/cvar"].shape == () and 2 <= len(actions) <= 43
