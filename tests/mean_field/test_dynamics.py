"""The exact step, its adjoint, and the sampled forms that must agree with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, mean_field
from jaxrl.mean_field import kernel
from jaxrl.mean_field.flow import sampled_flow
from jaxrl.mean_field.game import aggregate_of
from jaxrl.mean_field.noise import choose_paths
from jaxrl.mean_field.policies import PopulationTable
from tests.mean_field.helpers import SMALL_GAMES, at, random_logits, small, some_path, tilted

every_game = pytest.mark.parametrize("game", [*map(small, SMALL_GAMES)], ids=SMALL_GAMES)


def random_flow(game):
    return mean_field.roll_out(jax.nn.softmax(random_logits(game)), game, noise=some_path(game))


@every_game
def test_the_expectation_is_the_adjoint_of_the_push_which_keeps_mass_and_sign(game):
    @jax.jit
    def both_ways(shares, table, values, time):
        now = aggregate_of(game, time, shares, at(some_path(game), 3))
        return kernel.push_forward(game, now, table), kernel.expected_next(game, now, values)

    for seed in range(5):
        random = np.random.default_rng(seed)
        shares, values = (
            random.dirichlet([0.5] * game.num_states),
            random.normal(size=game.num_states),
        )
        table = random.dirichlet([0.5] * game.num_actions, game.num_states)
        pushed, expected = jax.device_get(both_ways(shares, table, values, seed))
        assert pushed.min() >= 0 and pushed.sum() == pytest.approx(1, abs=1e-6)
        assert pushed @ values == pytest.approx(shares @ (table * expected).sum(1), abs=1e-6)


@every_game
def test_backward_values_are_the_forward_sum_and_the_greedy_policy_earns_the_best(game):
    flow = random_flow(game)

    @jax.jit
    def solve(flow):
        best = mean_field.best_response_values(game, flow)
        greedy = flow.replace(
            tables=jax.nn.one_hot(best.action_values.argmax(-1), game.num_actions)
        )
        rewards = jax.vmap(lambda *x: kernel.rewards(game, *x))(*flow.transitions())
        return best, rewards, *(mean_field.policy_values(game, x) for x in (flow, greedy))

    best, rewards, own, of_greedy = jax.device_get(solve(flow))
    steps = np.einsum("ts,tsa,tsa->t", flow.aggregates.distribution[:-1], flow.tables, rewards)
    assert own.expected_return == pytest.approx(steps @ game.gamma ** np.arange(len(steps)), 1e-5)
    assert (
        best.action_values[0].max(1) >= (flow.tables * own.action_values)[0].sum(1) - 1e-5
    ).all()
    assert best.expected_return > own.expected_return
    np.testing.assert_allclose(of_greedy.action_values, best.action_values, 1e-6, 1e-6)


def test_uniform_consumption_follows_the_closed_form_to_its_steady_state():
    game = envs.make("Macroeconomy", common_noise=False)
    aggregates = jax.device_get(mean_field.roll_out(tilted(game, 0, 0), game).aggregates)
    summary = aggregates.summary
    wealth, income = summary["mean_wealth"], game.income_grid.mean()
    np.testing.assert_allclose(game.income_grid, [0.1, 0.30731, 0.63741, 1.16304, 2], atol=1e-5)
    np.testing.assert_allclose(summary["mean_income"], 0.84155, atol=1e-5)
    np.testing.assert_allclose(wealth[:3], [16.4616, 9.4566, 5.7332], atol=1e-4)
    rate, wage = (summary[name][:, None, None] for name in ("interest_rate", "wage"))
    resources = (1 + rate) * game.wealth_grid[:, None] + wage * game.income_grid
    above_the_cap = np.maximum(resources[..., None] * np.arange(0.025, 1, 0.05) - 99, 0).mean(-1)
    lost = (aggregates.distribution * above_the_cap.reshape(129, -1)).sum(1)
    saved = (wealth + wealth**0.36 * income**0.64) / 2
    np.testing.assert_allclose(wealth[1:], (saved - lost)[:-1], 1e-5)
    last = [summary[name][-1] for name in ("mean_wealth", "interest_rate", "wage")]
    np.testing.assert_allclose(last, [income, 0.36, 0.64], 1e-5)


def test_the_economys_switches_and_logarithmic_utility():
    game = small("Macroeconomy", common_noise=False, idiosyncratic_noise=False, risk_aversion=1)
    assert not game.draw_noise(jax.random.key(0)).any()
    now, after = (at(random_flow(game).aggregates, time) for time in (0, 1))
    assert (kernel.moves(game, now)[0] % 3 == np.arange(36)[:, None] % 3).all()
    assert (kernel.disturbances(game, now)[0] == np.arange(36)).all()
    resources = (1 + now.summary["interest_rate"]) * 99 + 2 * now.summary["wage"]
    expected = np.log(resources * np.array([0.1, 0.3, 0.5, 0.7, 0.9]))
    np.testing.assert_allclose(kernel.rewards(game, now, after)[-1], expected, 1e-6)


def test_nobody_enters_or_passes_the_bar():
    game = envs.make("BeachBar")
    table = jax.nn.softmax(3 * random_logits(game))
    for bar in (25, 62):
        flow = mean_field.roll_out(table, game, noise=game.noise_path(bar, stays_open=False))
        assert not flow.aggregates.distribution[:, bar].any()
        np.testing.assert_allclose(flow.aggregates.distribution[:, :bar].sum(1), bar / 100, 1e-5)


def test_the_two_shocks_are_mirror_images_and_none_keeps_the_mean():
    game = envs.make("LinearQuadratic")
    up, none, down = (
        mean_field.roll_out(tilted(game, 0, 0), game, noise=game.noise_path(z)).aggregates
        for z in (1, 0, -1)
    )
    np.testing.assert_allclose(none.summary["mean"], 49, 1e-5)
    np.testing.assert_allclose(up.distribution, down.distribution[:, ::-1], atol=1e-6)
    assert up.summary["mean"][8] < 20


def test_an_agents_own_noise_is_scaled_and_rounded_half_to_even():
    game = envs.LinearQuadratic(volatility=0.5, correlation=0)
    assert game.disturb(jnp.array(10), None)[0].tolist() == [8, 9, 10, 10, 10, 11, 12]
    assert game.disturb(jnp.array(11), None)[0].tolist() == [10, 10, 10, 11, 12, 12, 12]


@every_game
def test_sampled_populations_approach_the_exact_one_as_the_root_of_their_size(game):
    exact, noise = random_flow(game), some_path(game)
    policy, places = PopulationTable(probabilities=exact.tables), np.linspace(0, 1, game.num_states)
    expected_return = mean_field.policy_values(game, exact).expected_return

    def errors(size):
        keys = jax.random.split(jax.random.key(size), 128)
        flows, returns = jax.jit(jax.vmap(lambda k: sampled_flow(k, policy, game, noise, size)))(
            keys
        )
        gaps = np.asarray(flows.aggregates.distribution - exact.aggregates.distribution) @ places
        return gaps[:, -1], np.asarray(returns.mean(1) - expected_return)

    for few, many in zip(errors(100), errors(2500), strict=True):
        # A bias would not shrink, and 25 times the agents would not give a fifth of the error.
        assert 3.3 < np.sqrt(np.mean(few**2) / np.mean(many**2)) < 7.5


@every_game
def test_one_agent_in_the_frozen_population_earns_the_exact_return(game):
    game = game.replace(gamma=1)
    policy = PopulationTable(probabilities=jax.nn.softmax(random_logits(game)))
    exact = mean_field.evaluate(policy, game, paths=3)
    view = mean_field.AgentView(game, exact.aggregates, exact.weights)
    played = jaxrl.evaluate(policy, view, episodes=20_480, deterministic=False)
    assert (played.lengths == game.horizon).all()
    error = played.returns.std() / np.sqrt(20_480)
    assert abs(played.returns.mean() - exact.policy_return) < 4 * error


def test_the_agents_clock_runs_and_its_last_reward_reads_the_true_last_mean():
    game = small("LinearQuadratic", idiosyncratic_noise=False)
    exact = mean_field.evaluate(tilted(game, 3, 0), game, noise=game.noise_path(1))
    view, key = mean_field.AgentView(game, exact.aggregates, exact.weights), jax.random.key(0)
    means, (agent, _), step = (
        exact.aggregates.summary["mean"][0],
        view.reset(key),
        jax.jit(view.step),
    )
    for time in range(1, 7):
        before, (agent, outcome) = agent["state"], step(key, agent, 3)
        assert outcome.observation["public"][0] == pytest.approx(means[time] / 21)
        assert outcome.observation.keys() == {"state", "public"}
        assert outcome.terminated == (time == 6) and not outcome.truncated
    assert abs(means[6] - means[5]) > 0.3 and abs(means[6] - 10) > 3
    assert outcome.reward == pytest.approx(-0.5 * (means[6] - before) ** 2)


def test_drawn_paths_follow_their_probabilities():
    game = small("BeachBar", closure_probability=0.2)
    drawn = choose_paths(jax.random.key(0), game, 5000, enumerate_up_to=9).noise
    assert drawn["open"][:, 2].all() and drawn["open"][:, 3].mean() == pytest.approx(0.8, abs=0.02)
    assert np.unique(drawn["bar"]).tolist() == [2, 3, 4, 5, 6]
    listed = choose_paths(None, game, 5000, enumerate_up_to=10)
    np.testing.assert_allclose(listed.weights, [0.16, 0.04] * 5)
    economy = choose_paths(jax.random.key(0), small("Macroeconomy"), 5000, 5000).noise
    np.testing.assert_allclose(economy.std(0)[:3], [0, 0.2, 0.2 * np.hypot(1, 0.9)], rtol=0.03)
