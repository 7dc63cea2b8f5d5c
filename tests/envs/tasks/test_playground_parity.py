import functools
import types

import jax
import mujoco
import numpy as np
import pytest
from mujoco import mjx
from mujoco_playground import registry
from mujoco_playground._src import mjx_env
from scipy import stats

from jaxrl import envs
from jaxrl.envs.physics.state import DERIVED_FIELDS, default_fields
from tests.envs.physics.states import PLAYGROUND, batch_step, load_into, starts, visited


@functools.cache
def playground(name):
    return registry.load(name, config_overrides={"impl": "jax"})


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize("name", PLAYGROUND)
def test_steps_match_from_equal_states(name):
    """Playground's model, stepped by plain MuJoCo and scored by Playground's own functions."""
    # A kick makes the fish diverge, and the finger rarely touches anything.
    count = 1024 if "Finger" in name else 256
    state, actions, (_, ours) = visited(name, count, kick=0.0 if name == "FishSwim" else 10.0)
    reference = playground(name)
    model, data = reference.mj_model, mujoco.MjData(reference.mj_model)
    shapes = {field: x.shape for field, x in default_fields(model).items()}
    stepped, contacts = [], 0
    for index, action in enumerate(actions):
        load_into(data, state, index)
        data.ctrl[:] = action
        mujoco.mj_step(model, data, reference.n_substeps)
        fields = ("qpos", "qvel", *DERIVED_FIELDS)
        stepped.append({x: np.array(getattr(data, x)).reshape(shapes[x]) for x in fields})
        contacts += data.ncon > 0

    def score(fields, action):
        data = types.SimpleNamespace(**fields)
        return reference._get_obs(data, {}), reference._get_reward(data, action, {}, {})

    stacked = jax.tree.map(lambda *x: np.stack(x), *stepped)
    with jax.default_matmul_precision("highest"):
        observations, rewards = jax.jit(jax.vmap(score))(stacked, actions)
    np.testing.assert_allclose(ours.observation, observations, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(ours.reward, rewards, atol=1e-5)
    assert np.ptp(rewards) > 0.1, "These states do not exercise the reward."
    assert not ours.terminated.any()
    env = envs.make(name, physics="c")
    assert (contacts > 10) == (env.task.max_contacts > 0)
    assert env.episode_length == reference._config.episode_length


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize("name", PLAYGROUND)
def test_starts_have_playgrounds_distribution(name, monkeypatch):
    settled = [0]
    monkeypatch.setattr(mjx, "forward", mjx.kinematics)
    monkeypatch.setattr(mjx_env, "step", lambda m, data, ctrl, n: settled.append(n) or data)
    reference, ours = playground(name), starts(name, 1000)

    def draw(key):
        data = reference.reset(key).data
        return {field: getattr(data, field) for field in ("qpos", "qvel", "mocap_pos")}

    drawn = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(2), 1000))
    for field, theirs in drawn.items():
        if theirs.size:
            pairs = (np.reshape(np.array(x), (1000, -1)).round(6) for x in (ours[field], theirs))
            assert stats.ks_2samp(*pairs).pvalue.min() > 1e-4, field
    assert envs.make(name, physics="c").task.settle_steps == settled[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CartpoleSwingup", "HopperStand"])
def test_the_mjx_engine_matches_playgrounds_whole_step(name):
    state, actions, _ = visited(name)
    reference = playground(name)

    def step(fields, action):
        inputs = {field: fields[field] for field in ("qpos", "qvel", "qacc_warmstart")}
        data = mjx.make_data(reference.mj_model, impl="jax").replace(**inputs)
        after = reference.step(mjx_env.State(data, None, 0.0, 0.0, {}, {}), action)
        return after.obs, after.reward

    with jax.default_matmul_precision("highest"):
        observations, rewards = jax.jit(jax.vmap(step))(state.fields, actions)
    _, ours = batch_step(envs.make(name, physics="mjx"))(state, actions)
    np.testing.assert_allclose(ours.observation, observations, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(ours.reward, rewards, atol=1e-5)
