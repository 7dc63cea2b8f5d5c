import gymnasium
import jax
import numpy as np
import pytest
from scipy import stats

from jaxrl import envs
from jaxrl.envs.tasks.classic import ClassicState
from tests.envs.physics.states import GYMNASIUM, batch_step, load_into, visited

CLASSIC = ["Pendulum-v1", "CartPole-v1"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pytest.mark.slow(optimized=False)) if "Humanoid" in x else x
        for x in GYMNASIUM
    ],
)
def test_steps_match_from_equal_states(name):
    state, actions, (_, ours) = visited(name)
    reference = gymnasium.make(name).unwrapped
    contacts = 0
    for index, action in enumerate(actions):
        load_into(reference.data, state, index)
        # Gymnasium measures progress from positions left over from the previous step.
        for field in {"xpos", "xipos"} & state.fields.keys():
            getattr(reference.data, field)[:] = state.fields[field][index]
        observation, reward, terminated, _, _ = reference.step(action)
        np.testing.assert_allclose(ours.observation[index], observation, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(ours.reward[index], reward, rtol=1e-5, atol=1e-4)
        assert ours.terminated[index] == terminated
        contacts += reference.data.ncon > 0
    if name != "Reacher-v5":
        assert contacts > 30
    if name not in ("Reacher-v5", "HalfCheetah-v5"):
        assert 0 < ours.terminated.mean() < 1


@pytest.mark.parametrize("name", CLASSIC)
def test_classic_steps_match_from_equal_states(name):
    env, reference = envs.make(name), gymnasium.make(name).unwrapped
    rng = np.random.default_rng(0)
    if name == "CartPole-v1":
        states = rng.uniform(-1, 1, (300, 4)) * [2.6, 3, 0.25, 3]
        position, velocity, actions = states[:, ::2], states[:, 1::2], rng.integers(2, size=300)
    else:
        states = rng.uniform(-8, 8, (300, 2))
        position, velocity, actions = *states.T, rng.uniform(-3, 3, (300, 1))
    state = ClassicState(position=position, velocity=velocity, steps=np.zeros(300, int))
    _, ours = batch_step(env)(state, actions)
    for index, action in enumerate(actions):
        reference.reset()
        reference.state = states[index]
        observation, reward, terminated, _, _ = reference.step(action)
        np.testing.assert_allclose(ours.observation[index], observation, atol=1e-5)
        np.testing.assert_allclose(ours.reward[index], reward, atol=1e-5)
        assert ours.terminated[index] == terminated


@pytest.mark.parametrize("name", GYMNASIUM + CLASSIC)
def test_first_observations_spaces_and_limits_match(name):
    env, reference = envs.make(name), gymnasium.make(name)
    _, ours = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 500))
    ours = np.asarray(ours)
    theirs = np.array([reference.reset(seed=seed)[0] for seed in range(500)])
    constant = theirs.std(0) < 1e-6
    np.testing.assert_allclose(ours[0, constant], theirs[0, constant], atol=1e-5)
    assert stats.ks_2samp(ours[:, ~constant], theirs[:, ~constant]).pvalue.min() > 1e-5
    assert env.episode_length == reference.spec.max_episode_steps
    if name == "CartPole-v1":
        assert env.action_space.size == reference.action_space.n
    else:
        np.testing.assert_allclose(env.action_space.low, reference.action_space.low)
        np.testing.assert_allclose(env.action_space.high, reference.action_space.high)
