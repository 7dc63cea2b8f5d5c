import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

import jaxrl
from jaxrl import envs, risk
from jaxrl.core import hardware
from jaxrl.envs import TabularMDP
from tests.risk import exact
from tests.toys import Clock, Constant

P = np.array([[[0.5, 0.5, 0], [0, 0.1, 0.9]], [[0, 0, 1], [1, 0, 0]], [[0, 0, 1], [0, 0, 1]]])
R = np.array([[1, -1], [2, 0], [0, 0]])


def make(**changes):
    return TabularMDP(**{"transitions": P, "rewards": R, "gamma": 0.9, "start": 0} | changes)


def changed(array, index, value):
    array = array.astype(float)
    array[index] = value
    return array


def outcomes_of(env, state, action, count=20_000):
    keys = jax.random.split(jax.random.key(0), count)
    return jax.jit(jax.vmap(env.step, (0, None, None)))(keys, state, action)[1]


def test_arrays_as_users_hold_them_give_the_same_mdp():
    expected = risk.cvar_value_iteration(make(), 21).bounds(0.3)
    for changes in (
        {"transitions": P.tolist(), "rewards": R.tolist(), "start": [1, 0, 0]},
        {"transitions": jnp.array(P), "rewards": jnp.array(R), "start": jnp.array(0)},
        {"transitions": np.asfortranarray(P), "gamma": np.array(0.9), "start": np.int64(0)},
        {"rewards": np.where(P > 0, R[..., None], 1000)},  # What cannot happen does not count.
    ):
        found = risk.cvar_value_iteration(make(**changes), 21).bounds(0.3)
        assert found == pytest.approx(expected, abs=1e-6)


def test_it_keeps_its_own_copy_and_its_description_follows_the_tables():
    rewards = R.astype(float)
    mdp = make(rewards=rewards)
    rewards[0, 0] = 5
    assert mdp.describe() == make().describe() != make(rewards=rewards).describe()
    assert mdp.describe() != make(start=1).describe() and mdp.outcomes.rewards.max() == 2


def test_steps_and_starts_are_drawn_from_the_tables():
    mdp = make(start=[0.25, 0.75, 0], rewards=np.arange(18).reshape(3, 2, 3) * (P < 1))
    stepped = outcomes_of(mdp, 0, 1)
    np.testing.assert_allclose(np.bincount(stepped.observation) / 20_000, P[0, 1], atol=0.007)
    np.testing.assert_array_equal(stepped.reward, 3 + stepped.observation)
    np.testing.assert_array_equal(stepped.terminated, stepped.observation == 2)
    starts = jax.vmap(mdp.reset)(jax.random.split(jax.random.key(0), 20_000))[1]
    np.testing.assert_allclose(np.bincount(starts) / 20_000, [0.25, 0.75], atol=0.01)


def test_an_absorbing_state_that_pays_is_not_terminal():
    assert not make(rewards=changed(R, (2, 1), -1)).outcomes.terminated.any()


@pytest.mark.parametrize("name", sorted(set(envs.names("tabular")) - {"CraterWalk"}))
def test_a_toy_text_table_has_the_values_of_gymnasiums_lists(name):
    table = gymnasium.make(name).unwrapped
    values = np.zeros(len(table.P))
    rows = np.array([(s, a, *x) for s in table.P for a in table.P[s] for x in table.P[s][a]], float)
    states, actions, following = rows[:, [0, 1, 3]].astype(int).T
    for _ in range(150):
        q_values = np.zeros((len(values), table.action_space.n))
        gains = rows[:, 2] * (rows[:, 4] + 0.8 * (1 - rows[:, 5]) * values[following])
        np.add.at(q_values, (states, actions), gains)
        values = q_values.max(axis=1)
    solution = risk.cvar_value_iteration(envs.make(name, gamma=0.8), 3)
    np.testing.assert_allclose(solution.lower_q_values[..., 0], q_values, atol=1e-5)
    assert solution.bounds(1)[0] == pytest.approx(table.initial_state_distrib @ values, abs=1e-4)


def test_a_fall_and_a_bump_that_end_in_one_state_keep_their_own_rewards():
    stepped = outcomes_of(envs.make("CliffWalkingSlippery-v1"), 36, 1)
    pairs, counts = np.unique([stepped.observation, stepped.reward], axis=1, return_counts=True)
    assert pairs.T.tolist() == [[24, -1], [36, -100], [36, -1]]
    np.testing.assert_allclose(counts / 20_000, 1 / 3, atol=0.01)


def test_a_policy_plays_gymnasiums_own_environment():
    env = gymnasium.make("CliffWalking-v1")
    policy = risk.cvar_value_iteration(TabularMDP.from_gymnasium(env, gamma=0.9), 3).policy(1)
    (observation, _), carry, reward, rewards = env.reset(seed=0), policy.initial_carry(), 0, []
    for _ in range(13):
        decision = policy.act(None, carry, observation, reward)
        observation, reward, terminated, _, _ = env.step(int(decision.action))
        carry, rewards = decision.carry, [*rewards, reward]
    assert terminated and rewards == [-1] * 13


def test_the_ice_breaks_rarely_and_only_under_a_fast_puck():
    env = envs.make("ThinIce", physics="c")
    state = jax.jit(env.reset)(jax.random.key(0))[0]
    for place, speed, chance in [(0.0, 0.8, 0.03), (0.0, 0.6, 0), (0.25, 1.0, 0)]:
        # Damping balances the motor, so the speed stays as it is.
        steady = {"qpos": jnp.array([place, 0]), "qvel": jnp.array([speed, 0])}
        stepped = outcomes_of(
            env, state.replace(fields=state.fields | steady), steady["qvel"], 5000
        )
        distance = 0.5 - place - 0.2 * speed
        extra = stepped.reward + 0.5 + distance
        np.testing.assert_allclose(extra, -15 * (extra < -1), atol=1e-5)
        assert (extra < -1).mean() == pytest.approx(chance, rel=0.25)
        assert stepped.terminated.all() == (distance < 0.15)


def test_a_task_of_ones_own_may_still_be_called_thin_ice():
    task = dataclasses.replace(envs.make("ThinIce", physics="c").task, episode_length=7)
    assert envs.make(task, physics="c").episode_length == 7


def test_evaluation_discounts_each_episode_until_its_end():
    policy = Constant(action=jnp.zeros(1))
    played = jaxrl.evaluate(policy, Clock(terminate_at=3), episodes=2, gamma=0.5)
    assert played.discounted_returns.tolist() == [1.75, 1.75]


TWO_STATES = TabularMDP(np.full((2, 2, 2), 0.5), np.ones((2, 2)), gamma=0.9)


class Shaped(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward - 1, *rest


class ShapedLake(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


class Bonus(TabularMDP):
    def step(self, key, state, action):
        state, outcome = super().step(key, state, action)
        return state, outcome.replace(reward=outcome.reward + 100)


def solution():
    return risk.cvar_value_iteration(make(), 21)


def from_gymnasium(name, wrap=lambda env: env, **options):
    return TabularMDP.from_gymnasium(wrap(gymnasium.make(name, **options)), gamma=0.9)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: make(transitions=changed(P, (1, 0, 0), 0.1)), r"transitions\[1, 0\] sums to 1.1,"),
        (lambda: make(transitions=changed(P, 2, 0)), "terminal state must lead to itself"),
        (lambda: make(transitions=changed(P, (0, 0), [2, -1, 0])), r"\[0, 0, 1\] is -1, but"),
        (lambda: make(transitions=changed(P, (0, 0, 0), np.nan)), "is nan, but must be finite"),
        (lambda: make(transitions=P.swapaxes(0, 1)), "swap the first two axes"),
        (lambda: make(transitions=[[[1]], [[1, 0]]]), "transitions must be a rectangular array"),
        (lambda: make(transitions=np.zeros((0, 2, 0))), r"its shape is \(0, 2, 0\)"),
        (lambda: make(rewards=changed(R, (1, 1), np.inf)), r"rewards\[1, 1\] is inf"),
        (lambda: make(rewards=R.T), r"rewards must have the shape \(3, 2\)"),
        (lambda: make(rewards=R * 1e35), "Scale them down"),
        *[(lambda x=x: make(gamma=x), "gamma=") for x in (0, 1, 1.5, np.nan, "0.9")],
        *[(lambda x=x: make(start=x), "start") for x in (3, -1, 0.5, None, [1, 0], [1, 1, 0])],
        *[(lambda x=x: solution().bounds(x), "alpha=") for x in (0, -0.1, 1.01, np.nan)],
        (lambda: solution().policy(0), "alpha=0 must be a finite number above 0 and at most 1"),
        (lambda: solution().policy(1).with_alpha(2), "alpha=2"),
        (lambda: solution().policy(1)(0), "This policy has a memory"),
        (lambda: (p := solution().policy(1)).act(None, p.initial_carry(), 3, 0), "no state from"),
        (lambda: jaxrl.evaluate(solution().policy(1), envs.make("CartPole-v1")), "table's states"),
        (lambda: Constant(action=0).with_alpha(0.1), "only to a CVaR policy"),
        (lambda: risk.cvar([], 0.1), "at least one return"),
        (lambda: risk.cvar([[1], [1, 2]], 0.1), "returns must be a rectangular array"),
        (lambda: risk.cvar([1, 2], 0.1, [2, -1]), "weights must be finite, not negative"),
        (lambda: jaxrl.evaluate(solution().policy(1), TWO_STATES), "knows 3 states, and .* has 2"),
        (lambda: risk.cvar_value_iteration(TWO_STATES, 2_000_001), "at most 1000001"),
        (lambda: from_gymnasium("FrozenLake-v1", Shaped), "knows nothing of Shaped"),
        (lambda: TabularMDP.from_gymnasium(ShapedLake(), gamma=0.9), "of ShapedLake.step"),
        (lambda: risk.cvar_value_iteration(make(), 1), "grid_size=1"),
        (lambda: risk.cvar_value_iteration(make(), 10**12), "grid_size=.* is too large"),
        (lambda: risk.cvar_value_iteration(make(gamma=1 - 1e-7)), "limit is 100,000"),
        (lambda: risk.cvar_value_iteration(Clock()), "needs a jaxrl.envs.TabularMDP"),
        (lambda: jaxrl.CVaRQ().check(Clock()), "CVaRDQN takes other"),
        (lambda: jaxrl.CVaRQ(alpha=1e-6), "needs 9,999,990 episodes"),
        (lambda: risk.cvar_value_iteration(Bonus([[[1]]], [[1]], 0.5)), "nothing of Bonus's own"),
        (lambda: jaxrl.evaluate(solution().policy(1), make(gamma=0.5)), "and .* has gamma=0.5"),
        (lambda: jaxrl.CVaRDQN().check(make()), "Use CVaRQ"),
        (lambda: jaxrl.CVaRDQN(min_value=0, max_value=0), "must span the returns"),
        (lambda: jaxrl.CVaRDQN(grid_size=10**6).check(Clock()), "action_layout=axes"),
        (lambda: envs.make("CraterWalk", gamma=1), "gamma=1"),
        (lambda: envs.make("CraterWalk", slips=0), "Did you mean slip"),
        (lambda: TabularMDP.from_gymnasium("Taxi-v4", gamma=0.9), r"gymnasium\.make"),
        (lambda: from_gymnasium("Blackjack-v1"), "has no tables"),
        (lambda: from_gymnasium("Taxi-v4", fickle_passenger=True), "fickle"),
        (
            lambda: from_gymnasium("FrozenLake-v1", lambda e: gymnasium.wrappers.ClipReward(e, 0)),
            "knows nothing of ClipReward",
        ),
    ],
)
def test_bad_input_is_refused_by_its_cause(attempt, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        attempt()


def test_a_grid_too_large_for_memory_is_refused_with_the_largest_that_fits(monkeypatch):
    monkeypatch.setattr(hardware, "usable_memory", lambda: 10**8)
    mdp = exact.as_mdp(exact.REFERENCES[0])
    with pytest.raises(jaxrl.ConfigError, match=r"grid_size=900,001 .* GB of memory.* 99,205"):
        risk.cvar_value_iteration(mdp, 900_001)
    with pytest.raises(jaxrl.ConfigError, match="grid_size=900,001"):
        jaxrl.train(jaxrl.CVaRQ(grid_size=900_001), mdp, steps=1)
    with pytest.raises(jaxrl.ConfigError, match="eval_diagnostics=False"):
        jaxrl.CVaRQ(grid_size=200_001).check(mdp)
