import base64
import dataclasses
import io

import numpy as np
import pytest

import jaxrl
from jaxrl.experiments import cli
from jaxrl.reporting import page_videos
from tests.reporting.results import grouped, result
from tests.reporting.test_report import Page
from tests.reporting.test_video import frames_of
from tests.toys import Clock, Walk

pytestmark = pytest.mark.usefixtures("unoptimized_programs")


@dataclasses.dataclass
class Lamp(jaxrl.Environment):
    """As bright as the last action was large."""

    episode_length: int = 2
    action_space = jaxrl.Box(low=(-99.0,), high=(99.0,))

    def reset(self, key):
        return np.zeros(1, np.float32), np.zeros(1, np.float32)

    def step(self, key, state, action):
        return action, jaxrl.TimeStep(observation=action, reward=action[0])

    def render(self, state, size):
        return np.full((size, size, 3), 128 + 20 * float(state[0]), np.uint8)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    options = {"sweep": {"env.episode_length": [2, 3]}, "workdir": tmp_path_factory.mktemp("run")}
    return jaxrl.train(Walk(size=1), Lamp(), steps=10, seeds=range(3), **options)


def videos_in(page):
    sources = (x.partition("base64,")[2] for x in page.links if x.startswith("data:video/mp4"))
    return [frames_of(io.BytesIO(base64.b64decode(x)))[0] for x in sources]


@pytest.mark.parametrize(
    ("scores", "minimized", "words"),
    [
        ([5, 9, 1], False, "Seed 0: the median, ranked 2 of 3"),
        ([9, 1], False, "Seed 1: the median, ranked 2 of 2"),
        ([9, 1], True, "Seed 0: the median, ranked 2 of 2"),
        ([9, None, 1, ...], False, "Seed 2: the median, ranked 2 of 3"),
        ([9, None, None], False, "Seed 0: the worst that did not fail, ranked 1 of 3"),
    ],
)
def test_the_median_seed_is_shown_and_named(scores, minimized, words):
    (group,) = grouped([result("x", "a", scores, minimized=minimized)])
    assert page_videos.median_seed(group)[1].startswith(words)


def test_each_configuration_plays_its_median_policy_on_its_own_task(sweep, tmp_path):
    page = Page(jaxrl.report(sweep, tmp_path / "a.html", videos=[Clock(), Lamp()], video_size=16))
    median = sorted(sweep.runs, key=lambda run: run.final["eval/return"])[2]
    short, long = videos_in(page)
    assert (short.shape, len(long)) == ((3, 16, 16, 3), 4)
    assert short[-1].mean() == pytest.approx(128 + 20 * median.final["eval/return"], abs=4)
    assert page.text.count(f"Seed {median.seed}: the median") == 2
    assert "not what it trained on" not in page.text


def test_a_task_that_turns_out_to_have_no_picture_gets_a_note(sweep, tmp_path):
    class Unlit(Lamp):  # As an adapter, which has `render` whatever it holds.
        def render(self, state, size):
            return jaxrl.Environment.render(self, state, size)

    def task_of(result, run):
        return Lamp() if run.overrides["env.episode_length"] == 2 else Unlit()

    page = Page(jaxrl.report(sweep, tmp_path / "a.html", videos=task_of, video_size=16))
    assert len(videos_in(page)) == 1 and "Lamp has no picture." in page.text


def test_a_changed_task_is_said_to_be(tmp_path):
    one = jaxrl.train(Walk(size=1), Lamp(), steps=10)
    page = Page(jaxrl.report(one, tmp_path / "a.html", videos=Lamp(episode_length=4)))
    assert "not what it trained on: env.episode_length" in page.text


def test_the_command_needs_the_users_task_named_again(sweep, tmp_path, capsys):
    command = ["report", str(sweep.workdir), "--videos", f"--out={tmp_path / 'a.html'}"]
    refused = {
        (): "'Lamp', is not built in",
        ("--env=Lump=a.py:b",): "again with --env=Lamp=FILE.py:name",
        ("--env=a.py:b", "--env=a.py:c"): "--env=TASK=FILE.py:name",
    }
    for flags, message in refused.items():
        assert cli.run([*command, *flags]) == 2
        assert message in capsys.readouterr().err
    assert cli.run([*command, f"--env=Lamp={__name__}:Lamp", "--video_seconds=0.2"]) == 0
    assert [len(frames) for frames in videos_in(Page(tmp_path / "a.html"))] == [3, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"videos": True}, "must be the task to play on"),
        ({"videos": Clock()}, "videos lacks the task 'Lamp'"),
        ({"videos": lambda *_: Clock()}, "nothing to make a video of. Lamp has no picture"),
        ({"videos": Lamp(), "out": "a.pdf"}, "Only an .html report"),
        ({"videos": Lamp(), "video_seconds": 0}, "video_seconds=0 must be"),
        ({"videos": Lamp()}, "The first 1 of 2 videos take more than the 100 B"),
    ],
)
def test_mistakes_are_named_and_write_nothing(sweep, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page_videos, "MAX_BYTES", 100)
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.report(sweep, **options)
    assert not list(tmp_path.iterdir())
