import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.control import DQN
from jaxrl.core import schedules
from jaxrl.rl.experience import Minibatch
from tests.helpers import assert_trees_equal
from tests.toys import Aim

KEY = jax.random.key(0)
# On one-hot observations Q is a table: a row of the kernel, plus the bias.
TABLE = DQN(critic=jaxrl.MLP(hidden_sizes=()), normalize_observations=False, optimizer="sgd")
ONLINE, TARGET = np.float32([[1, 5, 2], [7, 0, 3]]), np.float32([[10, 20, 30], [-4, 6, 2]])
BATCH = Minibatch(
    actor_inputs=(),
    next_actor_inputs=(),
    critic_inputs=np.eye(2, dtype=np.float32)[[0, 1, 1]],
    next_critic_inputs=np.eye(2, dtype=np.float32)[[1, 0, 0]],
    action=np.int32([2, 1, 2]),
    reward=np.float32([4.5, -1, 0]),
    discount=np.float32([0.5, 0.5, 0]),
)


def tables(dqn):
    learner = jax.jit(dqn.init_learner)(KEY, jnp.zeros(2), jaxrl.Discrete(size=3))
    online, target = (
        {"body": {}, "output": {"kernel": x, "bias": np.zeros(3, np.float32)}}
        for x in (ONLINE, TARGET)
    )
    return learner.replace(online=learner.online.replace(params=online), target_params=target)


@pytest.mark.parametrize(("double_q", "expected"), [(True, [2.5, 9, 0]), (False, [7.5, 14, 0])])
def test_targets_by_hand(double_q, expected):
    dqn = TABLE.replace(double_q=double_q)
    np.testing.assert_allclose(jax.jit(dqn.td_targets)(tables(dqn), BATCH), expected)


@pytest.mark.parametrize(
    ("loss", "total", "slopes"),
    [("squared", 0.125 + 40.5 + 4.5, [-0.5, -9, 3]), ("huber", 0.125 + 8.5 + 2.5, [-0.5, -1, 1])],
)
def test_an_update_descends_the_error_of_the_action_taken(loss, total, slopes):
    """The errors are 2 - 2.5, 0 - 9 and 3 - 0."""
    dqn = TABLE.replace(loss=loss, learning_rate=0.3, polyak_rate=0.25)
    after, report = jax.jit(dqn.update)(KEY, tables(dqn), BATCH, 0)
    assert report.values["loss/critic"] == pytest.approx(total / 3)
    expected = ONLINE.copy()
    expected[[0, 1, 1], BATCH.action] -= 0.1 * np.array(slopes)
    np.testing.assert_allclose(after.online.params["output"]["kernel"], expected, 1e-6)
    followed = after.target_params["output"]["kernel"]
    np.testing.assert_allclose(followed, 0.75 * TARGET + 0.25 * expected, 1e-6)


def test_the_target_is_copied_at_the_end_of_each_period():
    dqn = TABLE.replace(target_period=3, polyak_rate=1)
    before, update = tables(dqn), jax.jit(dqn.update)
    for count in range(6):
        after = update(KEY, before, BATCH, count)[0]
        expected = after.online.params if count in (2, 5) else before.target_params
        assert_trees_equal(after.target_params, expected)


def test_exploration_follows_the_budget_and_the_policy_is_greedy():
    dqn = TABLE.replace(num_envs=10, warmup_steps=20)
    dqn = schedules.fitted(dqn, steps=400, iterations=40)
    np.testing.assert_allclose(dqn.epsilon(jnp.array([1, 2, 5, 99])), [1, 0.82, 0.55, 0.1], 1e-5)
    state = jaxrl.extend.OffPolicyState(learner=tables(dqn), replay=(), slots=())
    first_state = np.tile(np.float32([1, 0]), (6000, 1))
    explored = dqn.explorer(None, state, jnp.int32(5))(first_state, KEY)
    shares = np.bincount(explored) / len(explored)
    np.testing.assert_allclose(shares, 0.55 / 3 + np.array([0, 0.45, 0]), atol=0.02)
    assert list(dqn.policy(state)(np.eye(2), KEY)) == [1, 0]


@dataclasses.dataclass
class Corridor(jaxrl.Environment):
    """Action 0 leaves with a reward of 1. Action 1 walks on, and pays 0.5 once it is at the end."""

    episode_length: int = 4
    action_space = jaxrl.Discrete(size=2)

    def reset(self, key):
        return jnp.int32(0), jax.nn.one_hot(0, 3)

    def step(self, key, state, action):
        after = jnp.minimum(state + 1, 2)
        reward = jnp.where(action == 0, 1.0, 0.5 * (state == 2))
        outcome = {"reward": reward, "terminated": action == 0}
        return after, jaxrl.TimeStep(observation=jax.nn.one_hot(after, 3), **outcome)


def test_it_finds_the_optimal_values_past_a_time_limit_but_not_past_termination():
    """Staying at the end is worth 0.5 / (1 - 0.8), although no episode stays for three steps."""
    dqn = TABLE.replace(gamma=0.8, learning_rate=0.05, polyak_rate=0.2, replay_size=2000)
    dqn, env = dqn.replace(warmup_steps=100, exploration_steps=4000), Corridor()

    def step(iteration, state):
        return dqn.step(jax.random.fold_in(KEY, iteration), env, state, iteration)[0]

    policy = dqn.policy(jax.jit(lambda: jax.lax.fori_loop(0, 1500, step, dqn.init(KEY, env)))())
    values = jax.vmap(policy.q_values)(jnp.eye(3))
    np.testing.assert_allclose(values, [[1, 1.6], [1, 2], [1, 2.5]], atol=0.01)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DQN().check(Aim()), "needs discrete actions, and those of Aim are continuous"),
        (lambda: DQN(critic_keys=("x",)).check(envs.make("CartPole-v1")), "is one array"),
        (lambda: DQN(loss="hubber"), "Did you mean huber"),
        (lambda: DQN(num_envs=8, replay_size=7), "replay_size=7 must hold"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        make()
