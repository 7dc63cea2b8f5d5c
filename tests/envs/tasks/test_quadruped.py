"""The quadruped's frames, reward terms, delay, pushes and commands."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.envs.physics.state import Physics, default_fields
from jaxrl.envs.tasks import quadruped
from jaxrl.experiments.presets import preset

MODEL = mujoco.MjModel.from_xml_path(str(quadruped.MODEL))


def physics_at(qpos=None, qvel=0.0, **state):
    data = mujoco.MjData(MODEL)
    mujoco.mj_resetDataKeyframe(MODEL, data, 0)
    data.qpos, data.qvel = data.qpos if qpos is None else qpos, qvel
    mujoco.mj_forward(MODEL, data)
    fields = {x: jnp.reshape(getattr(data, x), y.shape) for x, y in default_fields(MODEL).items()}
    first = quadruped.init_state(jax.random.key(0), None) | {"noise": jnp.zeros(30)}
    return data, Physics(MODEL, fields, first | state)


def test_the_home_pose_is_the_models_and_every_action_is_within_its_servos_range():
    np.testing.assert_allclose(MODEL.key("home").qpos[7:], quadruped.HOME)
    assert MODEL.opt.timestep * quadruped.SUBSTEPS == quadruped.STEP_SECONDS
    low, high = MODEL.actuator_ctrlrange.T
    assert (np.minimum(quadruped.HOME - low, high - quadruped.HOME) > quadruped.ACTION_SCALE).all()


@pytest.mark.parametrize("seed", range(3))
def test_commands_are_in_the_torsos_frame_as_mujoco_computes_it(seed):
    rng, qpos = np.random.default_rng(seed), MODEL.key("home").qpos.copy()
    qpos[3:7] = (turn := rng.normal(size=4)) / np.linalg.norm(turn)
    data, after = physics_at(qpos, rng.normal(size=MODEL.nv))
    own, torso = np.zeros(6), MODEL.body("torso").id
    mujoco.mj_objectVelocity(MODEL, data, mujoco.mjtObj.mjOBJ_XBODY, torso, own, True)
    before = physics_at(command=jnp.array([own[3] + 0.3, own[4] - 0.4, own[2] + 0.25]))[1]
    metrics = quadruped.metrics(before, jnp.zeros(12), after)
    terms = quadruped.reward(before, jnp.ones(12), after)
    assert metrics["velocity_error"] == pytest.approx(0.5, abs=1e-5)
    assert metrics["turning_error"] == pytest.approx(0.25, abs=1e-5)
    unweighted = {name: x / quadruped.WEIGHTS[name] for name, x in terms.items()}
    expected = {
        "track_velocity": np.exp(-1),
        "track_turning": np.exp(-0.25),
        "bounce": own[5] ** 2,
        "wobble": own[0] ** 2 + own[1] ** 2,
        "tilt": 1 - data.xmat[torso][8] ** 2,
        "action_rate": 12,
    }
    assert {name: unweighted[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_a_delayed_episode_applies_the_action_before():
    for is_delayed, applied in ((False, 1), (True, -1)):
        physics = physics_at(is_delayed=is_delayed, last_action=-jnp.ones(12))[1]
        expected = quadruped.HOME + applied * quadruped.ACTION_SCALE
        np.testing.assert_allclose(quadruped.control(physics, jnp.ones(12)), expected, atol=1e-6)


def test_episodes_differ_in_their_robot_commands_noise_and_pushes():
    env = envs.make("Quadruped", physics="c")

    def episode(key):
        def step(state, key):
            state, outcome = env.step(key, state, jnp.zeros(12))
            true_angles = state.fields["qpos"][7:] - quadruped.HOME
            return state, (state.task_state, outcome, true_angles)

        return jax.lax.scan(step, env.reset(key)[0], jax.random.split(key, 300))[1]

    run = jax.jit(jax.vmap(episode))
    state, outcome, angles = jax.device_get(run(jax.random.split(jax.random.key(0), 24)))
    changed = np.diff(state["command"], axis=1).any(axis=(0, 2))
    assert np.flatnonzero(changed).tolist() == [quadruped.COMMAND_STEPS - 2]
    np.testing.assert_array_equal(outcome.observation["state"][..., 30:33], state["command"])
    errors = outcome.observation["state"][..., 6:18] - angles
    assert errors.std() == pytest.approx(0.02 / np.sqrt(3), rel=0.02)
    masses = outcome.observation["privileged_state"][..., -1]
    assert not np.ptp(masses, axis=1).any() and 10 < masses.min() < masses.max() - 1 < 13
    pushes = state["push"][:, :-1]
    jumps = np.diff(outcome.observation["privileged_state"][..., :2], axis=1)
    pushed = pushes.any(axis=-1)
    assert 20 < pushed.sum() < 55  # 36 are expected.
    assert np.corrcoef(pushes[pushed].ravel(), jumps[pushed].ravel())[0, 1] > 0.8


def test_left_alone_it_stands():
    task = dataclasses.replace(quadruped.quadruped("Still"), perturb=None)
    env = envs.make(task, physics="c")
    step = functools.partial(env.step, jax.random.key(0), action=jnp.zeros(12))
    stand = jax.jit(lambda x: jax.lax.scan(lambda x, _: step(x), env.reset(x)[0], length=150))
    state, outcomes = stand(jax.random.key(0))
    assert not outcomes.terminated.any() and 0.24 < state.fields["qpos"][2] < 0.29
    assert abs(state.fields["qvel"]).max() < 0.05


@pytest.mark.slow
def test_ppo_learns_to_follow_commands_from_what_a_robot_can_measure():
    ppo, env = preset("ppo", "Quadruped", hardware="cpu").algorithm, envs.make("Quadruped")
    result = jaxrl.train(ppo, env, steps=1_200_000, eval_every=1_200_000, progress=False)
    untrained, trained = result.curve("eval/mean/velocity_error")[1]
    assert trained < 0.6 * untrained
    measured = {"state": env.reset(jax.random.key(0))[1]["state"]}
    assert result.policy()(measured).shape == (12,)
