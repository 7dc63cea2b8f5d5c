import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, risk
from jaxrl.experiments.benchmarks import numpy_q_learning
from jaxrl.risk import q_learning
from jaxrl.risk.budgets import RoundedBudgetGrid
from jaxrl.rl import collector
from jaxrl.rl.collector import Transition
from tests.risk import exact
from tests.risk.exact import REFERENCES

GRID = RoundedBudgetGrid.create(10.0, 0.8, 21)
REWARDS = np.array([-2, -0.7, 0, 1.3], np.float32)


def random_steps(count, actions):
    random = np.random.default_rng(0)
    steps = Transition(
        observation=random.integers(3, size=count),
        action=random.integers(actions, size=count),
        extras=(),
        reward=random.choice(REWARDS, count),
        next_observation=random.integers(3, size=count),
        terminated=random.random(count) < 0.2,
        truncated=random.random(count) < 0.3,
        valid=np.arange(count) % 7 != 6,
    )
    q_values = random.normal(size=(3, actions, 21)).astype(np.float32)
    return steps, q_learning.CVaRTable(q_values=q_values, visits=np.zeros((3, actions), np.int32))


@pytest.mark.parametrize(("known", "actions"), [(None, 3), (REWARDS, 2)])
def test_updates_are_the_papers_one_after_another(known, actions):
    steps, table = random_steps(60, actions)
    algorithm = jaxrl.CVaRQ(
        learning_rate=0.9, rate_decay=0.5, decay_power=0.8, final_rate_fraction=0.4
    )
    learnt = jax.jit(lambda *x: q_learning.learn(algorithm, GRID, *x, known))(table, steps)
    expected, visits, budgets = table.q_values.copy(), table.visits.copy(), np.arange(-10, 11)
    for index in np.flatnonzero(steps.valid):
        step = jax.tree.map(lambda x, index=index: x[index], steps)
        pair, total = (step.observation, step.action), budgets + float(step.reward)
        moved = np.trunc(total / 0.8 * (1 + 1e-9)).clip(-10, 10).astype(int) + 10
        following = expected[step.next_observation].max(axis=0)[moved] * (not step.terminated)
        targets = np.maximum(-budgets, 0) - np.maximum(-total, 0) + 0.8 * following
        rate = 0.9 * max(0.4, (1 + 0.5 * visits[pair]) ** -0.8)
        expected[pair] += rate * (targets - expected[pair])
        visits[pair] += 1
    np.testing.assert_allclose(learnt.q_values, expected, atol=1e-5)
    np.testing.assert_array_equal(learnt.visits, visits)


def test_one_transition_changes_every_budget_of_one_row_and_no_other():
    steps, table = random_steps(1, 2)
    learnt = jax.jit(lambda *x: q_learning.learn(jaxrl.CVaRQ(), GRID, *x))(table, steps)
    expected = np.zeros((3, 2, 21), bool)
    expected[steps.observation, steps.action] = True
    np.testing.assert_array_equal(learnt.q_values != table.q_values, expected)


def test_each_exploring_episode_draws_a_budget_and_carries_it_along():
    mdp = envs.TabularMDP(np.ones((1, 2, 1)), [[-1, -1]], gamma=0.5, episode_length=2)
    algorithm, key = jaxrl.CVaRQ(grid_size=5, epsilon=0.2, num_envs=4000), jax.random.key(0)

    @jax.jit
    def explore():
        state = algorithm.init(key, mdp)
        # The second action is best with a negative budget.
        q_values = state.table.q_values.at[0, 1].set(-state.grid.budgets - 0.1)
        explorer = algorithm._explorer(state.table.replace(q_values=q_values), state.grid)
        return collector.collect(key, mdp, explorer, state.slots, 3)[1].action

    # Of the budgets -2 to 2, two start negative, and after a cost of 1 three are.
    shares = 0.1 + 0.8 * np.array([2, 3, 2]) / 5
    np.testing.assert_allclose(explore().mean(axis=1), shares, atol=0.025)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "index", [2, *(pytest.param(x, marks=pytest.mark.slow) for x in (0, 1, 3))]
)
def test_it_converges_to_value_iteration_and_to_optimal_policies(index):
    case = REFERENCES[index]
    mdp = exact.as_mdp(case)
    algorithm = jaxrl.CVaRQ(grid_size=1001, rate_decay=1, decay_power=0.9, final_rate_fraction=0)
    result = jaxrl.train(algorithm, mdp, steps=300_000, eval_every=300_000)
    policy, final = result.policy(), result.runs[0].final
    errors = abs(np.array(policy.q_values) - risk.cvar_value_iteration(mdp, 1001).lower_q_values)
    assert errors.max() < 0.07 and final["eval/largest_q_error"] == pytest.approx(
        errors.max(), 1e-3
    )
    for alpha, optimum in zip(case["alphas"], case["optimal_cvar"], strict=True):
        assert exact.policy_cvar(policy.with_alpha(alpha), case, alpha) == pytest.approx(optimum)
    assert final["eval/cvar"] == pytest.approx(case["optimal_cvar"][1], abs=0.3)


def test_the_benchmarks_numpy_version_learns_the_same_table():
    mdp = exact.as_mdp(REFERENCES[2])
    tables = {**vars(mdp.outcomes), "gamma": mdp.gamma, "start": mdp.start, "episode_length": 9}
    learnt = numpy_q_learning.learn(tables, 101, 50_000, seed=0)
    expected = risk.cvar_value_iteration(mdp, 101).lower_q_values
    assert abs(learnt - expected).mean() < 0.03 < abs(expected).mean() / 10
