import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import jaxrl
from jaxrl import envs

# A white box crosses a black frame, by one pixel in each step of the task.
SLIDER = envs.MujocoTask(
    name="Slider",
    model=mujoco.MjModel.from_xml_string("""<mujoco><option timestep="1" gravity="0 0 0"/>
    <visual><headlight ambient="1 1 1" diffuse="0 0 0"/></visual>
    <worldbody><camera pos="0 0 8.001" fovy="90"/><body><joint name="x" type="slide" axis="1 0 0"/>
      <geom type="box" size=".5 2 .001" pos="-6.5 2 0" rgba="1 .5 0 1"/></body></worldbody>
    <actuator><motor joint="x" ctrlrange="-1 1" gear="1e-9"/></actuator></mujoco>"""),
    start=lambda key, model: {"qvel": jnp.ones(1)},
    reward=lambda before, action, after: after.qpos[0],
    episode_length=7,
)


def render(task, steps, seeds=1, physics="c", **options):
    env = envs.make(task, physics=physics, pixels=envs.Pixels(size=16, **options))

    def episode(key):
        start, first = env.reset(key)
        step = lambda state, _: env.step(key, state, jnp.zeros(1))  # noqa: E731
        return first, *jax.lax.scan(step, start, length=steps)

    keys = jax.random.split(jax.random.key(0), (seeds, 1))
    played = jax.jit(jax.vmap(jax.vmap(episode)))(keys)
    return env, *jax.tree.map(lambda x: np.asarray(x[:, 0]), played)


def box_at(column):
    frame = np.zeros((16, 16, 3), np.uint8)
    frame[4:8, column] = 255, 128, 0
    return frame


@pytest.mark.parametrize("physics", ["c", pytest.param("mjx", marks=pytest.mark.slow)])
def test_a_step_repeats_its_action_sums_rewards_and_adds_the_present_frame(physics):
    env, first, _, outcomes = render(SLIDER, 3, physics=physics, action_repeat=3)
    np.testing.assert_array_equal(first[0], [box_at(1)] * 3, strict=True)
    # The last step is cut short by the time limit.
    columns = [[1, 1, 4], [1, 4, 7], [4, 7, 8]]
    np.testing.assert_array_equal(outcomes.observation[0], [[*map(box_at, x)] for x in columns])
    np.testing.assert_allclose(outcomes.reward[0], [1 + 2 + 3, 4 + 5 + 6, 7])
    assert outcomes.truncated[0].tolist() == [False, False, True] and env.episode_length == 3


def test_an_ending_stops_the_repeats_and_gray_is_the_luma():
    task = envs.MujocoTask(**vars(SLIDER) | {"terminated": lambda physics: physics.qpos[0] > 1.5})
    _, _, _, outcome = render(task, 1, grayscale=True, frame_stack=1)
    assert (outcome.reward[0, 0], outcome.terminated[0, 0]) == (1 + 2, True)
    expected = np.rint(box_at(3) @ [0.299, 0.587, 0.114])
    np.testing.assert_array_equal(outcome.observation[0, 0], expected[None, ..., None])


def test_discs_move_behind_the_scene_and_differ_between_episodes():
    _, first, state, outcomes = render(SLIDER, 5, seeds=4, action_repeat=1, background_discs=1)
    frames = outcomes.observation[:, -1, -1]
    assert (frames[:, 4:8, 6] == (255, 128, 0)).all()
    across = (np.arange(16) + 0.5) / 8 - 1
    for frame, ((right, up),), (color,) in zip(
        frames, state.discs.positions, state.discs.colors, strict=True
    ):
        distance = np.hypot(across - right, -across[:, None] - up)
        distance[4:8, 6] = np.nan
        assert (
            abs(frame[distance < 0.2] - 255 * color).max() < 1 and not frame[distance > 0.3].any()
        )
    assert len(np.unique(first, axis=0)) == 4
    assert all(
        (stack[0, 8:] != stack[2, 8:]).any() or not stack[:, 8:].any()
        for stack in outcomes.observation[:, -1]
    )


def test_blank_frames_show_nothing_and_keep_the_rewards():
    _, first, _, outcomes = render(SLIDER, 1, blank=True, background_discs=2)
    assert not first.any() and not outcomes.observation.any() and outcomes.reward[0, 0] == 10


def test_a_run_records_the_camera_and_the_renderer_that_auto_chose():
    described = envs.make(SLIDER, physics="c", pixels=envs.Pixels(size=20)).describe()
    assert envs.Pixels(**described["pixels"]).replace(renderer="auto") == envs.Pixels(size=20)
    assert described["pixels"]["renderer"] in ("jax", "warp")
    assert "pixels" not in envs.make(SLIDER, physics="c").describe()


def test_bad_requests_are_refused_by_name():
    for task in ("Pendulum-v1", "BeachBar", "CraterWalk"):
        with pytest.raises(jaxrl.ConfigError, match=f"{task} is no MuJoCo task"):
            envs.make(task, pixels=envs.Pixels())
    with pytest.raises(jaxrl.ConfigError, match="pixels=True must be a Pixels"):
        envs.make("CheetahRun", pixels=True)
    with pytest.raises(jaxrl.ConfigError, match=r"size=4096 .* at most 1024"):
        envs.Pixels(size=4096)
    with pytest.raises(jaxrl.ConfigError, match="no gradient"):
        jaxrl.SHAC().check(envs.make(SLIDER, physics="c", pixels=envs.Pixels(size=4)))
