import numpy as np

from jaxrl import envs
from jaxrl.experiments.papers.mfpo import reproduction as mfpo


def test_the_four_goals_pay_alike_and_episodes_count_for_the_goal_that_they_end_at():
    env, ends = envs.make("FourGoals"), []
    for action in ([1, 0], [0, 7], [0, 1], [-1, 0], [1, 1]):
        state, rewards = env.reset(None)[0], []
        for _ in range(5):
            state, outcome = env.step(None, state, np.float32(action))
            rewards.append(outcome.reward)
        ends.append(outcome.observation)
        if 0 in action:
            np.testing.assert_allclose(rewards, [-0.8, -0.6, -0.4, -0.2, 0], atol=1e-6)
    assert list(mfpo.goal_shares(np.array(ends))) == [0.2, 0.4, 0.2, 0]
