import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.core.problem import StaticProblem

SLIDER = """<mujoco>
  <option timestep="0.1" gravity="0 0 0"/>
  <worldbody>
    <body name="puck"><geom size=".1" mass="2"/>
      <joint name="rail" type="slide" axis="1 0 0"/>
    </body>
  </worldbody>
  <actuator><motor name="push" joint="rail" ctrlrange="-4 4"/></actuator>
</mujoco>
"""
KEY = jax.random.key(0)


def make(xml=SLIDER, **changes):
    defaults = {
        "name": "Slider",
        "model": mujoco.MjModel.from_xml_string(xml),
        "reward": lambda before, action, after: after.body("puck").xpos[0],
        "start": lambda key, model: {"qpos": [1.0]},
    }
    return envs.make(envs.MujocoTask(**{**defaults, **changes}), physics="c")


def test_a_push_follows_newtons_law_and_derived_fields_lag_one_substep():
    env = make(substeps=3, terminated=lambda physics: physics.joint("rail").qvel[0] > 0.5)
    state, observation = env.reset(KEY)
    np.testing.assert_array_equal(observation, [1, 0])
    state, outcome = env.step(KEY, state, jnp.array([4.0]))
    # Semi-implicit Euler at acceleration 2: speeds .2, .4, .6 and positions 1.02, 1.06, 1.12.
    np.testing.assert_allclose(outcome.observation, [1.12, 0.6], rtol=1e-6)
    np.testing.assert_allclose(outcome.reward, 1.06, rtol=1e-6)
    assert outcome.terminated
    assert env.action_space == jaxrl.Box(low=(-4,), high=(4,))
    assert state.fields.keys() == {"time", "qpos", "qvel", "qacc_warmstart", "xpos"}


@pytest.mark.parametrize(("speed", "diverged"), [(9e3, False), (2e4, True)])
def test_an_absurd_speed_counts_as_divergence_long_before_mujoco_objects(speed, diverged):
    env = make(start=lambda key, model: {"qvel": [speed]})
    _, outcome = env.step(KEY, env.reset(KEY)[0], jnp.zeros(1))
    assert np.isnan(outcome.reward) == outcome.terminated == diverged


def test_actuator_state_is_carried_between_steps():
    xml = SLIDER.replace("<motor", '<general dyntype="integrator"')
    env = make(xml, observe=lambda physics: {"act": physics.act})
    state, _ = env.reset(KEY)
    for expected in (0.1, 0.2):
        state, outcome = env.step(KEY, state, jnp.ones(1))
        np.testing.assert_allclose(outcome.observation["act"], [expected], rtol=1e-6)


@pytest.mark.parametrize(
    "content", [SLIDER.encode(), SLIDER.replace("\n", "\r\n").encode("utf-8-sig")]
)
@pytest.mark.parametrize("file_name", ["slider.xml", "my modèle.XML", "slider.mjcf"])
def test_a_file_as_editors_save_it_is_the_same_task(content, file_name, tmp_path):
    (tmp_path / file_name).write_bytes(content)
    assert make(model=tmp_path / file_name).describe() == make().describe()


@pytest.mark.parametrize("edit", [('mass="2"', 'mass="3"'), ('axis="1 0 0"', 'axis="0 0 1"')])
def test_a_changed_model_is_another_task(edit):
    assert make(SLIDER.replace(*edit)).describe() != make().describe()


def test_edits_to_an_environment_are_neither_ignored_nor_shared():
    edited = make()
    edited.model.body_mass[1] = 5
    with pytest.raises(jaxrl.ConfigError, match="was edited"):
        edited.describe()
    shortened = envs.make("Reacher-v5")
    assert StaticProblem(shortened) == StaticProblem(envs.make("Reacher-v5"))
    shortened.episode_length = 7
    assert envs.make("Reacher-v5").episode_length == 50
    assert StaticProblem(shortened) != StaticProblem(envs.make("Reacher-v5"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "missing.xml"}, "no MJCF file at missing.xml"),
        ({"model": SLIDER}, "from_xml_string"),
        ({"xml": SLIDER.replace(' ctrlrange="-4 4"', "")}, "'push' has no bounds"),
        ({"xml": SLIDER.replace("<motor", '<motor nsample="2" delay=".1"')}, "delays"),
        ({"xml": "<mujoco/>"}, "no actuators"),
        ({"substeps": 0}, "substeps=0"),
        ({"reward": lambda before, action, after: after.qpos}, r"scalar, not .* shape \(1,\)"),
        ({"reward": lambda before, action, after: None}, "scalar, not None"),
        ({"observe": lambda physics: physics.body("pukc").xpos}, "Did you mean puck"),
        ({"observe": lambda physics: physics.qpso}, "Did you mean qpos"),
        ({"observe": lambda physics: physics.body("puck").pos}, "Did you mean xpos"),
        ({"start": lambda key, model: {"qpos": jnp.zeros(2)}}, r"model's is \(1,\)"),
        ({"start": lambda key, model: jnp.zeros(1)}, "must return a dict"),
    ],
)
def test_mistakes_are_named_when_the_task_is_made(changes, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        make(**changes)


def test_a_broken_file_is_named_with_its_line(tmp_path):
    (tmp_path / "bad.xml").write_text(SLIDER.replace("<geom", "<goem"))
    with pytest.raises(jaxrl.ConfigError, match=r"(?s)bad\.xml.*line 4"):
        make(model=tmp_path / "bad.xml")
