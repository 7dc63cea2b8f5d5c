import io

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.reporting.test_video import frames_of

ONWARDS = np.ones((4, 1))


class March(jaxrl.mean_field.MeanFieldGame):
    """All start in state 0, and go round a ring in the direction of the noise."""

    num_states, num_actions, horizon = 4, 1, 2

    def list_noise(self):
        return [(0.5, np.full(3, 1)), (0.5, np.full(3, -1))]

    def initial_distribution(self, noise):
        return jnp.eye(4)[0]

    def move(self, state, action, now):
        return (state + now.noise) % 4

    def reward(self, state, action, now, after):
        return 1.0 * state


GAME = March()


def test_the_figure_has_the_shares_by_state_and_time_on_each_path():
    figure = jaxrl.mean_field.plot_population(ONWARDS, GAME)
    panels = [axes.images[0].get_array() for axes in figure.axes[:2]]
    np.testing.assert_array_equal(panels, [np.eye(4)[:, [0, 1, 2]], np.eye(4)[:, [0, 3, 2]]])
    assert figure._repr_png_().startswith(b"\x89PNG")
    panel, _ = jaxrl.mean_field.plot_population(ONWARDS, GAME, noise=[1, -1, 1]).axes
    np.testing.assert_array_equal(panel.images[0].get_array(), np.eye(4)[:, [0, 1, 0]])


@pytest.mark.parametrize("size", [16, 96])
def test_the_video_follows_the_crowd_on_the_path_whose_return_it_gives(size):
    video = jaxrl.play(ONWARDS, GAME, None, size=size)
    frames, times = frames_of(io.BytesIO(video.content))
    blue = (frames[..., 2].astype(int) - frames[..., 0] > 100)[:, size // 2]
    centers = np.array([np.flatnonzero(row).mean() + 0.5 for row in blue]) / size
    assert ((centers - 0.19) / 0.77 * 4).astype(int).tolist() == [0, video.total_reward, 2]
    assert (video.steps, times) == (2, [0, 0.25, 0.5])
