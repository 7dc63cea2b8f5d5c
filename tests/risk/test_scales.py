"""Whatever the size of a task's returns, a learner finds its CVaR or says that it cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, risk
from jaxrl.experiments import cli
from jaxrl.risk import value_iteration
from jaxrl.risk.budgets import InterpolatedBudgetGrid
from tests.control.mfpo.test_mfpo import learning
from tests.helpers import assert_trees_close, cpu_only
from tests.risk.test_dqn import LINEAR, OneHot, random_networks
from tests.risk.test_problems import Bonus
from tests.toys import Clock, Featureless

GAMMA = 0.9
DQN = jaxrl.CVaRDQN(
    gamma=GAMMA,
    critic=jaxrl.MLP(hidden_sizes=(16,), activation="relu"),
    warmup_steps=320,
    learning_rate=3e-3,
    decay_steps=32_000,
    final_rate_fraction=0.01,
    polyak_rate=0.1,
    replay_size=32_000,
    eval_episodes=4000,
)


def gamble(scale=1, shift=0):
    """Two steps. One action pays 1, and the other 2 and then, one time in ten, -5."""
    transitions = np.zeros((4, 2, 4))
    transitions[0, 0, 1], transitions[0, 1, 1:3], transitions[1:, :, 3] = 1, (0.9, 0.1), 1
    rewards = scale * np.array([[1, 2], [0, 0], [-5, -5], [0, 0]], float)
    rewards[:3] += shift
    return envs.TabularMDP(transitions, rewards, GAMMA)


def best_cvar(alpha, scale=1, shift=0):
    """The sure action is best at α = 0.1, and the gamble at 1."""
    return scale * {0.1: 1, 1: 1.55}[alpha] + (1 + GAMMA) * shift


def costly_gamble():
    return OneHot(gamble(scale=100, shift=-300))


def waiting(gamma=GAMMA, wait=4):
    """A coin pays 0 or -4. After a wait, the last choice is a sure -1.5, or a coin's 0 or -2.

    Each step of the wait costs 0.1, and an action that nobody needs costs 200.
    """
    last, end = wait + 1, wait + 4
    transitions, rewards = np.zeros((2, end + 1, 3, end + 1))
    transitions[0, :, [1, wait + 2]] = transitions[last, 1, [end, wait + 3]] = 0.5
    transitions[wait + 2, :, 2] = transitions[[wait + 3, end], :, end] = 1
    transitions[last, [0, 2], end] = 1
    for state in range(1, last):
        transitions[state, :, state + 1], rewards[state] = 1, -0.1
    rewards[wait + 2], rewards[last, [0, 2]], rewards[wait + 3] = -4, -1.5, -2 / gamma
    rewards[0, 2] = -200
    return envs.TabularMDP(transitions, rewards, gamma)


@pytest.mark.parametrize(("scale", "shift"), [(100, 0), (1e-3, 0), (1, -100)])
def test_value_iteration_brackets_the_cvar_of_scaled_and_shifted_rewards(scale, shift):
    solution = risk.cvar_value_iteration(gamble(scale, shift))
    for alpha in (0.1, 1):
        (lower, upper), best = solution.bounds(alpha), best_cvar(alpha, scale, shift)
        assert lower <= best <= upper and lower == pytest.approx(best, rel=0.02)


def test_the_default_grid_grows_when_one_penalty_stretches_it():
    mdp = waiting()
    best = -4 * GAMMA - 0.1 * (GAMMA ** np.arange(2, 5)).sum() - 1.5 * GAMMA**5
    assert risk.cvar_value_iteration(mdp, 5001).bounds(0.1)[0] < 1.15 * best
    solution = risk.cvar_value_iteration(mdp)
    assert 1.05 * best < solution.bounds(0.1)[0] <= best <= solution.bounds(0.1)[1]


def test_a_default_grid_that_cannot_be_fine_enough_is_refused(monkeypatch):
    monkeypatch.setattr(value_iteration, "_MOST_DEFAULT_WORK", 1e5)
    for attempt in (risk.cvar_value_iteration, jaxrl.CVaRQ().check):
        with pytest.raises(jaxrl.ConfigError, match="5,001 budgets over that range leave the best"):
            attempt(waiting())


def test_sampled_episodes_outlast_any_discount():
    mdp = envs.TabularMDP([[[1]]], [[1]], gamma=0.99999)
    assert mdp.gamma**mdp.episode_length == pytest.approx(1e-6, rel=1e-3)


def test_a_small_alpha_is_scored_on_enough_episodes():
    """One episode in a hundred loses 1, so the worst of ten is seldom that one."""
    transitions, rewards = np.zeros((2, 3, 1, 3))
    transitions[0, 0, 1:], transitions[1:, 0, 1], rewards[0, 0, 2] = (0.99, 0.01), 1, -1
    mdp = envs.TabularMDP(transitions, rewards, GAMMA)
    algorithm = jaxrl.CVaRQ(grid_size=3, alpha=0.02, eval_episodes=10, eval_diagnostics=False)

    def score(key):
        return algorithm.evaluate(key, mdp, algorithm.init(key, mdp))["eval/cvar"]

    scores = jax.jit(jax.vmap(score))(jax.random.split(jax.random.key(0), 200))
    assert scores.mean() == pytest.approx(-0.5, abs=0.05)


def test_a_wider_grid_keeps_the_values():
    online, inputs = random_networks(LINEAR).online, jnp.array([0.3, -1.0])
    wider = InterpolatedBudgetGrid(lowest=-5.5, highest=14.5, gamma=0.8, size=5)
    old, budgets = np.linspace(-3, 7, 5), np.linspace(-5.5, 14.5, 5).clip(-3, 7)
    smooth = online.q_values(inputs) - np.maximum(-old, 0)
    expected = [np.interp(budgets, old, row) + np.maximum(-budgets, 0) for row in smooth]
    np.testing.assert_allclose(online.on_grid(wider).q_values(inputs), expected, atol=1e-5)


@pytest.mark.slow
def test_q_learning_finds_the_cvar_of_scaled_and_shifted_rewards():
    (run,) = jaxrl.train(jaxrl.CVaRQ(), gamble(100, -300), steps=20_000).runs
    assert run.final["eval/cvar"] == pytest.approx(best_cvar(0.1, 100, -300), rel=1e-4)
    assert run.final["eval/predicted_cvar"] == pytest.approx(best_cvar(0.1, 100, -300), rel=0.02)


@pytest.mark.slow
def test_q_learning_fails_where_a_subclass_pays_beyond_its_tables():
    with pytest.raises(jaxrl.DivergedError, match="of the returns lie beyond the grid"):
        jaxrl.train(jaxrl.CVaRQ(grid_size=5), Bonus([[[1]]], [[1]], 0.5), iterations=1)


@pytest.mark.slow
def test_q_learning_takes_the_grid_that_value_iteration_needs():
    mdp = waiting()
    policy = jaxrl.train(jaxrl.CVaRQ(), mdp, iterations=1).policy()
    assert policy.grid.size == len(risk.cvar_value_iteration(mdp).budgets) > 5001


@pytest.mark.parametrize(
    ("scale", "shift"),
    [(100, 0), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(1e-4, 0), (1, -5), (1, 5)])],
)
def test_the_network_finds_the_cvar_of_scaled_and_shifted_rewards(scale, shift):
    env = OneHot(gamble(scale, shift))
    result = jaxrl.train(DQN, env, steps=32_000, eval_every=32_000)
    final, best = result.runs[0].final, best_cvar(0.1, scale, shift)
    assert final["eval/cvar"] == pytest.approx(best, rel=1e-4)
    assert final["eval/predicted_cvar"] == pytest.approx(best, abs=0.3 * scale)
    neutral = result.policy().with_alpha(1).predicted_cvar
    assert neutral == pytest.approx(best_cvar(1, scale, shift), abs=0.15 * scale)


@pytest.mark.slow
def test_the_grid_holds_values_that_pass_a_time_limit():
    """Its episodes earn 4.1, and its values are 10."""
    algorithm = DQN.replace(normalize_observations=False, eval_episodes=100)
    sweep = {"max_value": [None, 5]}
    whole, clipped = jaxrl.train(algorithm, Featureless(), steps=32_000, sweep=sweep).runs
    assert whole.final["eval/predicted_cvar"] == pytest.approx(10, abs=0.4)
    assert "max_value=5 clips this task's returns: the values lose about" in clipped.error


@pytest.mark.slow
def test_a_fixed_range_that_clips_fails_its_run():
    sweep = {"min_value": [-600, 0], "max_value": [50, 300]}
    runs = jaxrl.train(DQN, OneHot(gamble(100)), steps=32_000, sweep=sweep).runs
    assert [run.status == "ok" for run in runs] == [False, False, True, True]
    assert runs[2].final["eval/cvar"] == pytest.approx(100)
    assert "max_value=50 clips" in runs[0].error
    with pytest.raises(jaxrl.DivergedError, match="min_value=-100 clips"):
        jaxrl.train(DQN.replace(min_value=-100, max_value=0), costly_gamble(), steps=32_000)


@pytest.mark.slow
def test_a_shift_that_the_grid_cannot_resolve_fails_its_run():
    with pytest.raises(jaxrl.DivergedError, match=r"within 4\.5 of each other, which grid_size=65"):
        jaxrl.train(DQN, OneHot(gamble(shift=1000)), steps=3200)


@pytest.mark.slow
def test_the_command_line_finds_the_cvar_of_a_users_task(tmp_path, capsys):
    command = ["train", "--algo=cvar_dqn", f"--env={__name__}:costly_gamble", "--steps=48000"]
    command += ["--set=gamma=0.9", "--set=replay_size=48000"]
    assert cli.run([*command, f"--workdir={tmp_path}/a"]) == 0
    (run,) = jaxrl.load_result(tmp_path / "a").runs
    assert run.final["eval/cvar"] == pytest.approx(best_cvar(0.1, 100, -300), rel=1e-4)
    assert cli.run([*command, "--set=min_value=-20", f"--workdir={tmp_path}/b"]) != 0
    assert "min_value=-20 clips" in capsys.readouterr().err


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [
        DQN.replace(warmup_steps=16, exploration_steps=400, eval_episodes=100),
        learning(num_envs=16, eval_diagnostics=False),
    ],
    ids=lambda algorithm: algorithm.name,
)
def test_a_range_that_is_still_growing_continues_as_in_an_unbroken_run(algorithm, tmp_path):
    def train(steps, name):
        options = {"seeds": range(2), "runs_at_once": 2, "workdir": tmp_path / name}
        return jaxrl.train(algorithm, Clock(episode_length=50), steps=steps, **options)

    first, continued, unbroken = train(64, "a"), train(1600, "a"), train(1600, "b")
    assert first.runs[1].final["eval/max_value"] < 5 < 9 < continued.runs[1].final["eval/max_value"]
    assert_trees_close(continued.policy(1), unbroken.policy(1), atol=0)
