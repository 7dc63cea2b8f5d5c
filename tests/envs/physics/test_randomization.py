"""A task's `randomize`, against the C engine on models that are compiled with the drawn values."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.envs.physics import models
from jaxrl.envs.physics.constants import Constants
from jaxrl.envs.physics.dynamics import model_array
from jaxrl.envs.physics.state import RANDOMIZABLE
from jaxrl.envs.physics.templates import without_simple_bodies
from tests.control.diffsim.test_short_horizon import TINY
from tests.envs.physics.test_dynamics import PUCK, RANGES, Push, speeds_and_factors, workshop

KEYS = jax.random.split(jax.random.key(0), 6)
SLOW = pytest.mark.slow(optimized=False)
# The box, the ball and the cart are simple bodies, and the dumbbell has a tree of bounding boxes.
# Only the second geom of the shin collides.
YARD = """<mujoco><option timestep=".004" integrator="{}"/>
  <default><general ctrlrange="0 1"/><geom conaffinity="0"/></default>
  <worldbody><geom name="floor" type="plane" size="9 9 1" conaffinity="1"/>
    <body pos="3 0 0"><geom size=".1" pos="0 .3 0" conaffinity="2" contype="0"/>
      <geom size=".1" pos="0 -.3 0" conaffinity="2" contype="0"/></body>
    <body name="arm" pos="0 0 1" euler="10 0 20" gravcomp=".5"><geom size=".1" pos=".2 0 0"/>
      <joint name="a" axis="0 1 0" range="-1 1" frictionloss=".3"/><site name="a" pos=".2 0 0"/>
      <body pos=".4 0 0"><joint name="b" axis="0 1 0" springref="20"/>
        <geom type="capsule" size=".04" fromto="0 0 0 .2 .1 0"/><body name="massless" pos=".1 0 0"/>
        <body pos=".3 0 0"><joint type="ball"/><geom size=".05" pos=".1 0 0"/></body></body></body>
    <body name="box" pos="1 0 .099"><freejoint/><geom type="box" size=".3 .2 .1"/></body>
    <body pos="2 0 .099"><freejoint/><geom name="paired" size=".1"/></body>
    <body name="dumbbell" pos="3 0 .199"><freejoint/><geom size=".1" pos="0 .3 0" contype="2"/>
      <geom size=".1" pos="0 -.3 0" contype="2"/></body>
    <body name="shin" pos="5 0 .249"><freejoint/><geom size=".02 .1" type="capsule" contype="0"/>
      <geom size=".05" pos="0 0 -.2"/></body>
    <body name="cart" pos="4 0 1"><joint name="c" type="slide" range="0.01 1" armature=".5"/>
      <geom size=".1"/></body></worldbody>
  <contact><pair geom1="floor" geom2="paired" friction=".3 .3"/></contact>
  <tendon><fixed name="t" armature=".1" frictionloss=".2"><joint joint="a" coef="1"/>
    <joint joint="b" coef="-2"/></fixed></tendon>
  <equality><tendon tendon1="t" solref=".2 1"/></equality>
  <actuator><position joint="a" kp="9"/><motor joint="b" gear="3" forcerange="-.5 .5"/>
    <muscle joint="a" lengthrange="-1 1" scale="20"/><motor joint="c" gear="20"/>
    <general joint="b" gaintype="affine" gainprm="1"/></actuator></mujoco>"""


def uniform(key, shape, low, high):
    return jax.random.uniform(key, shape, minval=low, maxval=high)


def everything(key, model):
    keys = iter(jax.random.split(key, 32))

    def around(name, low=0.5, high=1.5):
        return (x := model_array(model, name)) * uniform(next(keys), x.shape, low, high)

    def sometimes(shape, low, high):
        return uniform(next(keys), shape, low, high) * jax.random.bernoulli(next(keys), 0.6, shape)

    is_scalar = np.isin(range(model.nq), model.jnt_qposadr[model.jnt_type >= 2])
    is_muscle = np.arange(model.nu)[:, None] == 2
    by_speed = np.arange(10) == 2
    return {
        "body_mass": around("body_mass").at[model.body("massless").id].set(0.5),
        "body_inertia": model.body_inertia * uniform(next(keys), (model.nbody, 1), 0.5, 2),
        "body_ipos": model.body_ipos + sometimes((model.nbody, 1), -1, 1) * np.array([2, 1, 1]) / 8,
        "qpos0": model.qpos0 + is_scalar * uniform(next(keys), (model.nq,), -0.1, 0.1),
        "jnt_stiffness": uniform(next(keys), (model.njnt,), 0, 5),
        "dof_damping": sometimes((model.nv,), 0, 1),
        "dof_armature": sometimes((model.nv,), 0, 0.1),
        "dof_frictionloss": sometimes((model.nv,), 0, 0.3),
        "geom_friction": around("geom_friction", 0.1, 1),
        "geom_solref": around("geom_solref", 1, 2),
        "pair_friction": around("pair_friction"),
        "actuator_gainprm": jnp.where(
            is_muscle, model.actuator_gainprm, around("actuator_gainprm") - by_speed
        ),
        "actuator_biasprm": jnp.where(
            is_muscle, model.actuator_biasprm, around("actuator_biasprm") - by_speed
        ),
        "actuator_gear": jnp.where(is_muscle, model.actuator_gear, around("actuator_gear")),
        "actuator_forcerange": around("actuator_forcerange")
        .at[0]
        .set(sometimes((), 1, 3) * np.array([-1, 1])),
        "gravity": model.opt.gravity + uniform(next(keys), (3,), -2, 2),
    }


def compiled_with(xml, values):
    """MuJoCo's compiler derives all else. MJCF has one value for all of a joint's freedoms."""
    spec = mujoco.MjSpec.from_string(xml)
    model = spec.copy().compile()
    spec.option.gravity = values["gravity"]
    for index, body in list(enumerate(spec.bodies))[1:]:
        body.explicitinertial, body.iquat = True, model.body_iquat[index]
        for name in ("mass", "inertia", "ipos"):
            setattr(body, name, values[f"body_{name}"][index])
    for index, joint in enumerate(spec.joints):
        joint.stiffness[0] = values["jnt_stiffness"][index]
        position = values["qpos0"][model.jnt_qposadr[index]]
        joint.ref = {2: position, 3: np.degrees(position)}.get(int(joint.type), 0)
    arrays = {
        "geom": ("friction", "solref"),
        "pair": ("friction",),
        "actuator": ("gainprm", "biasprm", "gear", "forcerange"),
    }
    for kind, names in arrays.items():
        for index, element in enumerate(getattr(spec, f"{kind}s")):
            for name in names:
                setattr(element, name, values[f"{kind}_{name}"][index])
    model = spec.compile()
    for name in ("dof_damping", "dof_armature", "dof_frictionloss"):
        setattr(model, name, values[name])
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


def yard(randomize=everything, integrator="Euler", read=("qvel", "geom_xpos", "site_xpos")):
    model = mujoco.MjModel.from_xml_string(YARD.format(integrator))
    speeds = 0.3 * np.random.default_rng(0).normal(size=model.nv)
    forces = (
        np.random.default_rng(1).normal(size=(model.nbody, 6)) * (model.body_dofnum > 0)[:, None]
    )
    return envs.MujocoTask(
        name="Yard",
        model=model,
        reward=lambda before, action, after: 0.0,
        observe=lambda physics: {name: getattr(physics, name) for name in read},
        start=lambda key, model: {"qvel": speeds, "act": np.full(model.na, 0.3)},
        perturb=lambda physics: {"xfrc_applied": forces},
        randomize=randomize,
        substeps=4,
    )


def check_episodes(env, integrator="Euler", tolerance=2e-5):
    """Three steps of some episodes. Returns their arrays."""

    def run(key):
        first, _ = env.reset(key)

        def step(state, _):
            state, outcome = env.step(key, state, jnp.full(env.action_space.size, 0.7))
            return state, outcome.observation

        last, seen = jax.lax.scan(step, first, length=3)
        return first.fields, dict(env.view(last).dynamics), jax.tree.map(lambda x: x[-1], seen)

    episodes = jax.device_get(jax.jit(jax.vmap(run))(KEYS))
    for index in range(len(KEYS)):
        start, values, seen = jax.tree.map(lambda x, i=index: x[i].astype(float), episodes)
        data = mujoco.MjData(model := compiled_with(YARD.format(integrator), values))
        for name in ("qpos", "qvel", "act", "qacc_warmstart"):
            setattr(data, name, start[name])
        data.ctrl, data.xfrc_applied = 0.7, env.task.perturb(None)["xfrc_applied"]
        mujoco.mj_step(model, data, 3 * env.task.substeps)
        mujoco.mj_rnePostConstraint(model, data)
        for name, x in seen.items():
            scale = tolerance * (1 + abs(x).max())
            np.testing.assert_allclose(x, getattr(data, name), atol=scale, rtol=0, err_msg=name)
    return episodes[1]


@pytest.mark.parametrize(
    ("physics", "integrator"),
    [
        ("c", "Euler"),
        pytest.param("mjx", "Euler", marks=SLOW),
        pytest.param("mjx", "implicitfast", marks=SLOW),
        pytest.param("warp", "implicitfast", marks=SLOW),
    ],
)
def test_an_episode_is_that_of_a_model_compiled_with_its_values(physics, integrator):
    read = ("qvel", "geom_xpos", "site_xpos", "xipos", "subtree_com", "actuator_force", "cfrc_ext")
    env = envs.make(yard(integrator=integrator, read=read), physics=physics)
    values = check_episodes(env, integrator, 2e-5 if physics == "c" else 2e-3)
    assert env.describe()["randomize"] == sorted(RANDOMIZABLE)
    assert all(np.ptp(values[name], axis=0).max() > 0.01 for name in RANDOMIZABLE)


def test_factors_multiply_what_is_drawn_and_what_is_not():
    def some(key, model):
        drawn = everything(key, model)
        return {x: drawn[x] for x in ("body_ipos", "geom_friction", "actuator_biasprm")}

    plain, scaled = (envs.make(yard(some), **x) for x in ({}, {"friction": 0.5, "damping": (2, 3)}))
    ours, theirs = check_episodes(plain), jax.jit(jax.vmap(scaled.reset))(KEYS)[0]
    factors, theirs = (
        theirs.fields["factors"],
        jax.vmap(lambda x: dict(scaled.view(x).dynamics))(theirs),
    )
    for name in ("geom_friction", "pair_friction", "dof_frictionloss"):
        np.testing.assert_allclose(theirs[name], ours[name] / 2, rtol=1e-6)
    kv = theirs["actuator_biasprm"][:, 0, 2]
    np.testing.assert_allclose(kv, ours["actuator_biasprm"][:, 0, 2] * factors[:, 2], rtol=1e-6)


def test_factors_reach_as_far_when_the_draw_is_the_models_own():
    def same(key, model):
        return {x: model_array(model, x) for x in ("body_mass", "dof_damping", "actuator_biasprm")}

    task, options = workshop(flags='override="enable"'), RANGES | {"mass": 2}
    ours, theirs = (
        speeds_and_factors(envs.make(dataclasses.replace(task, randomize=x), **options))[0]
        for x in (same, None)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("name", ["Yard", "Humanoid-v5"])
def test_the_constants_are_mujocos(name):
    model = yard().model if name == "Yard" else models.load_model(envs.make(name).model)
    rng = np.random.default_rng(0)
    names = ("body_mass", "body_inertia", "dof_armature", *(["body_ipos"] * (name != "Yard")))
    constants = Constants(models.load_model(model), names)
    for x in names:
        model_array(model, x)[...] *= rng.uniform(0.2, 5, getattr(model, x).shape)
    derived = jax.jit(constants.of)({x: getattr(model, x) for x in names})
    mujoco.mj_setConst(model, mujoco.MjData(model))
    assert len(derived) == 5 + (name == "Yard")
    for x, values in derived.items():
        np.testing.assert_allclose(values, getattr(model, x), rtol=2e-5, atol=1e-9, err_msg=x)


def test_simple_bodies_become_what_the_compiler_makes_when_it_is_told_to():
    spec = mujoco.MjSpec.from_string(YARD.format("Euler"))
    ours = without_simple_bodies(before := spec.compile())
    for body in spec.bodies:
        body.simple = not body.joints
    expected = spec.compile()
    mujoco.mj_setConst(ours, mujoco.MjData(ours))
    assert before.nC < expected.nC and models.checksum(ours) == models.checksum(expected)


def heavier(key, model, low=1.0):
    return {"body_mass": model.body_mass * uniform(key, (), low, 2)}


HEAVIER = dataclasses.replace(PUCK, randomize=heavier, observe=lambda x: x.dynamics["body_mass"])


@pytest.mark.parametrize("physics", ["c", pytest.param("mjx", marks=SLOW)])
@pytest.mark.parametrize("mass", [3, (3, 5)])
def test_a_force_and_its_gradient_follow_each_episodes_mass(physics, mass):
    def perturb(physics):
        return {"xfrc_applied": jnp.zeros((2, 6)).at[1, 0].set(100 * physics.qvel[0] + 1)}

    env = envs.make(dataclasses.replace(HEAVIER, perturb=perturb), physics=physics, mass=mass)

    def pushed(key):
        def speed(force):
            return env.step(key, env.step(key, state, force)[0], jnp.zeros(1))[1].reward

        state, masses = env.reset(key)
        view = env.view(state)
        seen = masses[1], view.dynamics["body_inertia"][1], view.factors[0]
        return *seen, *jax.value_and_grad(speed)(jnp.array([8.0]))

    masses, inertias, factors, speeds, slopes = jax.jit(jax.vmap(pushed))(KEYS)
    drawn = jax.vmap(envs.make(HEAVIER).reset)(KEYS)[1][:, 1]
    assert len(set(drawn.tolist())) == len(KEYS) and (abs(drawn - 6) <= 2).all()
    np.testing.assert_allclose(masses, drawn * factors, rtol=1e-6)
    np.testing.assert_allclose(inertias.T, [0.4 * masses * 0.1**2] * 3, rtol=1e-5)
    np.testing.assert_allclose(slopes[:, 0], 0.01 / masses * (1 + 1 / masses), rtol=1e-4)
    np.testing.assert_allclose(speeds, 9 * slopes[:, 0] + 0.01 / masses, rtol=1e-4)


@pytest.mark.parametrize("physics", ["c", *(pytest.param(x, marks=SLOW) for x in ("mjx", "warp"))])
def test_a_force_lasts_for_one_step_and_not_while_settling(physics):
    def perturb(physics):
        return {"xfrc_applied": jnp.zeros((2, 6)).at[1, 0].set(8.0 * (physics.time == 0))}

    task = dataclasses.replace(PUCK, perturb=perturb, substeps=3, settle_steps=2)
    env = envs.make(task, physics=physics)

    def step(state, _):
        state, outcome = env.step(KEYS[0], state, jnp.zeros(1))
        return state, outcome.reward

    speeds = jax.jit(lambda: jax.lax.scan(step, env.reset(KEYS[0])[0], length=2)[1])()
    np.testing.assert_allclose(speeds, [3 * 0.01 * 8 / 4] * 2, rtol=1e-5)


def test_without_a_randomize_the_task_reads_the_models_values_times_the_factors():
    env = envs.make(dataclasses.replace(HEAVIER, randomize=None), mass=(1, 2))
    state, masses = env.reset(KEYS[0])
    np.testing.assert_allclose(masses, [0, 4 * state.fields["factors"][0]], rtol=1e-6)
    np.testing.assert_allclose(env.view(state).dynamics["gravity"], [0, 0, -9.81])
    assert "drawn" not in state.fields and "randomize" not in env.describe()
    with pytest.raises(jaxrl.ConfigError, match="Did you mean body_mass"):
        env.view(state).dynamics["bodymass"]


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("body_mass", 2, -1, r"body_mass\[2\] = -1.0 for the body 'arm' .* cannot be negative"),
        ("body_mass", 2, 0, "must stay above 0"),
        ("body_inertia", (2, 0), 9, "exceed the sum of the others"),
        ("dof_damping", 1, np.nan, "for the joint 'b' in a trial, but it must be finite"),
        ("gravity", 2, np.inf, r"gravity\[2\] = inf in a trial"),
        ("qpos0", 3, 0.5, "only that of a hinge or a slide"),
        ("geom_solref", (0, 0), -100, "geom 'floor' .* signs"),
        ("actuator_forcerange", (1, 0), 2, "low end must come first"),
        ("actuator_gear", (2, 0), 2, "muscle"),
    ],
)
def test_an_invalid_draw_is_refused_with_its_place(name, index, value, message):
    def randomize(key, model):
        return {name: jnp.asarray(model_array(model, name)).at[index].set(value)}

    with pytest.raises(jaxrl.ConfigError, match=message):
        envs.make(yard(randomize))


@pytest.mark.parametrize(
    ("randomize", "message"),
    [
        (lambda key, model: {"geom_size": model.geom_size}, "'geom_size'.* These can: body_mass"),
        (lambda key, model: {"body_mass": 2.0}, r"shape \(\), but the model's is \(2,\)"),
        (lambda key, model: {"body_mass": "heavy"}, "no array of numbers"),
        (lambda key, model: (model, None), "must return a dict"),
        (lambda key, model: {"gravity": np.random.default_rng().normal(size=3)}, "jax.random"),
        (lambda model: {}, r"function of \(key, model\)"),
        (functools.partial(heavier, low=-0.1), "cannot be negative"),
    ],
)
def test_a_mistake_is_named(randomize, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        envs.make(dataclasses.replace(PUCK, randomize=randomize))


def test_a_gain_that_would_give_an_actuator_another_state_is_refused():
    task = dataclasses.replace(
        workshop(), randomize=lambda key, model: {"actuator_gainprm": model.actuator_gainprm + 1}
    )
    with pytest.raises(jaxrl.ConfigError, match="in a pid or a dcmotor"):
        envs.make(task)


def test_an_invalid_draw_that_the_trials_miss_fails_its_episode():
    def rarely(key, model):
        return {"body_mass": model.body_mass * jnp.where(uniform(key, (), 0, 1) < 5e-4, -1, 2)}

    env = envs.make(dataclasses.replace(HEAVIER, randomize=rarely))

    def first_step(key):
        return env.step(key, env.reset(key)[0], jnp.ones(1))[1]

    outcome = jax.jit(jax.vmap(first_step))(jax.random.split(KEYS[0], 10_000))
    assert 0 < outcome.terminated.sum() < 20
    np.testing.assert_array_equal(np.isnan(outcome.reward), outcome.terminated)
    np.testing.assert_array_equal(outcome.observation[:, 1], np.where(outcome.terminated, 4, 8))


@SLOW
@pytest.mark.parametrize("method", [jaxrl.SHAC, jaxrl.RFO])
def test_methods_that_differentiate_the_simulator_learn_to_push(method):
    task = dataclasses.replace(HEAVIER, episode_length=8)
    run = jaxrl.train(method(**TINY), envs.make(task, damping=(1, 2)), iterations=60).runs[0]
    assert run.final["eval/return"] > 0.1  # Of about 0.55.


def test_a_run_continues_only_with_the_same_function(tmp_path):
    def train(low, iterations):
        task = dataclasses.replace(HEAVIER, randomize=functools.partial(heavier, low=low))
        return jaxrl.train(Push(), envs.make(task), iterations=iterations, workdir=tmp_path)

    train(1.9, 1)
    assert 0.01 < train(1.9, 2).runs[0].final["eval/return"] < 0.08 / 7.6
    with pytest.raises(jaxrl.JaxrlError, match="randomize"):
        train(1.8, 3)


@SLOW
def test_a_picture_shows_the_pose_that_a_drawn_qpos0_gives():
    plain = envs.make("CartpoleBalance").task
    plain = dataclasses.replace(plain, start=lambda key, model: {"qpos": jnp.array([0.5, 1.0])})
    shifted = dataclasses.replace(
        plain,
        start=lambda key, model: {},
        randomize=lambda key, model: {"qpos0": jnp.array([-0.5, -1.0])},
    )
    pictures = []
    for task in (plain, shifted):
        env = envs.make(task, pixels=envs.Pixels(size=16, frame_stack=1, samples=1))
        state, frames = jax.jit(env.reset)(KEYS[0])
        pictures.append([frames[0], env.render(state, 16)])
    np.testing.assert_array_equal(*pictures)
