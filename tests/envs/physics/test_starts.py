"""What a start leaves out comes from its keyframe, or holds its pose."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import jaxrl
from jaxrl import envs

KEY = jax.random.key(0)
ENGINES = ["c", "mjx", pytest.param("warp", marks=pytest.mark.slow)]
SERVO = '<position joint="a" kp="100" kv="20" ctrlrange="-4 4"/>'


def arm(actuator=SERVO, keyframes="", *, physics="c", legacy=False, rest="", **task):
    model = mujoco.MjModel.from_xml_string(
        f"""<mujoco><option gravity="0 0 0" timestep=".01"/><worldbody><site name="o"/>
        <body mocap="true"/><body><joint name="a" armature="1"/><geom size=".1" mass=".1"/>
        <site name="s" pos="1 0 0"/></body></worldbody>{rest}
        <actuator>{actuator}</actuator><keyframe>{keyframes}</keyframe></mujoco>"""
    )
    task = {"settle_steps": 200, "start": lambda key, model: {"qpos": [-1.5]}} | task
    task = envs.MujocoTask(name="Arm", model=model, reward=lambda *_: 0.0, **task)
    return envs.make(task, physics=physics, legacy_physics=legacy)


def angle(env):
    return float(env.reset(KEY)[1][0])


@pytest.mark.parametrize("physics", ENGINES)
def test_an_arm_settles_under_the_controls_of_the_keyframe_that_it_starts_near(physics):
    def start(key, model):
        index, noise = jax.random.randint(key, (), 0, 2), jax.random.uniform(key)
        return {"qpos": jnp.asarray(model.key_qpos)[index] + 0.1 * noise}

    keyframes = '<key qpos="-1.5" ctrl="-1.5"/><key qpos="1" ctrl="1.2"/>'
    env = arm(keyframes=keyframes, physics=physics, start=start)
    settled = jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 8))[1][:, 0]
    assert set(np.round(settled.tolist(), 3)) == {-1.5, 1.2}


def test_all_that_a_keyframe_holds_is_taken_unless_the_start_gives_it():
    motor = '<general joint="a" dyntype="filter" ctrlrange="-1 1"/>'
    keyframe = '<key qpos="-1.5" qvel="2" act=".3" mpos="1 2 3" mquat="0 1 0 0" time="9"/>'
    fields = arm(motor, keyframe, settle_steps=0).reset(KEY)[0].fields
    expected = {"qvel": [2], "act": [0.3], "mocap_pos": [[1, 2, 3]], "mocap_quat": [[0, 1, 0, 0]]}
    for name, value in (expected | {"time": 0}).items():
        np.testing.assert_allclose(fields[name], value, rtol=1e-6)
    own = {"qpos": [-1.5], "qvel": [0.0], "time": 4.0}
    fields = arm(motor, keyframe, settle_steps=0, start=lambda *_: own).reset(KEY)[0].fields
    assert (fields["qvel"], fields["time"], fields["act"]) == (0, 4, pytest.approx(0.3))


def test_starts_that_only_sometimes_come_near_a_keyframe_take_nothing_from_it():
    def start(key, model):
        return {"qpos": jax.random.uniform(key, (1,), minval=-2, maxval=2)}

    env = arm(keyframes='<key qpos="-1.5" qvel="2"/>', settle_steps=0, start=start)
    assert not jax.vmap(env.reset)(jax.random.split(KEY, 64))[1][:, 1].any()
    assert "legacy_physics" not in env.describe()


@pytest.mark.parametrize(
    "actuator",
    [
        SERVO,
        SERVO.replace("kp", 'gear="2" kp').replace('"20"', '"9"'),
        SERVO.replace("kp", 'timeconst=".3" kp'),
        SERVO.replace("position", "intvelocity").replace("kp", 'actrange="-3 3" kp'),
        SERVO.replace("position", "pid").replace("kp", 'input="pos" kp'),
        SERVO.replace('joint="a"', 'tendon="t"'),
        '<general joint="a" biastype="affine" gainprm="50" biasprm="5 -100 -9" ctrlrange="-4 4"/>',
    ],
)
def test_a_servo_holds_the_pose_of_a_start_without_controls(actuator):
    tendon = '<tendon><fixed name="t"><joint joint="a" coef="-.7"/></fixed></tendon>'
    assert angle(arm(actuator, '<key qpos="-1.5"/>', rest=tendon)) == pytest.approx(-1.5, abs=1e-5)


def test_a_start_may_give_the_controls_and_the_first_observation_feels_them():
    def start(key, model):
        return {"qpos": [-1.5], "ctrl": [0.5]}

    assert angle(arm(start=start)) == pytest.approx(0.5, abs=1e-3)
    felt = {"settle_steps": 0, "observe": lambda physics: physics.actuator_force}
    assert (angle(arm(start=start, **felt)), angle(arm(**felt))) == (200, 0)


def test_a_servo_whose_setpoint_cannot_be_derived_needs_controls():
    with pytest.raises(jaxrl.ConfigError, match="must also give `ctrl`, or the servo 'tip'"):
        arm('<position name="tip" site="s" refsite="o" ctrlrange="-1 1"/>')


def test_only_a_task_whose_starts_differ_records_legacy_physics():
    old, new = arm(legacy=True), arm()
    assert angle(old) == pytest.approx(0, abs=1e-3)
    assert (old.describe()["legacy_physics"], new.describe()["legacy_physics"]) == (True, False)
    for same in (arm(settle_steps=0), arm('<motor joint="a" ctrlrange="-1 1"/>', legacy=True)):
        assert "legacy_physics" not in same.describe()


def test_every_engine_shows_the_quaternions_of_a_start_as_they_are():
    model = mujoco.MjModel.from_xml_string(
        """<mujoco><worldbody><body><joint name="a" type="ball"/><geom size=".1"/></body>
        </worldbody><actuator><motor joint="a" ctrlrange="-1 1"/></actuator></mujoco>"""
    )
    task = envs.MujocoTask(
        name="Ball", model=model, reward=lambda *_: 0.0, start=lambda *_: {"qpos": [2.0, 0, 0, 0]}
    )
    assert [angle(envs.make(task, physics=x)) for x in ("c", "mjx")] == [2, 2]
    assert envs.make(task, physics="mjx").describe()["legacy_physics"] is False
