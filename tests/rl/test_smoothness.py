import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.control import smoothness_score
from jaxrl.core.policy import Decision, Policy
from jaxrl.rl.smoothness import MAX_SCORED_STEPS, action_change
from tests.toys import Clock, Constant

score = jax.jit(smoothness_score)


def by_numpy(actions):
    n = len(actions)
    amplitudes = np.abs(np.fft.fft(actions, axis=0))[: n // 2]
    return np.mean(2 / n * (np.arange(n // 2) / n) @ amplitudes)


def test_a_sine_scores_its_amplitude_times_its_frequency():
    wave = 40 + 1.5 * np.sin(2 * np.pi * 20 * np.arange(200) / 200)
    np.testing.assert_allclose(score(wave[:, None]), 0.15, rtol=1e-3)


def test_only_the_mean_change_sees_the_fastest_chatter():
    chatter = (-1.0) ** np.arange(200)[:, None]
    assert score(chatter) < 1e-5
    assert action_change(chatter, 200) == 2


def test_an_episode_of_any_length_scores_as_if_it_had_no_padding():
    actions = np.random.default_rng(0).normal(size=(300, 3))
    for length in (1, 2, 3, 4, 17, 128, 299, 300):
        padded = np.where(np.arange(300)[:, None] < length, actions, np.nan)
        np.testing.assert_allclose(score(padded, length), by_numpy(actions[:length]), 1e-4, 1e-6)
        changes = np.abs(np.diff(actions[:length], axis=0))
        expected = changes.mean() if length > 1 else 0
        np.testing.assert_allclose(action_change(padded, length), expected, rtol=1e-5)


def test_the_longest_episode_is_scored_and_a_longer_one_refused():
    actions = np.random.default_rng(1).normal(size=(MAX_SCORED_STEPS + 1, 1))
    for length in (MAX_SCORED_STEPS - 1, MAX_SCORED_STEPS):
        np.testing.assert_allclose(score(actions[1:], length), by_numpy(actions[1:][:length]), 1e-4)
    for wrong in (actions, actions[:9, 0]):
        with pytest.raises(jaxrl.ConfigError, match="1 to 65,536 steps"):
            smoothness_score(wrong)


class Wave(Policy):
    def act(self, key, carry, observation, reward):
        return Decision(action=3 * jnp.sin(observation[:1]))

    def batch_shape(self, observation):
        return ()


@pytest.mark.parametrize(
    ("env", "steps"),
    [
        (Clock(episode_length=2e1), 20),
        (Clock(episode_length=50, terminate_at=13), 13),
        (Clock(episode_length=50, poison_at=9), 8),
    ],
)
def test_evaluation_scores_the_actions_played_in_the_tasks_units(env, steps):
    played, actions = jaxrl.evaluate(Wave(), env, episodes=2), 3 * np.sin(np.arange(steps))
    np.testing.assert_allclose(played.smoothness, by_numpy(actions[:, None]), rtol=1e-4)
    np.testing.assert_allclose(played.action_change, np.abs(np.diff(actions)).mean(), rtol=1e-5)


def test_a_huge_time_limit_is_evaluated_without_a_smoothness():
    env = Clock(episode_length=10**9, terminate_at=3)
    played = jaxrl.evaluate(Constant(action=jnp.zeros(1)), env, episodes=2)
    assert played.smoothness is None and list(played.returns) == [3, 3]
