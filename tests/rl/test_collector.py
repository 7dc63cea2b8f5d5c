import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.rl import collector
from tests.toys import Clock, Constant

POLICY = Constant(action=jnp.zeros(1))


def roll_out(env, steps, num_envs=1, stagger=False):
    @jax.jit
    def run(key):
        slots = collector.init_slots(key, env, POLICY, num_envs, stagger=stagger)
        return collector.collect(key, env, POLICY, slots, steps)[1:]

    transitions, metrics = jax.device_get(run(jax.random.key(0)))
    return transitions, to_numbers(as_tallies(metrics))


def test_a_time_limit_truncates_and_keeps_the_true_successor():
    rollout, metrics = roll_out(Clock(episode_length=3), steps=7)
    np.testing.assert_array_equal(rollout.observation[:, 0, 0], [0, 1, 2, 0, 1, 2, 0])
    np.testing.assert_array_equal(rollout.next_observation[:, 0, 0], [1, 2, 3, 1, 2, 3, 1])
    np.testing.assert_array_equal(rollout.truncated[:, 0], [0, 0, 1, 0, 0, 1, 0])
    assert not rollout.terminated.any()
    assert metrics == {"train/return": 3, "train/episode_length": 3, "nonfinite/transitions": 0}


def test_every_episode_starts_from_a_fresh_draw_with_fresh_memory():
    rollout, _ = roll_out(Clock(terminate_at=3), steps=60, num_envs=2)
    first_observations = rollout.observation[::3]
    assert len(np.unique(first_observations[..., 1])) == 2 * 20
    assert not first_observations[..., 0].any()
    assert rollout.terminated[2::3].all() and not rollout.truncated.any()
    # Before each decision: how often the policy had acted, and the rewards that it had been shown.
    np.testing.assert_array_equal(rollout.extras[:, 0], [[0, 0], [1, 0], [2, 1]] * 20)


def test_staggering_spreads_the_first_endings_and_keeps_them_out_of_the_return():
    rollout, metrics = roll_out(Clock(episode_length=8), steps=16, num_envs=4, stagger=True)
    endings = [np.flatnonzero(slot).tolist() for slot in rollout.truncated.T]
    assert endings == [[1, 9], [3, 11], [5, 13], [7, 15]]
    assert metrics["train/return"] == 8
    starts = rollout.observation[rollout.observation[..., 0] == 0]
    assert len(np.unique(starts[:, 1])) == len(starts) == 11


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("poisoned", ["reward", "observation"])
def test_a_nonfinite_step_is_counted_blanked_and_ends_its_episode(poisoned, poison):
    rollout, metrics = roll_out(Clock(poison_at=3, poison=poison, poisoned=poisoned), steps=5)
    np.testing.assert_array_equal(rollout.valid[:, 0], [1, 1, 0, 1, 1])
    np.testing.assert_array_equal(rollout.next_observation[:, 0, 0], [1, 2, 0, 1, 2])
    np.testing.assert_array_equal(rollout.reward[:, 0], [1, 1, 0, 1, 1])
    assert metrics == {"nonfinite/transitions": 1}


@pytest.mark.parametrize(
    ("env", "total", "length", "nonfinite"),
    [
        (Clock(), 5, 5, False),
        (Clock(terminate_at=2), 2, 2, False),
        (Clock(poison_at=4), 3, 4, True),
    ],
)
def test_evaluation_stops_at_the_first_ending(env, total, length, nonfinite):
    played = jaxrl.evaluate(POLICY, env, episodes=3)
    assert played.returns.tolist() == [total] * 3
    assert played.lengths.tolist() == [length] * 3
    assert played.nonfinite.tolist() == [nonfinite] * 3


def test_a_changed_array_or_class_attribute_is_seen():
    class Paying(Clock):
        rate = 1

        def step(self, key, state, action):
            state, outcome = super().step(key, state, action)
            return state, outcome.replace(reward=self.rate * self.table[-1])

    env, totals = Paying(), []
    for Paying.rate, env.table in ((1, np.ones(99)), (1, 2 * np.ones(99)), (3, 2 * np.ones(99))):
        totals += jaxrl.evaluate(POLICY, env, episodes=1).returns.tolist()
    assert totals == [5, 10, 30]


def test_evaluation_keeps_episodes_of_unequal_length_apart():
    class RandomLength(Clock):
        def step(self, key, state, action):
            state, outcome = super().step(key, state, action)
            return state, outcome.replace(terminated=state["age"] >= 4 * state["draw"])

    played = jaxrl.evaluate(POLICY, RandomLength(), episodes=2048)
    np.testing.assert_array_equal(played.returns, played.lengths)
    np.testing.assert_allclose(np.bincount(played.lengths) / 2048, [0, *[0.25] * 4], atol=0.03)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state, step: (state, step.replace(reward=jnp.ones(1))), "reward .* scalar"),
        (lambda state, step: ({**state, "age": 1.5}, step), r"age changes from int32\[\] to float"),
        (lambda state, step: (state, step.replace(observation=jnp.ones(3))), "observation changes"),
        (lambda state, step: (state, step.observation, step.reward), "must return .*TimeStep"),
    ],
)
def test_a_faulty_environment_is_refused_before_compiling(change, message):
    class Faulty(Clock):
        def step(self, key, state, action):
            return change(*super().step(key, state, action))

    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.train(jaxrl.PPO(), Faulty(), steps=1)
