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


@pytest.mark.parametrize(
    "physics", ["c", pytest.param("mjx", marks=pytest.mark.slow(optimized=False))]
)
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


def workshop(mass=1.0, friction=1.0, damping=1.0, physics="c", flags=""):
    """Every place where these live that the engine has, with the factors written into the XML."""
    m, f, d = mass, friction, damping
    on_c_and_warp = f"""<motor joint="b" damping="{0.3 * d} {0.1 * d}" armature="{0.2 * m}"/>
        <pid joint="b" input="pos" kp="5" kv="{0.4 * d}"/>"""
    model = mujoco.MjModel.from_xml_string(f"""<mujoco>
    <option timestep=".005" o_friction="{f} {f} {0.01 * f}"><flag {flags}/></option>
    <default><geom density="{1000 * m}" friction="{0.5 * f} {0.01 * f}"/>
      <general ctrlrange="0 1"/></default>
    <worldbody><geom name="floor" type="plane" size="9 9 1"/><site name="o" pos="0 0 2"/>
      <body pos="0 0 1" gravcomp=".5"><geom size=".1" pos=".2 0 0"/><site name="a" pos=".3 0 .2"/>
        <joint name="a" axis="0 1 0" damping="{0.5 * d}" frictionloss="{f}" armature="{0.1 * m}"/>
        <body pos=".4 0 0"><joint name="b" axis="0 1 0"/><geom size=".1" pos=".2 0 0"/>
          <site name="b" pos=".2 0 0"/></body></body>
      <body pos="2 0 .099"><freejoint/><geom size=".1" condim="4"/></body>
      <body pos="4 0 .099"><freejoint/><geom name="paired" size=".1"/></body></worldbody>
    <contact><pair geom1="floor" geom2="paired" friction="{0.3 * f} {0.3 * f}"/></contact>
    <tendon><fixed damping="{0.4 * d}" frictionloss="{0.5 * f}" armature="{0.1 * m}">
        <joint joint="a" coef="1"/><joint joint="b" coef="-1"/></fixed>
      <spatial stiffness="20" springlength=".1"><site site="o"/><site site="a" capstan="{0.3 * f}"/>
        <site site="b"/></spatial></tendon>
    <actuator><position joint="a" kp="9" kv="{2 * d}"/><damper joint="b" kv="{d}"/>
      <velocity joint="b" kv="1"/><muscle joint="a" lengthrange="-1 1"/>
      {on_c_and_warp if physics != "mjx" else ""}</actuator></mujoco>""")
    speeds = np.random.default_rng(0).normal(size=model.nv)
    return envs.MujocoTask(
        name="StepContext",
        model=model,
        reward=lambda before, action, after: 0.0,
        observe=lambda physics: physics.qvel,
        start=lambda key, model: {"qvel": speeds, "act": np.full(model.na, 0.3)},
        substeps=5,
    )


def speeds_and_factors(env):
    def run(key):
        state, outcome = env.step(key, env.reset(key)[0], jnp.full(env.action_space.size, 0.7))
        return outcome.observation, env.view(state).factors

    return jax.device_get(jax.jit(jax.vmap(run))(KEYS[:3]))


FIXED = {"mass": 2, "friction": 0.3, "damping": 0}


@pytest.mark.parametrize(
    ("physics", "options", "flags"),
    [
        *(("c", x, flags) for x in (FIXED, RANGES) for flags in ("", 'override="enable"')),
        *(
            pytest.param(physics, x, "", marks=pytest.mark.slow(optimized=False))
            for physics in ("mjx", "warp")
            for x in (FIXED, RANGES)
        ),
    ],
)
def test_a_factor_reaches_every_place_where_its_quantity_lives(physics, options, flags):
    env = envs.make(workshop(physics=physics, flags=flags), physics=physics, **options)
    for speeds, factors in zip(*speeds_and_factors(env), strict=True):
        task = workshop(*factors.tolist(), physics, flags)
        data = mujoco.MjData(task.model)
        data.qvel, data.act, data.ctrl = task.start(None, task.model)["qvel"], 0.3, 0.7
        mujoco.mj_step(task.model, data, task.substeps)
        np.testing.assert_allclose(speeds, data.qvel, atol=1e-5 if physics == "c" else 1e-3)


def test_legacy_physics_leaves_servos_and_dry_friction_and_is_recorded_only_where_it_matters():
    old = envs.make(workshop(), legacy_physics=True, **FIXED)
    assert (old.model.actuator_biasprm[0, 2], old.model.dof_frictionloss[0]) == (-2, 1)
    assert not old.model.dof_damping.any() and old.describe()["legacy_physics"] is True
    assert envs.make(workshop(), damping=(0, 1)).describe()["legacy_physics"] is False
    for same in (envs.make(workshop(), mass=2), envs.make("Hopper-v5", **FIXED)):
        assert "legacy_physics" not in same.describe()


def test_a_factor_that_would_miss_part_of_an_actuator_is_refused():
    model = mujoco.MjModel.from_xml_string(
        """<mujoco><worldbody><body><joint name="a"/><geom size="1"/></body></worldbody><actuator>
        <dcmotor joint="a" motorconst="1" resistance="1" lugre="1 1 1 2 1" ctrlrange="-1 1"/>
        </actuator></mujoco>"""
    )
    with pytest.raises(jaxrl.ConfigError, match="friction cannot be scaled inside a dcmotor"):
        envs.make(dataclasses.replace(PUCK, model=model), friction=2)
