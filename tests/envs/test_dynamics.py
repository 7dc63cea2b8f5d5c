"""Factors on mass, friction and damping, against closed forms and models edited by hand."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl import envs
from tests.toys import Walk

RANGES = {"mass": (0.5, 2), "friction": (0.2, 1), "damping": (0, 3)}
KEYS = jax.random.split(jax.random.key(0), 24)
PUCK = envs.MujocoTask(
    name="Puck",
    model=mujoco.MjModel.from_xml_string(
        """<mujoco><option timestep="0.01"/><worldbody><body>
        <joint name="rail" type="slide" axis="1 0 0"/><geom size=".1" mass="4"/>
        </body></worldbody><actuator><motor joint="rail" ctrlrange="-9 9"/></actuator></mujoco>"""
    ),
    reward=lambda before, action, after: after.qvel[0],
    observe=lambda physics: physics.factors,
    start=lambda key, model: {},
    episode_length=2,
)


def by_hand(model, mass, friction, damping):
    model = copy.copy(model)
    for field in (model.body_mass, model.body_inertia, model.dof_armature):
        field *= mass
    model.geom_friction *= friction
    model.dof_damping *= damping
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


def after_steps(env, count):
    def run(key):
        state, _ = env.reset(key)
        actions = jax.random.uniform(key, (count, env.action_space.size), minval=-1)
        return jax.lax.scan(lambda x, a: (env.step(key, x, a)[0], None), state, actions)[0]

    return jax.device_get(jax.jit(jax.vmap(run))(KEYS))


@pytest.mark.parametrize("physics", ["c", "mjx"])
def test_a_push_accelerates_each_episodes_own_mass(physics):
    env = envs.make(PUCK, physics=physics, mass=(0.5, 2), friction=3)

    def pushed(key):
        state, factors = env.reset(key)
        speed = jax.value_and_grad(lambda force: env.step(key, state, force)[1].reward)
        return factors, *speed(jnp.array([8.0]))

    factors, speeds, slopes = jax.jit(jax.vmap(pushed))(jax.random.split(KEYS[0], 256))
    np.testing.assert_allclose(speeds, 0.01 * 8 / (4 * factors[:, 0]), rtol=1e-5)
    np.testing.assert_allclose(slopes[:, 0], 0.01 / (4 * factors[:, 0]), rtol=1e-4)
    assert stats.kstest(factors[:, 0], stats.uniform(0.5, 1.5).cdf).pvalue > 0.01
    assert (factors[:, 1:] == np.array([3, 1])).all()


@pytest.mark.parametrize(
    ("name", "physics"),
    [
        ("Hopper-v5", "c"),
        ("Ant-v5", "c"),
        pytest.param("Hopper-v5", "mjx", marks=pytest.mark.slow),
        pytest.param("Hopper-v5", "warp", marks=pytest.mark.slow),
    ],
)
def test_a_step_in_contact_is_that_of_a_model_edited_by_hand(name, physics):
    reference, env = (envs.make(name, physics=x, **RANGES) for x in ("c", physics))
    states, action = after_steps(reference, 25), jnp.full(env.action_space.size, 0.5)
    after = jax.jit(jax.vmap(env.step, (0, 0, None)))(KEYS, states, action)[0].fields["qvel"]
    errors, contacts = [], 0
    for index, factors in enumerate(states.fields["factors"]):
        for scales in (factors, (1, 1, 1)):
            data = mujoco.MjData(model := by_hand(envs.make(name).model, *scales))
            for field in ("qpos", "qvel", "qacc_warmstart"):
                setattr(data, field, states.fields[field][index])
            data.ctrl = action
            mujoco.mj_step(model, data, env.task.substeps)
            errors.append(abs(data.qvel - after[index]).max())
        contacts += data.ncon > 0
    assert contacts >= 4 and min(errors[1::2]) > 0.02
    assert max(errors[::2]) < 1e-4 if physics == "c" else np.median(errors[::2]) < 1e-3


def test_fixed_factors_give_the_constants_that_mujoco_derives():
    model = envs.make("HumanoidStand", mass=3, friction=0.5, damping=[2]).model
    expected = by_hand(envs.make("HumanoidStand").model, 3, 0.5, 2)
    arrays = (x for x in dir(model) if isinstance(getattr(model, x), np.ndarray) and x[0] != "_")
    for name in arrays:
        np.testing.assert_allclose(
            getattr(model, name), getattr(expected, name), 1e-9, 1e-9, err_msg=name
        )


def test_randomising_leaves_the_starts_as_they_were():
    plain, random = (envs.make("Hopper-v5", **options) for options in ({}, RANGES))
    np.testing.assert_array_equal(plain.reset(KEYS[0])[1], random.reset(KEYS[0])[1])
    assert "dynamics" not in plain.describe() and random.describe()["dynamics"]["mass"] == [0.5, 2]


class Push(Walk):
    def evaluate(self, key, problem, state):
        return {"eval/return": problem.step(key, problem.reset(key)[0], jnp.array([8.0]))[1].reward}


def test_a_sweep_gives_each_run_its_own_task_and_continues(tmp_path):
    for iterations, masses in ((1, [1, 4.0, (0.1, 0.2)]), (2, [1.0, 4, [0.1, 0.2]])):
        options = {"iterations": iterations, "seeds": range(2), "workdir": tmp_path}
        result = jaxrl.train(Push(), envs.make(PUCK), sweep={"env.mass": masses}, **options)
    assert [run.overrides["env.mass"] for run in result.runs] == [1, 4, [0.1, 0.2]] * 2
    scores = np.reshape([run.final["eval/return"] for run in result.runs], (2, 3))
    np.testing.assert_allclose(scores[:, :2], [[0.02, 0.005]] * 2, rtol=1e-5)
    assert (abs(scores[:, 2] - 0.15) < 0.05).all() and scores[0, 2] != scores[1, 2]


def test_a_sweep_refuses_a_task_that_it_could_not_make_again():
    env = envs.make(dataclasses.replace(PUCK))
    env.episode_length = 7
    with pytest.raises(jaxrl.ConfigError, match="changed after it was made"):
        jaxrl.train(Push(), env, iterations=1, sweep={"env.mass": [1, 2]})
    with pytest.raises(jaxrl.ConfigError, match="would be equal"):
        jaxrl.train(Push(), envs.make(PUCK), iterations=1, sweep={"env.mass": [(1, 2), [1, 2]]})
