import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, risk
from jaxrl.risk.budgets import RoundedBudgetGrid
from jaxrl.risk.value_iteration import BudgetBackup, in_float64
from tests.risk import exact
from tests.risk.exact import REFERENCES

# The largest gap over α between the optimum and the lower table, from an independent program.
GAPS = {
    101: [0.901, 0.384, 0.839, 0.478],
    1001: [0.139, 0.038, 0.149, 0.031],
    10_001: [0.011, 0.000, 0.007, 0.005],
}


@functools.cache
def solved(index, size):
    return risk.cvar_value_iteration(exact.as_mdp(REFERENCES[index]), grid_size=size)


@pytest.mark.parametrize("size", GAPS)
@pytest.mark.parametrize("index", range(4))
def test_the_bracket_holds_the_optimum_and_the_policy_attains_it(index, size):
    case, solution = REFERENCES[index], solved(index, size)
    gamma, spacing = case["gamma"], np.diff(solution.budgets)[0]
    gaps = []
    for alpha, optimum in zip(case["alphas"], case["optimal_cvar"], strict=True):
        lower, upper = solution.bounds(alpha)
        achieved = exact.policy_cvar(solution.policy(alpha), case, alpha)
        rounding, between = gamma * spacing / (alpha * (1 - gamma)), (1 - alpha) * spacing
        assert optimum - rounding - between <= lower <= achieved <= optimum + 1e-9
        assert optimum <= upper <= optimum + rounding + between
        if size > 101:
            assert achieved == pytest.approx(optimum, abs=1e-9)
        if size == 10_001:
            assert upper - lower < 0.06
            assert max(optimum - lower, abs(upper - between - optimum)) < 0.03
        gaps.append(optimum - lower)
    assert max(gaps) == pytest.approx(GAPS[size][index], abs=7e-4)


@pytest.mark.parametrize("size", [3, 100])
def test_the_bracket_holds_the_best_of_all_policies_on_random_mdps(size):
    alphas, widths = (0.003, 0.1, 0.37, 1), []
    for seed in range(60):
        case = exact.random_case(seed)
        mdp = exact.as_mdp(case)
        solution, slack = risk.cvar_value_iteration(mdp, size), 1e-12 * mdp.return_limit
        for alpha, optimum in zip(alphas, exact.best_cvars(case, alphas), strict=True):
            lower, upper = solution.bounds(alpha)
            achieved = exact.policy_cvar(solution.policy(alpha), case, alpha)
            assert lower <= achieved <= optimum + slack and optimum <= upper, (seed, alpha)
            widths.append((upper - lower) / mdp.return_limit)
    assert np.median(widths) < 4 / size


def test_the_exhaustive_search_finds_the_reference_optima():
    case = REFERENCES[0]
    np.testing.assert_allclose(exact.best_cvars(case, case["alphas"]), case["optimal_cvar"])


def test_no_markov_policy_is_optimal_at_every_alpha():
    case = REFERENCES[0]
    transitions, rewards = np.array(case["transitions"]), np.array(case["rewards"])
    states, best = np.arange(9), -np.inf
    for choices in np.ndindex(*[2] * 8, 1):
        only = {"transitions": transitions[states, choices, None], "start": 0, "gamma": 0.9}
        only["rewards"] = rewards[states, choices, None]
        best = max(best, *exact.best_cvars(only, [0.1]))
    achieved = exact.policy_cvar(solved(0, 1001).policy(0.1), case, 0.1)
    assert achieved - best == pytest.approx(0.421, abs=1e-3)


def test_redistributed_rewards_telescope():
    random = np.random.default_rng(0)
    for _ in range(20):
        rewards, gamma, first = random.normal(0, 2, 8), random.uniform(0.5, 1), random.normal(0, 3)
        discounts, budgets = gamma ** np.arange(8), [first]
        for reward in rewards[:-1]:
            budgets.append((reward + budgets[-1]) / gamma)
        total = discounts @ np.array(risk.redistributed_reward(rewards, np.array(budgets)))
        expected = max(-first, 0) - max(-(discounts @ rewards + first), 0)
        assert total == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("outward", [False, True])
@pytest.mark.parametrize("name", ["CraterWalk", "FrozenLake-v1"])
def test_the_backup_contracts_to_one_fixed_point_from_any_table(name, outward):
    mdp, random = envs.make(name), np.random.default_rng(0)
    solution = risk.cvar_value_iteration(mdp, 21)
    fixed = solution.upper_q_values if outward else solution.lower_q_values
    with in_float64():
        backup = jax.jit(BudgetBackup.create(mdp, 21, outward=outward).__call__)
        first, second = random.normal(0, 100, (2, *fixed.shape))
        assert abs(backup(first) - backup(second)).max() <= 0.9 * abs(first - second).max()
        assert abs(backup(first + 1) - backup(first)).max() == pytest.approx(0.9)
        for _ in range(250):
            first = backup(first)
    np.testing.assert_allclose(first, fixed, rtol=0, atol=1e-5)


@pytest.mark.parametrize("index", range(4))
def test_the_grids_ends_are_the_risk_neutral_values_and_zero(index):
    case, solution = REFERENCES[index], solved(index, 1001)
    neutral = exact.neutral_q_values(case)
    np.testing.assert_allclose(solution.lower_q_values[..., 0], neutral, atol=1e-9)
    np.testing.assert_allclose(solution.lower_q_values[..., -1], 0, atol=1e-9)
    assert solution.bounds(1)[0] == pytest.approx(neutral[case["start"]].max(), abs=1e-4)


def test_a_loose_tolerance_widens_the_bracket_and_keeps_it_true():
    forever = envs.TabularMDP(np.ones((1, 1, 1)), [[-1]], gamma=0.9)
    loose, tight = (risk.cvar_value_iteration(forever, 21, tolerance=x) for x in (0.5, None))
    for alpha in (0.1, 1):
        assert loose.bounds(alpha)[0] <= -10 <= loose.bounds(alpha)[1]
    assert tight.bounds(1)[0] == pytest.approx(-10, abs=1e-4)
    assert loose.sweeps < 20 < tight.sweeps


@pytest.mark.parametrize("outward", [False, True])
def test_budgets_round_as_exact_arithmetic_does_in_every_program(outward):
    grid = RoundedBudgetGrid.create(40.0, 0.9, 101, outward=outward)
    for reward in (-4, -2.5, -0.8, 0, 0.8, 4):
        expected = []
        for point in range(-50, 51):
            moved = (point + Fraction(str(reward)) / Fraction(8, 10)) / Fraction(9, 10)
            size = min(math.ceil(abs(moved)) if outward else math.floor(abs(moved)), 50)
            expected.append(50 + (size if moved > 0 else -size))
        assert grid.next_points(reward).tolist() == expected
    fine = RoundedBudgetGrid.create(37.7, 0.93, 200_001, outward=outward)
    rewards = np.random.default_rng(0).normal(size=(8, 1)).astype(np.float32)
    optimized = (
        jax.jit(fine.next_points).lower(rewards).compile({"xla_backend_optimization_level": 3})
    )
    np.testing.assert_array_equal(optimized(rewards), fine.next_points(rewards))


def test_with_a_safe_budget_the_policy_still_earns_what_it_can():
    transitions = np.zeros((3, 2, 3))
    transitions[0, :, 1] = transitions[1:, :, 2] = 1
    mdp = envs.TabularMDP(transitions, [[1, 1], [1, 2], [0, 0]], gamma=0.5)
    policy = risk.cvar_value_iteration(mdp, 21).policy(0.5)
    safe = policy.initial_carry().replace(position=jnp.float32(20))
    assert not policy.q_values[1, :, 20].any() and policy.act(None, safe, 1, 0).action == 1


def test_rounding_error_does_not_part_actions_that_tie():
    mdp = envs.TabularMDP(np.ones((1, 2, 1)), [[0, 1]], gamma=0.9)
    policy = risk.cvar_value_iteration(mdp, 5001).policy(0.5)
    choices = jax.jit(jax.vmap(policy.choose, (None, 0)))(0, policy.grid.positions[2500:])
    assert choices.all()  # No budget from 0 up can be missed, so the mean decides.


def test_a_saved_policy_takes_any_alpha_when_it_is_loaded(tmp_path):
    case = REFERENCES[2]
    solved(2, 1001).policy(1).save(tmp_path / "a.npz")
    for alpha, optimum in zip(case["alphas"], case["optimal_cvar"], strict=True):
        policy = jaxrl.load_policy(tmp_path / "a.npz", alpha=alpha)
        assert exact.policy_cvar(policy, case, alpha) == pytest.approx(optimum)
        assert policy.predicted_cvar == pytest.approx(solved(2, 1001).bounds(alpha)[0], abs=1e-3)


@pytest.mark.slow
def test_the_crater_has_the_figures_of_an_independent_program():
    mdp = envs.make("CraterWalk")
    solution = risk.cvar_value_iteration(mdp, 5001)
    jaxrl.evaluate(solution.policy(1), mdp, episodes=1)  # JAX has now seen the tables in float32.
    assert risk.cvar_value_iteration(mdp, 5001).bounds(0.2) == solution.bounds(0.2)
    neutral = jaxrl.evaluate(solution.policy(1), mdp, episodes=50_000).discounted_returns
    rows = [(0.05, -10.65, -10.36, -10.53, -14.68), (0.2, -9.09, -8.81, -9.00, -10.68)]
    for alpha, lower, upper, achieved, by_neutral in [*rows, (1, -6.76, -6.66, -6.76, -6.77)]:
        upper += (1 - alpha) * 0.044
        assert solution.bounds(alpha) == pytest.approx((lower, upper), abs=0.006)
        played = jaxrl.evaluate(solution.policy(alpha), mdp, episodes=50_000)
        assert risk.cvar(played.discounted_returns, alpha) == pytest.approx(achieved, abs=0.15)
        assert risk.cvar(neutral, alpha) == pytest.approx(by_neutral, abs=0.2)


def test_cvar_splits_the_outcome_at_the_quantile():
    assert risk.cvar([5, -10, 0, 0], 0.5) == pytest.approx(-5)
    assert risk.cvar([0, -10], 0.1, weights=[95, 5]) == pytest.approx(-5)
    np.testing.assert_allclose(risk.cvar([[1, 2, 3], [6, 5, 4]], 1), [2, 5])
    assert risk.cvar([1, np.inf], 0.5) == 1 and np.isnan(risk.cvar([1, np.nan], 0.5))
    random = np.random.default_rng(0)
    for alpha in random.uniform(0.001, 1, 20):
        values, chances = random.integers(-5, 5, 12), random.dirichlet(np.ones(12))
        expected = exact.tail_mean(np.stack([values, chances], axis=1), alpha)
        assert risk.cvar(values, alpha, chances) == pytest.approx(expected, abs=1e-4)
