"""Stated ranges are true, and score the episodes that a NaN cuts short."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.core.score_ranges import stated_range
from jaxrl.envs.tasks import catalog
from jaxrl.envs.tasks.classic import ClassicState
from jaxrl.rl import evaluation
from tests.toys import Clock, Constant

STILL = Constant(action=jnp.zeros(1))


@pytest.mark.parametrize("name", ["FourGoals", "Detour", "TwoHills"])
def test_a_point_tasks_range_is_that_of_its_rewards(name):
    env, line = envs.make(name), np.linspace(-1.5, 1.5, 301)
    returns = 30 * jax.vmap(env.reward)(np.reshape(np.meshgrid(line, line), (2, -1)).T)
    low, high = env.score_range
    assert low <= returns.min() < low + 1 and high - 1 < returns.max() <= high


def test_the_pendulums_range_is_that_of_its_costliest_step():
    env, state = envs.make("Pendulum-v1"), ClassicState(position=np.pi, velocity=8.0)
    lowest = 200 * env.step(None, state, np.array([2.0]))[1].reward
    assert lowest - 1 < env.score_range[0] <= lowest


def test_every_control_suite_task_has_its_range_and_a_changed_copy_has_none():
    assert {catalog.SCORE_RANGES[name] for name in catalog.playground_names()} == {(0, 1000)}
    env = envs.make("CartpoleBalance", physics="c")
    assert env.score_range == (0, 1000) and "score_range" not in env.describe()
    assert envs.make(dataclasses.replace(env.task, name="Mine"), physics="c").score_range is None


def test_a_problems_range_holds_for_its_return_alone_and_a_familys_for_its_shares():
    config = {"env": {"name": "Mine", "family": "text"}, "score_range": [-3, 0]}
    ranges = [stated_range(config, f"eval/{x}") for x in ("reward", "loss", "rankc")]
    assert ranges == [(-3, 0), None, (0, 1)]


@dataclasses.dataclass
class Fragile(Clock):
    """Every step costs 1, and so many of the episodes break at their second."""

    share: float = 0.4

    def step(self, key, state, action):
        state, outcome = super().step(key, state, action)
        breaks = (state["age"] == 2) & (state["draw"] < self.share)
        return state, outcome.replace(reward=jnp.where(breaks, jnp.nan, -1.0))


@pytest.mark.parametrize(
    ("share", "score_range", "worst", "discounted"),
    [(0.4, None, -5, -1.9375), (1, None, -5, -1.9375), (0.4, (-10, 0), -10, -1 - 2 * 0.9375)],
)
def test_breaking_the_simulation_saves_no_costs(share, score_range, worst, discounted):
    env = Fragile(share=share)
    env.score_range = score_range
    keys = jax.random.split(jax.random.key(0), 20)
    for played in (
        jaxrl.evaluate(STILL, env, episodes=20, gamma=0.5),
        evaluation.play(keys, env, STILL, gamma=0.5),
    ):
        assert played.nonfinite.any()
        np.testing.assert_allclose(played.returns, np.where(played.nonfinite, worst, -5))
        expected = np.where(played.nonfinite, discounted, -1.9375)
        np.testing.assert_allclose(played.discounted_returns, expected)
