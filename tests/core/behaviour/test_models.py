import copy

import mujoco
import numpy as np
import pytest

from jaxrl import envs
from jaxrl.core.behaviour import comparison
from jaxrl.envs.physics.definition import model_digests
from tests.core.behaviour.notebook import cell, changes, fingerprint

pytestmark = pytest.mark.usefixtures("unoptimized_programs")
MODEL = """
<mujoco>
  <option cone="pyramidal" impratio="1"/>
  <asset>
    <mesh name="wedge" vertex="0 0 0  .1 0 0  0 .1 0  0 0 .1"/>
    <hfield name="ground" nrow="2" ncol="2" size="1 1 .1 .1" elevation="0 1 .5 0"/>
  </asset>
  <worldbody>
    <geom type="hfield" hfield="ground" pos="0 0 -1"/>
    <body name="puck" gravcomp="0">
      <joint name="rail" type="slide" axis="1 0 0" springref="0"/>
      <geom type="mesh" mesh="wedge" margin="0" condim="3"/>
    </body>
  </worldbody>
  <actuator><motor joint="rail" ctrlrange="-1 1"/></actuator>
  <sensor><jointpos joint="rail" cutoff="1"/></sensor>
  <keyframe><key qpos="0.1"/></keyframe>
</mujoco>
"""
TASK = f"""
import jax.numpy as jnp, mujoco
from jaxrl import envs
from jaxrl.envs.physics.task import near_default_pose

GOAL = 0.5
model = mujoco.MjModel.from_xml_string('''{MODEL}''')
definition = envs.MujocoTask(
    name="Slider",
    model=model,
    reward=lambda before, action, after: -jnp.abs(after.qpos[0] - GOAL),
    terminated=lambda physics: physics.qpos[0] > 9,
    start=near_default_pose(0.02),
)
task = envs.make(definition)
"""


@pytest.fixture(scope="module")
def before():
    return fingerprint(cell(TASK).task)


@pytest.mark.parametrize(
    ("old", "new", "array"),
    [
        ("pyramidal", "elliptic", "opt.cone"),
        ('impratio="1"', 'impratio="2"', "opt.impratio"),
        ("0 1 .5 0", "0 1 .6 0", "hfield_data"),
        ('margin="0"', 'margin="0.00001"', "geom_margin"),
        ('condim="3"', 'condim="4"', "geom_condim"),
        ('springref="0"', 'springref="1"', "qpos_spring"),
        ('cutoff="1"', 'cutoff="2"', "sensor_cutoff"),
        ('qpos="0.1"', 'qpos="0.2"', "key_qpos"),
    ],
)
def test_an_edit_of_the_model_is_named(old, new, array, before):
    (message,) = changes(TASK, old, new, before=before)
    assert message.startswith("the model has changed in: ")
    assert array in message.partition(": ")[2].split(", ")


@pytest.mark.parametrize("other_jax", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("GOAL = 0.5", "GOAL = -0.5", "GOAL: 0.5 -> -0.5"),
        ("> 9", "> 8", "the code of terminated has changed"),
        ("pose(0.02)", "pose(0.03)", "start.noise: 0.02 -> 0.03"),
    ],
)
def test_an_edit_of_its_functions_is_named(old, new, message, other_jax, before):
    assert changes(TASK, old, new, other_jax=other_jax, before=before)[0] == message


def test_reading_the_state_before_and_not_after_is_a_change(before):
    found = changes(TASK, "after.qpos", "before.qpos", before=before)
    assert found[-1] == "the task computes something else for: reward"


def test_every_array_of_a_model_counts():
    model = mujoco.MjModel.from_xml_string(MODEL)
    original, unseen = model_digests(model), set()
    for name in (x for x in dir(model) if isinstance(getattr(model, x), np.ndarray)):
        if (array := getattr(edited := copy.copy(model), name)).size and array.flags.writeable:
            array.flat[-1] = not array.flat[-1]
            unseen |= {name} if model_digests(edited) == original else set()
    assert {x for x in unseen if not (x.startswith("name") or x.endswith("pathadr"))} == set()


def test_a_comment_or_another_folder_is_no_change(tmp_path):
    found = []
    for name, text in {"a": MODEL, "a longer name": MODEL + "<!-- A comment. -->"}.items():
        (folder := tmp_path / name).mkdir()
        (folder / "wedge.obj").write_text("v 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\n")
        mesh = f'file="{folder / "wedge.obj"}"'
        (folder / "m.xml").write_text(
            text.replace(text[text.index("vertex") : text.index(' .1"/>') + 4], mesh)
        )
        found.append(model_digests(mujoco.MjModel.from_xml_path(str(folder / "m.xml"))))
    assert found[0] == found[1]


def test_one_task_has_one_fingerprint_on_every_engine_and_camera():
    ways = [{"physics": "c"}, {"physics": "mjx"}, {"pixels": envs.Pixels(size=16)}]
    first, *others = (fingerprint(envs.make("CartpoleBalance", **way)) for way in ways)
    assert [comparison.task_changes(first, other) for other in others] == [[], []]
    heavier = fingerprint(envs.make("CartpoleBalance", mass=2))
    assert "body_mass" in comparison.task_changes(first, heavier)[0]
