import base64
import io

import av
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from tests.toys import Clock, Constant

STILL = Constant(action=jnp.zeros(1))
SLIDER = """<mujoco><option timestep="0.01"/>
<asset><mesh name="cube" vertex="-1 -1 -1 -1 -1 1 -1 1 -1 -1 1 1 1 -1 -1 1 -1 1 1 1 -1 1 1 1"
  scale=".2 .2 .2"/></asset>
<worldbody><camera name="above" pos="0 0 2.2" fovy="90"/>
  <camera name="far" pos="0 0 4.2" fovy="90"/>
  <body><joint name="rail" type="slide" axis="1 0 0"/><geom {} rgba="1 0 0 1" mass="1"/></body>
</worldbody><actuator><motor joint="rail" ctrlrange="-1 1"/></actuator></mujoco>"""


class Fading(Clock):
    """Its brightness tells its age."""

    step_seconds = 0.01

    def render(self, state, size):
        return np.full((size + 1, size, 3), 8 * state["age"], np.uint8)


def frames_of(path):
    with av.open(path) as file:
        frames = list(file.decode(video=0))
    return np.array([x.to_ndarray(format="rgb24") for x in frames]), [x.time for x in frames]


@pytest.mark.parametrize(("name", "levels"), [("a.mp4", 4), ("new/a.GIF", 30)])
def test_a_video_shows_the_episode_in_real_time(name, levels, tmp_path):
    video = jaxrl.play(STILL, Fading(episode_length=30), tmp_path / name, size=32)
    frames, times = frames_of(video.path)
    assert (video.steps, video.total_reward, frames.shape) == (30, 30, (11, 34, 32, 3))
    np.testing.assert_allclose(frames.mean((1, 2, 3)), 24 * np.arange(11), atol=levels)
    np.testing.assert_allclose(times, 0.03 * np.arange(11), atol=1e-3)
    assert "base64," in video._repr_html_()


def test_a_notebook_gets_its_own_video_whatever_becomes_of_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unsaved = jaxrl.play(STILL, Fading(episode_length=3), None, size=16)
    assert unsaved.path is None and not list(tmp_path.iterdir())
    videos = [unsaved, *(jaxrl.play(STILL, Fading(episode_length=x), size=16) for x in (6, 9))]
    sources = (video._repr_html_().split("video/mp4;base64,")[1].split('"')[0] for video in videos)
    assert [len(frames_of(io.BytesIO(base64.b64decode(x)))[0]) for x in sources] == [2, 3, 4]
    assert len(frames_of("policy.mp4")[0]) == 4


def test_it_stops_at_its_limit_and_before_a_nan(tmp_path):
    out = tmp_path / "a.mp4"
    assert jaxrl.play(STILL, Fading(episode_length=30), out, size=16, max_seconds=0.1).steps == 10
    assert jaxrl.play(STILL, Fading(poison_at=4), out, size=16).total_reward == 3


def test_it_is_the_first_episode_that_evaluate_scores(tmp_path):
    env = envs.make("Pendulum-v1")
    video = jaxrl.play(STILL, env, tmp_path / "a.mp4", seed=3, size=32)
    returns = jaxrl.evaluate(STILL, env, episodes=5, seed=3).returns
    assert video.total_reward == pytest.approx(returns[0], rel=1e-4) != returns[1]
    assert frames_of(video.path)[0].std(0).max() > 20


@pytest.mark.parametrize("shape", ['type="box" size=".2 .2 .2"', 'type="mesh" mesh="cube"'])
def test_a_primitive_or_a_mesh_is_where_the_camera_projects_it(shape):
    task = envs.MujocoTask(
        name="Slider",
        model=mujoco.MjModel.from_xml_string(SLIDER.format(shape)),
        reward=lambda *_: jnp.zeros(()),
        start=lambda key, model: {"qpos": [0.2]},
    )
    env = envs.make(task)
    state, _ = env.reset(jax.random.key(0))
    for camera, side in ((None, 8), ("far", 4)):
        picture = env.render(state, 80, camera).astype(int)
        rows, columns = np.nonzero(picture[..., 0] > picture[..., 1] + 30)
        assert (columns.min(), columns.max()) == (40, 39 + side)
        assert (rows.min(), rows.max()) == (40 - side // 2, 39 + side // 2)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Fading(), {"out": "a.avi"}, "must end in .mp4 or .gif"),
        (Fading(), {"size": 5000}, "at most 2048"),
        (Clock(), {}, "Clock has no picture"),
        (envs.make("BeachBar"), {}, "neither a mean-field policy"),
        (envs.make("BeachBar"), {"camera": "side"}, "BeachBar has one view"),
        (envs.make("Pendulum-v1"), {"camera": "side"}, "has one view"),
    ],
)
def test_mistakes_are_named_and_write_nothing(env, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.play(STILL, env, **options)
    assert not list(tmp_path.iterdir())
