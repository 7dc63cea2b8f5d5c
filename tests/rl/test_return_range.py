import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.rl.collector import Transition
from jaxrl.rl.return_range import ReturnRange


@jax.jit
def ends_after(rewards, terminated, values, gamma):
    never = jnp.zeros_like(terminated)
    rollout = Transition(
        **dict.fromkeys(("observation", "action", "extras", "next_observation")),
        reward=rewards,
        terminated=terminated,
        truncated=never,
        valid=~never,
    )
    return ReturnRange.create(rewards.shape[1]).update(rollout, values, gamma, 1 / (1 - gamma)).ends


def stretches(rewards, terminated, gamma):
    for start in range(len(rewards)):
        length = np.append(terminated[start:], True).argmax() + 1
        own = rewards[start : start + length]
        yield from np.cumsum(own * gamma ** np.arange(len(own)))


@pytest.mark.parametrize("gamma", [0.5, 0.9, 0.99])
def test_it_covers_the_returns_from_every_state_and_little_more(gamma):
    random = np.random.default_rng(0)
    for _ in range(30):
        # Spells of gains and of losses, so that the extremes start in the middle of episodes.
        rewards = random.normal(size=20).repeat(10) + 20 * (random.random(200) < 0.01)
        terminated = random.random(200) < 0.01
        terminated[-1] = True
        sums = [0, *stretches(rewards, terminated, gamma)]
        again = (np.tile(x, 3)[:, None] for x in (rewards, terminated, np.zeros(200)))
        ends = ends_after(*again, gamma)
        ratios = ends / np.array([min(sums), max(sums)])
        assert (ratios > 0.9999).all() and (ratios < 1.2501).all()


def test_a_critics_values_widen_it_only_as_far_as_the_rewards_allow():
    rewards, ongoing = np.ones((1, 1)), np.zeros((1, 1), bool)
    np.testing.assert_allclose(
        ends_after(rewards, ongoing, 4 * rewards, 0.9), [0, 1.25 * 4.6], 1e-6
    )
    np.testing.assert_allclose(ends_after(rewards, ongoing, 1e9 * rewards, 0.9), [0, 12.5], 1e-5)
    np.testing.assert_allclose(ends_after(rewards, ongoing, -1e9 * rewards, 0.9), [0, 1.25])
    np.testing.assert_allclose(ends_after(rewards, ~ongoing, 1e9 * rewards, 0.9), [0, 1.25])
